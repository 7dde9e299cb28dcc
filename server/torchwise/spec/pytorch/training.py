"""What torch's optimizers, schedulers and clipping functions keep and count."""

from __future__ import annotations

import re

CLIPPING_FUNCTIONS = frozenset(
    {"torch.nn.utils.clip_grad_norm_", "torch.nn.utils.clip_grad_value_", "torch.nn.utils.clip_grad_norm"}
)
#: Of Accelerate, Fabric, Lightning and FSDP.
CLIPPING_METHODS = frozenset({"clip_grad_norm_", "clip_grad_value_", "clip_gradients"})
CLIPPING_NAMES = CLIPPING_METHODS | {"clip_grad_norm"}

#: Calls of these methods, and into these packages, neither clear gradients nor step an optimizer that they are given.
BYSTANDER_METHODS = frozenset(
    {"state_dict", "load_state_dict", "add_param_group", "scale", "scale_loss", "master_params"}
    | {"get_scale", "is_enabled", "get_last_lr", "get_lr", "prepare", "setup", "setup_optimizers", "save", "append"}
    | {"unscale_gradients", "initialize", "accumulate"}
)
#: These do not either, but only when they are given no optimizer: `trainer.train(optimizer)` is another matter.
MODE_METHODS = frozenset({"train", "eval", "to", "cuda"})
BYSTANDER_PACKAGES = frozenset({"torch", "torchvision", "numpy", "wandb", "mlflow", "tqdm", "transformers"})

#: These keep running averages or a history between steps. SGD does so only with momentum.
STATEFUL_OPTIMIZERS = frozenset(
    {"Adadelta", "Adafactor", "Adagrad", "Adam", "Adamax", "AdamW", "Muon", "NAdam", "RAdam", "RMSprop", "Rprop"}
    | {"SparseAdam"}
)

#: The argument, by position and keyword, that counts a scheduler's steps.
SCHEDULE_LENGTHS = {
    "torch.optim.lr_scheduler.CosineAnnealingLR": (1, "T_max"),
    "torch.optim.lr_scheduler.CosineAnnealingWarmRestarts": (1, "T_0"),
    "torch.optim.lr_scheduler.CyclicLR": (3, "step_size_up"),
    "torch.optim.lr_scheduler.LinearLR": (3, "total_iters"),
    "torch.optim.lr_scheduler.MultiStepLR": (1, "milestones"),
    "torch.optim.lr_scheduler.OneCycleLR": (2, "total_steps"),
    "torch.optim.lr_scheduler.PolynomialLR": (1, "total_iters"),
    "torch.optim.lr_scheduler.StepLR": (1, "step_size"),
}
WARMUP_SCHEDULE_LENGTH = (2, "num_training_steps")

_SCHEDULER_MAKER = re.compile(r"(?:\w*transformers|diffusers)\.(?:\w+\.)*(?:get_\w*schedule\w*|\w+Schedule)$")


def is_scheduler_maker(dotted: str) -> bool:
    """A function or class outside torch that gives one of torch's learning-rate schedulers."""
    return _SCHEDULER_MAKER.match(dotted) is not None
