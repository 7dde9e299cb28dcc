"""How torch's containers and wrappers hold Modules."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import lru_cache

from torchwise.spec.kinds import Kind, kind_made_by
from torchwise.spec.libraries import declared, matcher
from torchwise.spec.names import LOOKALIKES, is_framework_class
from torchwise.spec.pytorch.modes import starts_in_train_mode
from torchwise.spec.topics import Topic, suggests

#: The methods of a list or dict that each registering container has too.
CONTAINER_METHODS = {
    "torch.nn.ModuleList": frozenset({"append", "extend", "insert", "pop"}),
    "torch.nn.ParameterList": frozenset({"append", "extend"}),
    "torch.nn.ModuleDict": frozenset({"update", "keys", "values", "items", "clear", "pop"}),
    "torch.nn.ParameterDict": frozenset(
        {"update", "keys", "values", "items", "clear", "pop", "popitem", "get", "setdefault", "copy", "fromkeys"}
    ),
}

#: Return the layer that they are given, or one that has its weights.
REPARAMETRISERS = frozenset(
    f"torch.nn.utils.{package}{name}"
    for package in ("", "parametrizations.")
    for name in ("weight_norm", "spectral_norm", "orthogonal")
)

#: A project whose Modules depend on their hooks holds one of these words.
HOOK_WORDS = (
    *("register_forward_hook", "register_forward_pre_hook", "register_backward_hook", "register_full_backward_hook"),
    *("weight_norm", "spectral_norm", "l1_unstructured", "global_unstructured", "LazyLinear", "LazyConv2d"),
    *("fully_shard", "FullyShardedDataParallel", "device_map"),
)

#: What these make, layers aside, can be called and has no weights.
WEIGHTLESS_CALLABLES = ("functools.", "torch.", "torchvision.transforms", "getattr")

_MODULE_TEXT = """
    T_destination add_module apply bfloat16 buffers call_super_init children compile cpu cuda double dump_patches eval
    extra_repr float forward get_buffer get_extra_state get_parameter get_submodule half ipu load_state_dict modules
    mtia named_buffers named_children named_modules named_parameters parameters register_backward_hook register_buffer
    register_forward_hook register_forward_pre_hook register_full_backward_hook register_full_backward_pre_hook
    register_load_state_dict_post_hook register_load_state_dict_pre_hook register_module register_parameter
    register_state_dict_post_hook register_state_dict_pre_hook requires_grad_ set_extra_state set_submodule
    share_memory state_dict to to_empty train training type xpu zero_grad
"""
_DATA_PARALLEL_TEXT = "device_ids dim gather module output_device parallel_apply replicate scatter src_device_obj"
_DISTRIBUTED_TEXT = """
    batched_grad_copy broadcast_bucket_size broadcast_buffers bucket_bytes_cap bucket_bytes_cap_default
    bucket_bytes_cap_list buffer_hook device device_ids device_mesh device_type dim find_unused_parameters
    forward_sync_buffers gather gradient_as_bucket_view is_multi_device_module join join_device join_hook
    join_process_group logger mixed_precision module modules_buffers named_module_buffers no_sync output_device
    parameters_to_ignore process_group reducer register_comm_hook require_backward_grad_sync require_forward_param_sync
    scatter skip_all_reduce_unused_params static_graph to_kwargs use_side_stream_for_tensor_copies
    will_sync_module_buffers
