"""Which of torch's operations choose a device, and which need their operands on one."""

from __future__ import annotations

import re
from collections.abc import Sequence

from torchwise.spec.libraries import declared, matcher
from torchwise.spec.tables.operations import OPERATIONS


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


MOVES = _names("to cuda cpu xpu to_empty")

#: With one of these, a constructor or a loading function may put the weights anywhere.
PLACING_KEYWORDS = _names("device_map map_location quantization_config load_in_8bit load_in_4bit **")
DEFAULT_SETTERS = ("set_default_device", "set_default_tensor_type")
DEVICE_CONTEXTS = frozenset(declared(lambda each: each.device_contexts))
#: A file that uses a GPU holds one of these, or calls `.to()`.
GPU_WORDS = ("cuda", "device", "mps", "gpu", "Trainer", "Accelerator", "Fabric", "DataParallel", "deepspeed")

#: What an attribute or a function gives where tensors are on a GPU. Export by tracing is done on the CPU.
ANSWERS_ON_GPU = {
    **dict.fromkeys(("is_cuda", "is_mps", "is_xpu", "torch.cuda.device_count"), True),
    **{f"torch.{each}.is_available": True for each in ("cuda", "mps", "backends.mps", "xpu", "accelerator")},
    **dict.fromkeys(("is_cpu", "torch.jit.is_tracing", "torch.onnx.is_in_onnx_export"), False),
}
DEVICE_MEMBERS = _names("device get_device is_meta")
#: These tell something about their argument or receiver, and compute nothing.
INSPECTORS = _names("str bool int len any all getattr hasattr type index startswith lower")
TYPE_TESTS = _names("isinstance is_tensor type hasattr issparse isscalar")

#: torch, transformers or Lightning calls these before a Module is moved.
SETUP_METHODS = _names("__init__ reset_parameters _init_weights init_weights setup configure_model state_dict")
#: These run a Module on sample inputs, to record what it does.
EXPORTERS = _names("export trace trace_module")
#: The position of the `lengths` that must be on the CPU.
HOST_LENGTHS = {"torch.nn.utils.rnn.pack_padded_sequence": 1}
#: The fields of transformers' outputs, and of torch's named tuples.
OUTPUT_FIELDS = _names("values indices logits loss last_hidden_state")
#: These raise on a machine with no GPU.
START_CUDA = frozenset(f"torch.cuda.{name}" for name in ("get_device_name", "get_device_properties", "current_device"))
#: NCCL takes tensors on the current GPU.
COLLECTIVES = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast")
KERNEL_WORDS = ("triton", "megatron", "cupy", "flash_attn", "cpp_extension", "Stream", "CUDAGraph")

LOADERS = _names("torch.utils.data.DataLoader torch_geometric.loader.DataLoader torch_geometric.data.DataLoader")
LOADER_PACKAGES = ("torch_geometric",)
SPLITS = _names("torch.utils.data.random_split torch.utils.data.Subset torch.utils.data.ConcatDataset")
HOST_DATASETS = (
    *("torchvision.datasets.", "torchaudio.datasets.", "torchtext.", "datasets.", "torch_geometric.datasets.", "ogb."),
)
MOVING_TRANSFORMS = _names("ToDevice")

#: These take `device=`, and otherwise use the default device.
FACTORIES = frozenset(
    {name for name, row in OPERATIONS.items() if row.is_factory}
    | {"torch.tensor", "torch.as_tensor", "torch.asarray", "torch.normal"}
)
#: The factories that stay on the device of a tensor which they are given.
CONVERTERS = _names("torch.tensor torch.as_tensor torch.asarray torch.normal")
#: These make CPU tensors, and have no usable `device=`.
CPU_CONSTRUCTORS = frozenset(
    {f"torch.{kind}Tensor" for kind in ("", "Float", "Double", "Half", "Long", "Int", "Short", "Char", "Byte", "Bool")}
    | {"torch.from_numpy"}
)
IMAGE_READERS = _names("torchvision.transforms.functional.to_tensor torchvision.io.read_image")
MAKER_WORDS = frozenset(name.rpartition(".")[2] for name in FACTORIES | CPU_CONSTRUCTORS)

