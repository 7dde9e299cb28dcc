"""PyTorch Lightning and Fabric."""

from torchwise.spec.library import Hook, Library

LIBRARY = Library(
    respellings={r"lightning\.pytorch\.": "lightning.", r"pytorch_lightning\.": "lightning."},
    modules=[r"lightning\.(?:\w+\.)*LightningModule"],
    preparing_methods=["setup", "setup_module", "setup_optimizers", "setup_dataloaders"],
    clipping_methods=["clip_gradients"],
    bystander_methods=["no_backward_sync", "autocast", "clip_gradients"],
    neutral_contexts=["autocast", "no_backward_sync"],
    device_contexts=["init_module", "init_tensor"],
    backward_runners=["Fabric"],
    framework_packages=["lightning", "pytorch_lightning", "lightning_fabric"],
    framework_classes=[r"lightning\..*"],
    hooks={
        "training_step": Hook(has_autograd=True),
        **dict.fromkeys(("validation_step", "test_step", "predict_step"), Hook(has_autograd=False)),
    },
)
