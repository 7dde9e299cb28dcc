"""Models of other libraries that give a tuple or a dict of outputs, and never a tensor."""

from __future__ import annotations

import re

from torchwise.spec.shapes.abstract import Layer, Record

OUTPUTS = "outputs"
GIVING_OUTPUTS = Layer(lambda *_, **__: Record(OUTPUTS))

_BUILDERS = re.compile(
    r"(?:pytorch_)?transformers\.\w+(?:Model|For[A-Z]\w+)\.from_pretrained"
    r"|torchvision\.models\.segmentation\.(?:fcn|deeplabv3|lraspp)_[a-z0-9_]+"
)


def gives_outputs(builder: str, keywords: set[str]) -> bool:
    """Remote code may return anything."""
    return "trust_remote_code" not in keywords and _BUILDERS.fullmatch(builder) is not None
