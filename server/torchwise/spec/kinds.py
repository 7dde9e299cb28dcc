"""The kinds of value, and which of them a library's names stand for."""

from __future__ import annotations

import enum
import re
from functools import lru_cache

from torchwise.spec.libraries import declared
from torchwise.spec.names import MODULE_WRAPPERS, makes_module
from torchwise.spec.tables.operations import LAYERS


class Kind(enum.Enum):
    TENSOR = "Tensor"
    MODULE = "Module"
    OPTIMIZER = "optimizer"
    SCHEDULER = "scheduler"
    SCALER = "gradient scaler"
    LOADER = "DataLoader"
    SAMPLER = "sampler"
    DEVICE = "device"
    DTYPE = "dtype"
    NUMBER = "Python number"
    STRING = "string"
    NONE = "None"
    ARRAY = "NumPy value"
    CONTAINER = "container"
    OTHER = "object"  # known to be none of the above
    UNKNOWN = "unknown"


_DTYPE = re.compile(r"torch\.(?:b?float\d*|half|double|u?int\d*|long|short|bool|complex\d+|cfloat|cdouble)$")
_MADE_BY = [
    (re.compile(pattern + "$"), kind)
    for pattern, kind in (
        (r"torch\.(?:cuda\.)?(?:[A-Z]\w+)?Tensor|torch\.nn\.(?:Parameter|Buffer)", Kind.TENSOR),
        (r"torch\.nn\.(?:[A-Z]|modules\.\w+\._[A-Z])\w+", Kind.MODULE),
        (r"torch\.optim\.lr_scheduler\.\w+", Kind.SCHEDULER),
        (r"torch\.optim\.[A-Z]\w+", Kind.OPTIMIZER),
        (r"torch\.(?:cuda\.|cpu\.)?(?:amp\.)?GradScaler", Kind.SCALER),
        (r"torch\.utils\.data\.DataLoader", Kind.LOADER),
        (r"torch\.utils\.data\.\w*Sampler", Kind.SAMPLER),
        (r"torch\.device", Kind.DEVICE),
        (r"torch\.dtype|torch\.get_default_dtype", Kind.DTYPE),
        (r"int|float|bool|len|math\.\w+|time\.(?:time|perf_counter|monotonic)|random\.(?:random|randint)", Kind.NUMBER),
        (r"str|repr|format|os\.path\.join", Kind.STRING),
        (r"numpy\.(?!load|vectorize|random\.(?:default_rng|RandomState))[\w.]+", Kind.ARRAY),
        (r"list|tuple|dict|set|sorted|range|zip|enumerate|torch\.Size", Kind.CONTAINER),
        (r"collections\.(?:OrderedDict|defaultdict|deque)", Kind.CONTAINER),
        (r"(?:pathlib|argparse|PIL|pandas|torch\.distributions)\.[\w.]+|open", Kind.OTHER),
        (r"types\.SimpleNamespace", Kind.OTHER),
        *((pattern, Kind.TENSOR) for pattern in declared(lambda each: each.tensors)),
        *((pattern, Kind.OPTIMIZER) for pattern in declared(lambda each: each.optimizers)),
        *((pattern, Kind.SCHEDULER) for pattern in declared(lambda each: each.schedulers)),
        *((pattern, Kind.OTHER) for pattern in declared(lambda each: each.plain_objects)),
    )
]


@lru_cache(maxsize=4096)
def kind_made_by(dotted: str) -> Kind:
    """What a library's class or function gives when called, beside the operations in the tables."""
    if dotted in LAYERS or dotted in MODULE_WRAPPERS or makes_module(dotted):
        return Kind.MODULE
    return next((kind for pattern, kind in _MADE_BY if pattern.match(dotted)), Kind.UNKNOWN)


def is_dtype(dotted: str) -> bool:
    return _DTYPE.match(dotted) is not None
