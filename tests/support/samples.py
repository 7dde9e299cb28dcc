"""Small programs that several tests share."""

import json

#: One warning, `discarded-result`, whose fix is unsafe.
DROPPED = "import torch\nx = torch.ones(2)\nx.to('cuda')\nprint(x)\n"
#: One hint, `empty-cache-in-loop`, whose fix is safe.
EMPTIES = "import torch\nfor step in range(3):\n    print(step)\n    torch.cuda.empty_cache()\n"
EMPTIES_FIXED = "import torch\nfor step in range(3):\n    print(step)\n"
#: `use.py` has a `discarded-result` only because `make.py` returns a Tensor.
PAIR = {
    "make.py": "import torch\n\ndef make():\n    return torch.ones(2)\n",
    "use.py": "from make import make\n\nx = make()\nx.to('cuda')\nprint(x)\n",
}


def write_files(folder, files):
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def notebook(*sources, as_lists=True, **dump_options):
    cells = [
        {
            "cell_type": "code",
            "execution_count": 1,
            "metadata": {"note": "é"},
            "outputs": [{"output_type": "stream", "name": "stdout", "text": ["1.10\n"]}],
            "source": source.splitlines(keepends=True) if as_lists else source,
        }
        for source in sources
    ]
    return json.dumps(
        {"cells": cells, "metadata": {}, "nbformat": 4, "nbformat_minor": 4}, **{"indent": 1, **dump_options}
    )


def install_package(site, name, source):
    """A package beside a skeleton of torch, which is all that jedi needs to read."""
    write_files(
        site,
        {
            "torch/__init__.py": "from torch import nn\nclass Tensor:\n    def masked_fill(self): ...\n",
            "torch/nn/__init__.py": "from torch.nn.modules.module import Module\n",
            "torch/nn/modules/__init__.py": "",
            "torch/nn/modules/module.py": "class Module:\n    def named_parameters(self): ...\n",
            f"{name}/__init__.py": source,
        },
    )