#: A 0-dim CPU tensor may stand beside tensors on any device.
POINTWISE = _names(
    """add sub subtract mul multiply div divide true_divide floor_divide remainder fmod pow atan2 hypot xlogy lerp
    addcmul addcdiv eq ne lt le gt ge less greater less_equal greater_equal not_equal min max minimum maximum fmin fmax
    logical_and logical_or logical_xor bitwise_and bitwise_or bitwise_xor logaddexp where masked_fill clamp clip
    mse_loss l1_loss smooth_l1_loss huber_loss kl_div isclose allclose"""
)
#: Every tensor must be on the one device.
STRICT = _names(
    """matmul mm bmm mv dot inner outer ger kron cross tensordot einsum addmm addmv addbmm baddbmm spmm cdist dist solve
    lstsq solve_triangular polar complex equal isin bucketize searchsorted meshgrid cartesian_prod
    gather scatter scatter_add scatter_reduce index_select index_add index_copy index_fill take take_along_dim
    masked_select masked_scatter linear bilinear embedding conv1d conv2d conv3d conv_transpose1d conv_transpose2d
    conv_transpose3d grid_sample layer_norm group_norm batch_norm scaled_dot_product_attention stft istft
    cosine_similarity pairwise_distance cross_entropy nll_loss binary_cross_entropy binary_cross_entropy_with_logits
    margin_ranking_loss cosine_embedding_loss triplet_margin_loss multilabel_soft_margin_loss soft_margin_loss"""
)
#: Strict, and given their tensors in one list.
JOINS = _names("cat concat concatenate stack hstack vstack dstack column_stack row_stack")
#: Keywords that never take a tensor which has to share the device.
SETTINGS = _names(
    "alpha beta dim axis dtype size out stride padding dilation groups reduction ignore_index eps p dim_size reduce"
)

#: Without a dimension, these give a 0-dim tensor.
REDUCTIONS = _names(
    """sum mean prod min max amin amax argmin argmax median std var norm all any logsumexp count_nonzero nansum nanmean
    quantile trace det logdet dot dist squeeze vector_norm"""
)
#: Their result has a dimension, whatever their input.
ADD_DIMENSIONS = JOINS | _names("unsqueeze view reshape expand repeat tile flatten repeat_interleave expand_as one_hot")

#: Its result lies where its first argument does, though it is not in the table of operations.
hands_on_device = matcher(lambda each: each.rearrangers, r"copy\.(?:deep)?copy|abs|sum")
_OUTSIDE_STRICT = re.compile(r"torch_scatter\.scatter\w*$|einops\.einsum$|torch\.sparse\.mm$")
_GPU_NAME = re.compile(r"(?:cuda|mps|xpu)\b")
_READS_AS_ARRAY = re.compile(
    r"numpy\.(?:array|asarray|asanyarray|ascontiguousarray|float32|concatenate|[vhd]?stack|append|sum|mean"
    r"|average|median|std|var|max|min|amax|amin|argmax|argmin|argsort|sort|unique|where|abs|exp|log|sqrt|square|isnan"
    r"|clip|dot|matmul|transpose|expand_dims|save|savetxt|percentile|corrcoef|allclose|array_equal|linalg\.norm)$"
    r"|sklearn\.metrics\.(?!make_scorer|get_scorer)(?:pairwise\.)?[a-z_0-9]+$|scipy\.stats\.(?:pearsonr|spearmanr)$"
    r"|matplotlib\.pyplot\.(?:plot|scatter|imshow|matshow|hist|bar|semilog[xy]|loglog|imsave|contourf?|pcolormesh)$"
    r"|seaborn\.heatmap$"
)
ARRAY_READER_WORDS = _names(
    """numpy np plt pyplot sklearn sns stats metrics accuracy_score f1_score precision_score recall_score roc_auc_score
    confusion_matrix classification_report mean_squared_error mean_absolute_error r2_score average_precision_score"""
)
DATA_KEYWORDS = _names("y_true y_pred y_score x y X")


def is_strict_outside_table(dotted: str) -> bool:
    return _OUTSIDE_STRICT.match(dotted) is not None


def names_gpu(device: str) -> bool:
    return _GPU_NAME.match(device) is not None


def names_device(text: str) -> bool:
    return names_gpu(text) or text in ("cpu", "gpu", "xla", "meta")


def leaves_in_place(dotted: str, name: str) -> bool:
    """It looks at a Module. Summaries and profilers are not among these, since some of them move it."""
    is_builtin = dotted in ("print", "str", "repr", "type", "len", "isinstance", "hasattr", "id", "pprint.pprint")
    is_copy = dotted in ("copy.deepcopy", "torch.save", "torch.compile")
    return is_builtin or is_copy or name in ("format", "info", "debug", "watch", "add_graph")


def makes_host_tensor(transforms: Sequence[str]) -> bool:
    """They are all torchvision's own, and `ToTensor` is among them."""
    is_closed = all(each.startswith("torchvision.transforms.") and not each.endswith("Lambda") for each in transforms)
    return is_closed and any(each.endswith(".ToTensor") for each in transforms)


def is_data_base(dotted: str) -> bool:
    return "Dataset" in dotted or "DataModule" in dotted


def is_transform_base(dotted: str) -> bool:
    """A subclass with no `forward` only borrows its methods, to prepare samples."""
    return dotted.endswith("MessagePassing")


def reads_as_array(dotted: str) -> bool:
    """It converts its arguments to NumPy arrays."""
    return _READS_AS_ARRAY.match(dotted) is not None
