"""What torch and the libraries round it do to the objects of a training run: optimizers, schedules, weights, files."""

from __future__ import annotations

import re

from torchwise.spec.pytorch.losses import LOSS_FUNCTIONS
from torchwise.spec.pytorch.training import STATEFUL_OPTIMIZERS


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Optimizers and schedulers, by their last names.

OPTIMIZER_NAMES = STATEFUL_OPTIMIZERS | _names("SGD ASGD LBFGS Adam8bit AdamW8bit PagedAdamW8bit FusedAdam")
#: These start at a rate of zero, unless their warm-up has no steps.
WARM_UP_NAMES = _names("""
    get_scheduler get_constant_schedule_with_warmup get_linear_schedule_with_warmup get_cosine_schedule_with_warmup
    get_cosine_with_hard_restarts_schedule_with_warmup get_polynomial_decay_schedule_with_warmup
    get_cosine_with_min_lr_schedule_with_warmup get_inverse_sqrt_schedule get_wsd_schedule
""")
SCHEDULER_NAMES = WARM_UP_NAMES | _names("""
    ChainedScheduler ConstantLR CosineAnnealingLR CosineAnnealingWarmRestarts CyclicLR ExponentialLR LambdaLR LinearLR
    MultiStepLR MultiplicativeLR OneCycleLR PolynomialLR ReduceLROnPlateau SequentialLR StepLR
""")
SCHEDULER_CHAINS = frozenset({"torch.optim.lr_scheduler.SequentialLR", "torch.optim.lr_scheduler.ChainedScheduler"})
#: Members of an optimizer or a scheduler through which it takes no step.
IDLE_MEMBERS = _names("""
    zero_grad state_dict load_state_dict param_groups add_param_group defaults state __class__
    get_last_lr get_lr _last_lr base_lrs last_epoch
""")
#: Functions and methods that only show, store or unscale what they are given.
ONLOOKERS = _names("""
    print pprint repr str type isinstance hasattr id format debug info warning write save unscale_ unscale_gradients
    register_for_checkpointing summary watch add_graph toggle_optimizer untoggle_optimizer clip_gradients
""")
#: Through these, gradients are read or applied during the backward pass.
GRADIENT_HOOKS = sorted(
    _names("register_hook register_backward_hook register_full_backward_hook register_post_accumulate_grad_hook")
)

# Modules.

#: Members that neither hand out a Module's weights nor change them, other than at random.
KEEP_THE_WEIGHTS = _names("to cuda cpu float train eval training zero_grad state_dict forward apply compile __class__")
#: Methods of libraries' models that neither freeze nor cast.
INERT_METHODS = _names("""
    print_trainable_parameters gradient_checkpointing_enable save_pretrained resize_token_embeddings
    enable_input_require_grads
""")
#: Members through which all of a Module's weights can be reached or set.
REACH_THE_WEIGHTS = _names("""
    parameters named_parameters children named_children modules named_modules get_submodule get_parameter
    load_state_dict requires_grad_ _modules _parameters __dict__ module
""")
#: A class that holds one of these words may load, fix or train its own weights.
OWN_WEIGHT_WORDS = _names("""
    load load_state_dict from_pretrained pretrained weights hub requires_grad requires_grad_ copy_ optim grad no_grad
    detach
""")
#: What a learned tensor starts as.
BLANK_TENSORS = _names("rand randn empty zeros ones Tensor FloatTensor normal")
#: By qualified name: where it takes the Module whose weights it replaces, and what it puts in. So do adapter injectors.
WEIGHT_REPLACERS = {
    "peft.inject_adapter_in_model": (1, "model", "the adapter"),
    "torch.distributed.fsdp.FullyShardedDataParallel": (0, "module", "the shards"),
    "torch.distributed.fsdp.fully_shard": (0, "module", "the shards"),
    "torch.distributed.tensor.parallel.parallelize_module": (0, "module", "the shards"),
    "torch.nn.utils.weight_norm": (0, "module", "the new weights"),
}
#: With this keyword the wrapper keeps the parameters that it finds.
KEEPS_PARAMETERS = "use_orig_params"
#: Methods of libraries' models that do the same.
WEIGHT_REPLACING_METHODS = {"add_adapter": "the adapter", "reset_classifier": "the new head"}
#: Loads an adapter frozen, unless its keyword says otherwise.
TRAINABLE_KEYWORD = "is_trainable"
#: Through these, weights that were loaded frozen come to be trained.
THAWING_WORDS = _names("""
    requires_grad requires_grad_ set_adapter add_adapter load_adapter enable_adapters enable_adapter_layers
    set_requires_grad unfreeze get_peft_model
""")
FREEZING_WORDS = ("requires_grad", "requires_grad_", "peft")
_FROZEN_LOADER = re.compile(r"peft\.(?:\w+\.)*(?:Auto)?PeftModel\w*\.from_pretrained")
HALF_DTYPES = frozenset({"torch.float16", "torch.half"})
DTYPE_KEYWORDS = ("dtype", "torch_dtype")

