"""What torch's optimizers, schedulers and clipping functions keep and count."""

from __future__ import annotations

import re

from torchwise.spec.libraries import declared

CLIPPING_FUNCTIONS = frozenset(
    {"torch.nn.utils.clip_grad_norm_", "torch.nn.utils.clip_grad_value_", "torch.nn.utils.clip_grad_norm"}
)
#: FSDP's, and the libraries'.
CLIPPING_METHODS = frozenset({"clip_grad_norm_", *declared(lambda each: each.clipping_methods)})
CLIPPING_NAMES = CLIPPING_METHODS | {"clip_grad_norm"}

#: Besides the bystanders of every kind of state, these neither clear gradients nor step an optimizer.
KEEP_THE_GRADIENTS = frozenset(
    {"add_param_group", "scale", "get_scale", "is_enabled", "get_last_lr", "get_lr", "requires_grad_", "retain_grad"}
    | {"prepare", "setup", "setup_optimizers", "initialize"}
)
#: Functions that step the optimizer which they are given.
STEPPING_FUNCTIONS = frozenset({"torch_xla.core.xla_model.optimizer_step"})
OPTIMIZER_PACKAGES = ("torch.optim.", "transformers.")
#: Iterating over these counts turns.
COUNTERS = frozenset({"range", "tqdm.trange", "tqdm.tnrange"})

#: These keep running averages or a history between steps. SGD does so only with momentum.
STATEFUL_OPTIMIZERS = frozenset(
    {"Adadelta", "Adafactor", "Adagrad", "Adam", "Adamax", "AdamW", "Muon", "NAdam", "RAdam", "RMSprop", "Rprop"}
    | {"SparseAdam"}
)

#: The argument, by position and keyword, that counts a scheduler's steps.
_SCHEDULE_LENGTHS = {
    "torch.optim.lr_scheduler.CosineAnnealingLR": (1, "T_max"),
    "torch.optim.lr_scheduler.CosineAnnealingWarmRestarts": (1, "T_0"),
    "torch.optim.lr_scheduler.CyclicLR": (3, "step_size_up"),
    "torch.optim.lr_scheduler.LinearLR": (3, "total_iters"),
    "torch.optim.lr_scheduler.MultiStepLR": (1, "milestones"),
    "torch.optim.lr_scheduler.OneCycleLR": (2, "total_steps"),
    "torch.optim.lr_scheduler.PolynomialLR": (1, "total_iters"),
    "torch.optim.lr_scheduler.StepLR": (1, "step_size"),
}

_SCHEDULER_MAKER = re.compile(r"(?:\w*transformers|diffusers)\.(?:\w+\.)*(?:get_\w*schedule\w*|\w+Schedule)$")


def schedule_length(dotted: str) -> tuple[int | None, str] | None:
    """Where a scheduler's maker takes the number of its steps."""
    if not is_scheduler_maker(dotted):
        return _SCHEDULE_LENGTHS.get(dotted)
    if dotted.endswith(".get_constant_schedule_with_warmup"):
        return 1, "num_warmup_steps"
    return None if dotted.startswith("diffusers.") else 2 + takes_name_first(dotted), "num_training_steps"


def takes_name_first(dotted: str) -> bool:
    """A scheduler's maker takes the name of a schedule before the optimizer."""
    return dotted.endswith(".get_scheduler")


def is_whole_dataset(dotted: str) -> bool:
    """It gives every process the same samples."""
    return dotted.startswith("torchvision.datasets.") or dotted == "torch.utils.data.TensorDataset"


def is_scheduler_maker(dotted: str) -> bool:
    """A function or class outside torch that gives one of torch's learning-rate schedulers."""
    return _SCHEDULER_MAKER.match(dotted) is not None
