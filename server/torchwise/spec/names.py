"""What torch and the libraries around it call things."""

from __future__ import annotations

import re
from functools import lru_cache

from torchwise.spec.libraries import declared, matcher
from torchwise.spec.tables.operations import TENSOR_METHODS

_RESPELLINGS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"^torch\.nn\.modules\.(?:[a-z_]+\.)?(?=[A-Z])", "torch.nn."),
        (r"^torch\.nn\.parameter\.(?=[A-Z])", "torch.nn."),
        (r"^torch\.nn\.parallel\.(?:data_parallel\.)?(?=DataParallel)", "torch.nn."),
        (r"^torch\.nn\.parallel\.distributed\.", "torch.nn.parallel."),
        (r"^torch\.nn\.utils\.clip_grad\.", "torch.nn.utils."),
        (r"^torch\.utils\.data\.(?:dataloader|dataset|distributed|sampler)\.", "torch.utils.data."),
        (r"^torch\.optim\.(?!lr_scheduler|swa_utils)[a-z_]+\.(?=[A-Z])", "torch.optim."),
        (r"^torch\.autograd\.variable\.", "torch.autograd."),
        (r"^torch\.autograd\.(?:grad_mode\.)?(?=no_grad|enable_grad|set_grad_enabled|inference_mode)", "torch."),
        (r"^torch\.((?:cuda\.|cpu\.)?amp)\.(?:grad_scaler|autocast_mode)\.", r"torch.\1."),
        (r"^torch\.functional\.F\.", "torch.nn.functional."),
        *((f"^{old}", new) for old, new in declared(lambda each: each.respellings.items())),
        (r"^tqdm\.(?:auto|notebook|autonotebook|std|rich)\.", "tqdm."),
        (r"^builtins\.", ""),
    )
]

#: Imports of these names never resolve to a project's own files.
LIBRARIES = frozenset({"torch", "numpy", "copy", "os", "time", "math", "functools", "itertools", "typing"})

#: Methods that a Module has too, where they act in place and return the Module.
MODULE_CONVERSIONS = frozenset({"to", "cuda", "cpu", "xpu", "float", "double", "half", "bfloat16", "type"})
RETURN_THEIR_MODULE = MODULE_CONVERSIONS | {"eval", "train", "apply", "requires_grad_", "share_memory", "to_empty"}

#: Hold a Module, and share its weights.
PARALLEL_WRAPPERS = frozenset(
    {"torch.nn.DataParallel", "torch.nn.parallel.DistributedDataParallel", "apex.parallel.DistributedDataParallel"}
)
MODULE_WRAPPERS = PARALLEL_WRAPPERS | {"torch.compile", "torch.distributed.fsdp.FullyShardedDataParallel"}

PREPARING_METHODS = frozenset(declared(lambda each: each.preparing_methods))
#: Packages that move data, set modes and clear gradients for the user.
FRAMEWORKS = frozenset(declared(lambda each: each.framework_packages))
is_framework_class = matcher(lambda each: each.framework_classes)
#: A well-known class or function outside `torch.nn` whose result is a Module, installed or not.
makes_module = matcher(lambda each: each.modules, r"torch\.jit\.(?:ScriptModule|load)")
#: Libraries whose tensors, layers and optimizers are spelled like torch's, and behave otherwise.
LOOKALIKES = ("chainer", "jittor", "megengine", "mindspore", "mlx", "mxnet", "oneflow", "paddle", "tinygrad")

# Names that arrays, data frames, images, distributions, batches or Python's own types also use.
_SHARED_METHOD_TEXT = """
    abs add align_to all any apply_ argmax argmin argsort argwhere backward bfloat16 bool byte ceil char chunk clip
    clone coalesce conj contiguous copy_ corrcoef count_nonzero cov cpu cross cuda cummax cummin cumprod cumsum
    dequantize det detach detach_ diagonal diff dim dist div divide dot double eig eq equal exp expand fill_ flatten
    flip float floor gather ge gt half histogram index_add indices inner int inverse ipu isclose isfinite isinf isnan
    item le log long lt lu max maximum mean median min minimum mode mtia mul multiply ne neg new nonzero norm
    normal_ numpy outer pin_memory positive negative pow prod put qr quantile ravel record_stream refine_names
    reinforce rename repeat requires_grad_ reshape resize roll round scatter select set_ share_memory_ short sign size
    solve sort split sqrt square squeeze std storage stride sub subtract sum svd swapaxes take tile to to_dense
    to_sparse tolist topk trace transpose triu tril trunc type unique unfold values var view where xpu numel
    register_hook is_contiguous is_distributed is_shared is_signed is_complex is_pinned get_device
    sin cos tan tanh sigmoid relu softmax log_softmax log10 log2 log1p stft istft multinomial bernoulli logit matmul
    cholesky lstsq unflatten narrow slogdet angle frac lerp less greater fix diag t index mv mm absolute gcd lcm
    acos asin atan atan2 acosh asinh atanh cosh sinh arccos arcsin arctan arctan2 arccosh arcsinh arctanh erf erfc sgn
    adjoint allclose broadcast_to reciprocal remainder not_equal module_load storage_type kron hypot rot90 fliplr flipud
"""
_SHARED_METHODS = frozenset(_SHARED_METHOD_TEXT.split())

#: Seeing one of these called on a value shows that it is a Tensor.
TENSOR_ONLY_METHODS = frozenset(TENSOR_METHODS.keys() - _SHARED_METHODS)

#: These show the same of a value, unless it is `self` or a known object, whose attributes they often name.
MOSTLY_TENSOR_METHODS = frozenset(
    {"softmax", "log_softmax", "sigmoid", "topk", "chunk", "dim", "numel", "long", "t", "matmul", "narrow", "unflatten"}
)

TENSOR_ATTRIBUTES = frozenset({"data", "grad", "T", "mT", "H", "mH", "real", "imag"})
_TENSOR_PROPERTY_TEXT = """
    device dtype shape ndim layout names requires_grad grad_fn is_leaf is_cuda is_cpu is_meta is_sparse is_quantized
    is_nested is_mps nbytes itemsize retains_grad volatile
"""
#: Every name that can follow `tensor.`.
TENSOR_MEMBERS = frozenset({*TENSOR_METHODS, *TENSOR_ATTRIBUTES, *_TENSOR_PROPERTY_TEXT.split()})

#: Packages whose batches are no tensors, and move in place.
GRAPH_PACKAGES = ("torch_geometric", "dgl", "torchdrug")
IN_PLACE_BATCH_PACKAGES = (*GRAPH_PACKAGES, "transformers", "speechbrain")

ENCODED_TENSORS = frozenset({"input_ids", "attention_mask", "token_type_ids", "pixel_values", "input_features"})
LAYER_TENSORS = frozenset({"weight", "bias", "running_mean", "running_var"})


@lru_cache(maxsize=8192)
def canonical(dotted: str) -> str:
    """The one spelling of a name that several import paths reach."""
    for pattern, replacement in _RESPELLINGS:
        dotted = pattern.sub(replacement, dotted)
    return dotted


def returns_one_tensor(factory: str) -> bool:
    """The model that a library's function builds is a classifier, whose output is one tensor."""
    return factory.startswith(("torchvision.models.", "timm.")) and not re.search("detection|segmentation", factory)
