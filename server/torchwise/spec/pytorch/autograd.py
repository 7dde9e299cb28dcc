"""What starts, keeps, cuts and uses an autograd graph, beyond what the table of operations says."""

from __future__ import annotations

import re

from torchwise.spec.libraries import declared
from torchwise.spec.topics import Topic, suggests

#: Operators whose result has a graph if an operand has.
DIFFERENTIABLE_OPERATORS = frozenset({"+", "-", "*", "/", "@", "**"})

#: Attributes that describe a tensor without holding its values.
METADATA = frozenset({"shape", "device", "dtype", "ndim", "is_cuda", "layout"})
#: Attributes that hold values, but no graph.
DETACHED_ATTRIBUTES = frozenset({"data", "grad", "indices"})
#: Attributes of a tensor, of `max(dim)` or of a model's output that keep its graph.
ATTACHED_ATTRIBUTES = frozenset(
    {"T", "mT", "H", "mH", "real", "imag", "values", "loss", "logits", "last_hidden_state", "pooler_output"}
)
#: Code that touches these on a tensor counts on its graph.
GRAPH_ATTRIBUTES = frozenset({"grad", "grad_fn", "requires_grad", "retain_grad", "register_hook", "is_leaf"})

#: Calls whose result holds a tensor's numbers, or is decided by them, but has no graph.
CUTTERS = frozenset({"item", "numpy", "tolist", "detach", "argmax", "argmin", "argsort", "long", "int"})
#: Calls that make a new tensor, with no graph, of what they are given.
REBUILDERS = frozenset({"tensor", "as_tensor", "from_numpy", "Variable", "Tensor", "FloatTensor", "DoubleTensor"})

#: Their second result holds indices.
RETURN_INDICES = frozenset(
    {"max", "min", "topk", "sort", "kthvalue", "median", "nanmedian", "mode", "cummax", "cummin"}
)
#: They take only a shape, dtype or device from their arguments.
TAKE_ONLY_FORM = frozenset({"to", "type", "type_as", "view_as", "expand_as", "reshape_as", "cuda"})
#: Their arguments are sizes and dimensions.
RESHAPE = frozenset({"view", "reshape", "expand", "repeat", "permute", "transpose", "squeeze", "unsqueeze", "flatten"})
#: Keyword arguments that are never tensors with a graph.
SETTINGS = frozenset({"dim", "axis", "keepdim", "device", "dtype", "reduction", "training", "p", "eps", "ignore_index"})
#: They tell of a tensor's form, not of its values.
READ_ONLY_FORM = frozenset({"size", "dim", "numel", "nelement", "len", "type", "isinstance", "is_tensor"})

#: Methods of a distribution.
SAMPLES_WITHOUT_GRAPH = frozenset({"sample", "sample_n"})
DISTRIBUTION_RESULTS = frozenset({"rsample", "log_prob", "entropy"})

#: Methods of strings, loggers, progress bars and plots.
REPORTING_METHODS = frozenset(
    {"format", "info", "debug", "warning", "write", "print", "log", "log_dict", "set_description", "set_postfix"}
    | {"add_scalar", "add_scalars", "add_image", "add_images", "add_histogram", "imshow", "plot", "scatter"}
)

#: Builtins and library functions whose result is computed from their arguments by torch's own operations.
_PASSES_GRAPH = re.compile(
    r"(?:sum|abs|max|min|pow|einops\.(?:rearrange|reduce|repeat|einsum))$|torch\.distributions\."
)
_DIFFERENTIATES = re.compile(
    r"torch\.autograd\.(?:backward|grad|gradcheck|gradgradcheck|functional\.\w+)$|torch\.func\."
)
_NEEDS_GRAPH = re.compile(r"torchviz\.|torch\.utils\.checkpoint\.|torch\.(?:onnx|jit|export|fx)\.")
#: Libraries that read the values of a tensor, and never differentiate it.
_ONLY_READS = re.compile(
    r"\w+$|(?:numpy|scipy|sklearn|skimage|matplotlib|seaborn|pandas|PIL|cv2|imageio|math|statistics|logging|json|pickle"
    r"|time|os|sys|random|tqdm|wandb|mlflow|collections|itertools|copy|datetime|gc|warnings|soundfile|einops"
    r"|torchmetrics|torchvision|torchaudio|torch)\."
)
_INTEGER_TYPE = re.compile(
    r"(?:torch\.(?:u?int\d*|long|short|bool|(?:cuda\.)?(?:Long|Int|Short|Byte|Bool)Tensor)|int|bool)$"
)
_WITHOUT_GRADIENTS = re.compile(r"quantiz|onnx|tensorrt|torch\.jit\.(?:freeze|optimize_for_inference)|keras|tensorflow")

