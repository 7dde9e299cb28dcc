"""How programs find out which release of a library they run on."""

from __future__ import annotations

import re

from torchwise.spec.topics import Topic, suggests

#: Given a library's module, class or function, these tell whether it has a feature.
FEATURE_PROBES = frozenset({"hasattr", "getattr", "dir", "signature", "getfullargspec", "find_spec"})
#: A file that tests a version itself holds one of these.
PROBE_WORDS = ("__version__", "version", "hasattr")

MISSING_API = frozenset({"AttributeError", "ImportError", "ModuleNotFoundError", "TypeError"})
CATCH_ALL = frozenset({"Exception", "BaseException", "RuntimeError"})

#: The flags that libraries offer: `TORCH_GREATER_EQUAL_2_0`, `TORCH_1_13`, `is_torch_less_than_1_11`.
_RELEASE_FLAG = re.compile(
    r"(?i)(?:^|_)(?:(?:py)?torch(?:vision)?|pl|lightning|transformers)_(?:\d|greater|less|at_least)"
)


def tells_version(dotted: str) -> bool:
    """For a name of a library, such as `torch.__version__` or `pkg_resources.parse_version`."""
    return suggests(dotted, Topic.VERSION) or _RELEASE_FLAG.search(dotted.rpartition(".")[2]) is not None
