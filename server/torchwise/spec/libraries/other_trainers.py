"""Apex, DeepSpeed, fastai, Ignite, MMEngine and skorch."""

from torchwise.spec.library import Hook, Library

LIBRARY = Library(
    bystander_methods=["scale_loss", "master_params"],
    framework_packages=["deepspeed", "fastai", "ignite", "skorch"],
    framework_classes=[r"fastai\..*"],
    hooks=dict.fromkeys(("val_step", "eval_step"), Hook(has_autograd=False, is_step=False)),
)