#: Meters whose `update` adds its first argument to a running total, as it is.
LIBRARY_METERS = frozenset({"timm.utils.AverageMeter", "timm.utils.metrics.AverageMeter"})


#: Whether autograd is on inside each context.
SWITCHES = {"torch.no_grad": False, "torch.inference_mode": False, "torch.enable_grad": True}
SWITCH_WORDS = ("no_grad", "inference_mode", "set_grad_enabled")
#: Methods of libraries' objects that give a context which leaves the grad mode alone.
NEUTRAL_CONTEXTS = frozenset(
    {"join", "average_parameters", "ema_scope", "profile", "start_run", "open", "lock"}
    | {*declared(lambda each: each.neutral_contexts)}
)
_HOOKS = declared(lambda each: each.hooks.items())
#: Hooks that frameworks call with autograd off, and those whose result they backpropagate.
EVALUATION_HOOKS = frozenset(name for name, hook in _HOOKS if not hook.has_autograd)
LOSS_HOOKS = frozenset(name for name, hook in _HOOKS if hook.has_autograd)
MODEL_TAKING_HOOK = "compute_loss"
#: The last names of the calls that backpropagate a loss.
BACKWARD_NAMES = frozenset({"backward", "manual_backward"})
PASS_NAMES = BACKWARD_NAMES | {"grad"}
#: Their `backward` takes the loss as an argument.
BACKWARD_RUNNERS = tuple(f".{name}" for name in declared(lambda each: each.backward_runners))
#: Keys under which a model returns what it has computed.
RESULT_KEYS = frozenset(
    {"out", "output", "outputs", "loss", "losses", "logit", "logits", "score", "scores", "hidden_states"}
    | {"last_hidden_state", "pooler_output", "pred_logits"}
)
OUTPUT_FIELDS = frozenset({"loss", "logits", "last_hidden_state", "pooler_output"})
#: Prefixes of the functions that a gradient passes through, and of those that compute outside torch.
PASS_GRADIENT = ("einops.", "torch.distributions.", "torch.nn.utils.rnn.")
LEAVE_TORCH = ("numpy.", "scipy.", "sklearn.", "math.")
#: Methods that list the parts of a Module.
MODULE_MEMBERS = frozenset({"parameters", "named_parameters", "children", "modules", "named_children", "named_modules"})
#: Calls that pick one class or action for each sample.
CHOICES = frozenset({"argmax", "argmin", "sample", "multinomial"})
#: Their result is no data.
MADE_UP = frozenset(f"torch.{name}" for name in ("rand", "randn", "randint", "zeros", "ones", "empty", "linspace"))
#: Calls that give a model trained weights, and keywords that ask a library's factory for them.
WEIGHT_LOADERS = frozenset({"load_state_dict", "from_pretrained", "load_from_checkpoint", "load"})
PRETRAINED_KEYWORDS = frozenset({"pretrained", "weights"})


def passes_graph(dotted: str) -> bool:
    return _PASSES_GRAPH.match(dotted) is not None


def differentiates(dotted: str) -> bool:
    return _DIFFERENTIATES.match(dotted) is not None


def needs_graph(dotted: str) -> bool:
    """It draws, traces or replays a graph."""
    return _NEEDS_GRAPH.match(dotted) is not None


def only_reads(dotted: str) -> bool:
    return _ONLY_READS.match(dotted) is not None and not differentiates(dotted) and not needs_graph(dotted)


def is_integer_type(dotted: str) -> bool:
    return _INTEGER_TYPE.match(dotted) is not None


def may_freeze(name: str) -> bool:
    """Libraries give such names to the functions that turn `requires_grad` off."""
    return suggests(name, Topic.FREEZING)


def makes_model_without_gradients(dotted: str) -> bool:
    return _WITHOUT_GRADIENTS.search(dotted) is not None
