"""PyTorch Lightning and Fabric."""

from torchwise.spec.library import Collective, Gather, Hook, Library, Runner, Sharder

MODULE, CALLBACK = "lightning.LightningModule", "lightning.Callback"
TRAINER, FABRIC = "lightning.Trainer", "lightning.Fabric"
#: The trainer divides the loss that a hook returns by this keyword, which is also its attribute.
ACCUMULATION_KEYWORD = "accumulate_grad_batches"
#: Given a metric, these compute and reset it at the end of an epoch.
LOGGING_METHODS = ("log", "log_dict")
#: From this release on, `fit` leaves each submodule in the mode that it finds.
KEEPS_MODES_SINCE = (2, 2)

_STRATEGY = "lightning.Strategy"
_FABRIC = r"lightning\.Fabric\."
_MOMENTS = ("epoch_start", "batch_start", "batch_end", "epoch_end")

LIBRARY = Library(
    respellings={
        r"(?:lightning\.pytorch|pytorch_lightning)\.": "lightning.",
        r"(?:lightning\.fabric|lightning_fabric)\.(?:fabric\.)?(?=Fabric\b)": "lightning.",
        r"lightning\.trainer\.(?:trainer\.)?(?=Trainer\b)": "lightning.",
        r"lightning\.callbacks\.model_checkpoint\.": "lightning.callbacks.",
    },
    modules=[r"lightning\.(?:\w+\.)*LightningModule"],
    plain_objects=[r"lightning\.(?:Fabric|Trainer)"],
    classes={
        r"lightning\.(?:\w+\.)*LightningModule": MODULE,
        r"lightning\.(?:Callback|callbacks\.(?:\w+\.)*[A-Z]\w+)": CALLBACK,
        r"lightning\.Trainer": TRAINER,
        r"lightning\.Fabric": FABRIC,
    },
    members={
        f"{MODULE}.trainer": TRAINER,
        f"{CALLBACK}.trainer": TRAINER,
        f"{CALLBACK}.pl_module": MODULE,
        f"{TRAINER}.strategy": _STRATEGY,
        f"{FABRIC}.strategy": _STRATEGY,
    },
    usual_names={"fabric": FABRIC},
    results_to_keep={
        rf"{_FABRIC}(?:setup|setup_module|setup_optimizers|setup_dataloaders)": (
            "the originals take no part in distribution or mixed precision"
        )
    },
    collectives={
        r"lightning\.(?:Fabric|Strategy)\.(?:barrier|broadcast|all_gather|all_reduce|reduce)": Collective(),
        rf"{_FABRIC}(?:save|rank_zero_first)": Collective(),
        r"lightning\.LightningModule\.all_gather": Collective(group=1),
        r"lightning\.LightningModule\.(?:log|log_dict)": Collective(only_with="sync_dist"),
        r"lightning\.Trainer\.save_checkpoint": Collective(since=(2, 0)),
    },
    gathers={r"lightning\.(?:Fabric|LightningModule)\.all_gather": Gather(unless="sync_grads")},
    syncing_wrappers=[rf"{_FABRIC}(?:setup|setup_module)"],
    loader_sharders={rf"{_FABRIC}setup_dataloaders": Sharder(respects_sampler=True, switch="use_distributed_sampler")},
    one_rank_decorators=[r"lightning\w*\.(?:\w+\.)*rank_zero_only"],
    rank_names=["global_rank", "local_rank"],
    main_rank_names=["is_global_zero"],
    gpu_choosers=["Fabric", "lightning", "pytorch_lightning"],
    preparing_methods=["setup", "setup_module", "setup_optimizers", "setup_dataloaders"],
    clipping_methods=["clip_gradients"],
    bystander_methods=["no_backward_sync", "autocast", "clip_gradients", "toggle_optimizer", "untoggle_optimizer"],
    neutral_contexts=["autocast", "no_backward_sync"],
    device_contexts=["init_module", "init_tensor"],
    backward_runners=["Fabric"],
    runners={
        FABRIC: Runner("precision", scaling=["16-mixed", "16"], refusing=["16-mixed", "16", "bf16-mixed", "bf16"])
    },
    framework_packages=["lightning", "pytorch_lightning", "lightning_fabric"],
    framework_classes=[r"lightning\..*"],
    # Within a stage, they run in the order of `_MOMENTS`, with the step between a batch's start and end.
    hooks={
        "training_step": Hook(has_autograd=True, stage="training"),
        **{f"{stage}_step": Hook(has_autograd=False, stage=stage) for stage in ("validation", "test", "predict")},
        **{
            f"on_{stage}_{moment}": Hook(has_autograd=False, is_step=False, stage=stage)
            for stage in ("validation", "test", "predict")
            for moment in ("start", *_MOMENTS)
        },
    },
    distributions={"lightning": ["lightning", "pytorch-lightning"]},
)