"""

#: The public attributes of every Module.
MODULE_ATTRIBUTES = frozenset(_MODULE_TEXT.split())

#: The wrappers that do not hand on their Module's attributes, with the public ones that they have themselves.
WRAPPER_ATTRIBUTES = {
    "torch.nn.DataParallel": MODULE_ATTRIBUTES.union(_DATA_PARALLEL_TEXT.split()),
    "torch.nn.parallel.DistributedDataParallel": MODULE_ATTRIBUTES.union(_DISTRIBUTED_TEXT.split()),
}

#: A well-known building block outside `torch.nn` that has weights.
is_library_layer = matcher(lambda each: each.layers)
#: A framework runs a Module through these.
STEP_HOOKS = tuple(name for name, hook in declared(lambda each: each.hooks.items()) if hook.is_step)
#: A class that has one of these, and a base that we cannot see, is a LightningModule.
FRAMEWORK_HOOKS = ("training_step", "validation_step", "configure_optimizers")
#: The usual names of the objects through which Accelerate and Fabric are used.
FRAMEWORK_HANDLES = ("accelerator", "fabric")

#: PyTorch Geometric's `propagate` calls these.
_GRAPH_HOOKS = ("message", "aggregate", "update", "edge_update", "message_and_aggregate")


def forward_methods(bases: Sequence[str]) -> tuple[str, ...]:
    """The methods that run when a Module with these library bases is called."""
    return ("forward", *_GRAPH_HOOKS) if any(each.endswith("MessagePassing") for each in bases) else ("forward",)


#: Their base classes have a `forward` too, and are no Modules.
OTHER_FORWARD_PACKAGES = frozenset({*LOOKALIKES, "caffe", "dspy", "smolagents", "tensorflow", "keras", "flax"})


def is_called_a_module(base: str) -> bool:
    """Libraries name their subclasses of `nn.Module` so: `BaseModule`, `PreTrainedModel`, `ModelMixin`."""
    return re.search(r"(?:Module|Model|MessagePassing)(?:Mixin|Base)?$", base) is not None


def speaks_of_lasting_dropout(text: str) -> bool:
    """A comment, or the name of a method such as Monte Carlo dropout or Tacotron's prenet, says that it stays on."""
    return suggests(text, Topic.LASTING_DROPOUT)


def affine_position(layer: str) -> int | None:
    """Where a normalisation layer takes the flag that gives it weights."""
    name = layer.rpartition(".")[2]
    return (
        2
        if name in ("LayerNorm", "RMSNorm")
        else 3
        if name.startswith(("BatchNorm", "InstanceNorm", "GroupNorm"))
        else None
    )


def is_light_layer(dotted: str) -> bool:
    """One of torch's layers whose activations for a sample are a few vectors."""
    return dotted.startswith("torch.nn.") and not re.search("Conv.*[23]d|Transformer|Attention", dotted)


#: What their classes do is declared, or is machinery that says nothing about a model.
_NEVER_READ = re.compile(
    r"(?:torch|numpy|apex|deepspeed|accelerate|peft|trl|torchmetrics|(?:pytorch_)?lightning\w*|fastai|ignite)\."
    r"|torchvision\.(?!models\.|ops\.)|.*\.(?:MessagePassing|\w*PreTrainedModel|ModelMixin|\w*Mixin)$"
)
#: What their Modules take and give is declared, so only their layers are read.
_DECLARED_PACKAGES = ("transformers.", "diffusers.", "torch_geometric.", "dgl.")


@lru_cache(maxsize=4096)
def is_never_read(dotted: str) -> bool:
    return "." not in dotted or _NEVER_READ.match(dotted) is not None or is_framework_class(dotted)


@lru_cache(maxsize=4096)
def is_declared(dotted: str) -> bool:
    """The tables know what calling it gives, which its source need not show as well."""
    is_known = kind_made_by(dotted) is not Kind.UNKNOWN or starts_in_train_mode(dotted)
    return is_known or is_in_declared_package(dotted)


def is_in_declared_package(dotted: str) -> bool:
    return dotted.startswith(_DECLARED_PACKAGES)


#: These build the class that a config names under `TARGET_KEY`, or under a key of their own.
BUILD_FROM_CONFIG = frozenset(
    {"hydra.utils.instantiate", "hydra.utils.call", "mmcv.utils.build_from_cfg", "mmengine.registry.build_from_cfg"}
)
TARGET_KEY = "_target_"
#: The usual class of a registry, and its method that builds an entry.
REGISTRY, REGISTRY_BUILDER = "Registry", "build"
LOOK_UP_BY_NAME = frozenset({"eval", "pydoc.locate", "hydra.utils.get_class"})
IMPORT_BY_NAME = frozenset({"importlib.import_module", "__import__"})

#: Their tables turn what is assigned to a key into a column.
TABLE_PACKAGES = ("pandas", "polars")