# Losses.

LOSS_NAMES = frozenset({*LOSS_FUNCTIONS, *LOSS_FUNCTIONS.values()})
#: They measure how far one value lies from another.
REGRESSION_LOSSES = frozenset(
    name
    for layer, function in LOSS_FUNCTIONS.items()
    if layer.endswith(("MSELoss", "L1Loss", "HuberLoss"))
    for name in (layer, function)
)
AUTOCASTS = frozenset({"torch.autocast", "torch.amp.autocast", "torch.cuda.amp.autocast"})

#: A dataset that holds one of these words may give other samples for the same indices.
RANDOM_WORDS = sorted(_names("random rand randn randint randperm choice choices sample rng"))

# Files.

#: Where each takes the object, and where the path.
SAVERS = {
    "torch.save": ((0, "obj"), (1, "f")),
    "accelerate.Accelerator.save": ((0, "obj"), (1, "f")),
    "safetensors.torch.save_file": ((0, "tensors"), (1, "filename")),
}
LOADERS = {"torch.load": (0, "f"), "safetensors.torch.load_file": (0, "filename")}
#: Lightning's trainer writes a dict, with the Module's state under this key. Its callback keeps the files' paths.
TRAINER_SAVER, TRAINER_STATE_KEY = "lightning.Trainer.save_checkpoint", "state_dict"
TRAINER_PATHS = ("best_model_path", "last_model_path")
#: The attribute under which each wrapper holds its Module, which leads every key of its state.
WRAPPER_PREFIXES = {
    "torch.nn.DataParallel": "module",
    "torch.nn.parallel.DistributedDataParallel": "module",
    "torch.compile": "_orig_mod",
}

# Frameworks that run the loop.

TRAINING_HOOK, OPTIMIZER_HOOK = "training_step", "configure_optimizers"
#: With this attribute off, the class runs the backward pass, the steps and the schedules itself.
AUTOMATIC_FLAG = "automatic_optimization"
#: A class that holds one of these words may do some of that, whatever the attribute says.
MANUAL_WORDS = _names("manual_backward backward lr_schedulers lr_scheduler_step")
#: The methods that give back what the optimizer hook has returned, each with its key in a dict.
GETTERS = {"optimizers": "optimizer", "lr_schedulers": "lr_scheduler"}
#: The trainer's own list of the schedulers.
SCHEDULER_LIST = "lr_scheduler_configs"
#: Hooks that run after the optimizers are built, and before the first batch.
STARTING_HOOKS = ("on_fit_start", "on_train_start", "on_train_epoch_start")
#: Through these, an optimizer that a framework holds gets other weights.
RENEWING_WORDS = ("setup_optimizers", "add_param_group", "BaseFinetuning", "BackboneFinetuning")
#: Hooks after which the next training batch runs in the mode that they leave.
BETWEEN_BATCHES_HOOKS = (TRAINING_HOOK, "on_train_batch_end", "on_train_epoch_end")
#: Attributes of the trainer that count steps, and those that count epochs.
STEP_COUNTS = _names("estimated_stepping_batches max_steps num_training_batches")
EPOCH_COUNT = "max_epochs"
_LOOP_MODULE = re.compile(r"lightning\.(?:\w+\.)*LightningModule")
#: The method that runs the loop, of each trainer.
FITTING_METHODS = {"transformers.Trainer": "train", "lightning.Trainer": "fit"}
#: Lightning's methods that run a Module without training it, and the one that makes a Module from a checkpoint.
EVALUATING_METHODS, RESTORING_METHOD = ("validate", "test", "predict"), "load_from_checkpoint"
#: The values of Lightning's `precision` under which it scales the loss.
SCALING_PRECISIONS = ("16-mixed", "16")
#: Engines that train float16 weights through float32 copies of their own.
MASTER_WEIGHT_WORDS = ("deepspeed", "DeepSpeedPlugin", "DeepSpeedStrategy", "fsdp", "FSDPStrategy", "unsloth")
#: The context in which a framework accumulates, the keyword that turns that on, and the flag of the turns that step.
ACCUMULATING_CONTEXT, ACCUMULATION_KEYWORD, STEPPING_FLAG = (
    "accumulate",
    "gradient_accumulation_steps",
    "sync_gradients",
)


def loads_frozen(dotted: str) -> bool:
    return _FROZEN_LOADER.fullmatch(dotted) is not None


def is_run_by_trainer(base: str) -> bool:
    """A trainer backpropagates what this class's training hook returns, and steps what its optimizer hook returns."""
    return _LOOP_MODULE.fullmatch(base) is not None
