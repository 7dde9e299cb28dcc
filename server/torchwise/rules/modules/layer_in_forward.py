from __future__ import annotations

from collections.abc import Iterator

from torchwise.flow.ir.definitions import Class
from torchwise.flow.ir.inquiry import Ref
from torchwise.flow.ir.values import Attr, Call
from torchwise.flow.models import members
from torchwise.flow.models.fresh_layers import fresh_layer
from torchwise.flow.models.members import Content
from torchwise.flow.resolve import activations, attributes, objects, roles
from torchwise.flow.resolve.layers import SEQUENTIAL, possible_stages
from torchwise.flow.resolve.names import callee_name, resolve
from torchwise.rules.rule import Finding, Related, Severity, quote, rule
from torchwise.spec.names import LAYER_TENSORS, RETURN_THEIR_MODULE
from torchwise.spec.pytorch.modules import is_library_layer
from torchwise.spec.tables.operations import LAYERS

#: A constructor that names one of these may give its layers fixed weights.
_SETTING_WORDS = (
    *("weight", "weights", "parameters", "requires_grad", "requires_grad_"),
    *("load_state_dict", "pretrained", "from_pretrained"),
)
_HARMLESS = (RETURN_THEIR_MODULE - {"apply", "requires_grad_"}) | {"forward", "flatten_parameters"}
_RANDOM_INITIALISERS = ("xavier", "kaiming", "normal", "uniform", "trunc_normal", "orthogonal")


@rule(Severity.WARNING)
def layer_in_forward(call: Call) -> Iterator[Finding]:
    """A layer with weights is built during the forward pass.

    ## Why it matters
    Every call makes a new layer with fresh weights, which no optimizer knows and no checkpoint holds. It never
    learns, and with random weights the model gives another output each time, also in evaluation.

    ## Example
    ```python
    class Head(nn.Module):
        def forward(self, x):
            return nn.Linear(64, 10)(x)
    ```

    ## Instead
    ```python
    class Head(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc = nn.Linear(64, 10)

        def forward(self, x):
            return self.fc(x)
    ```

    ## When to ignore
    When you want a new random projection each time. For a normalisation without weights, use its function, such as
    `F.layer_norm`. If the input size is known only at run time, use `nn.LazyLinear`.
    """
    is_stage = call.parent is not None and callee_name(call.parent) == SEQUENTIAL
    if (
        call.function.is_module_level
        or call.function.name == "__init__"
        or is_stage
        or not _builds_fresh_weights(Ref(call))
    ):
        return
    fresh = fresh_layer(call)
    if fresh is None or roles.is_test(call.function) or not all(map(_leaves_weights_fresh, fresh.touched)):
        return
    yield Finding(
        call,
        f"{quote(call)} is built anew on every forward pass, so its weights never train; build it in `__init__`",
        [Related(next((each for each in fresh.runs if each.value is not call.parent), None), "It runs here")],
    )


def _builds_fresh_weights(ref: Ref) -> bool:
    call = ref.value
    name = callee_name(call)
    if name == SEQUENTIAL:
        built = (each for stage in possible_stages(ref) for each in objects.objects(stage))
        return any(each.value.function is call.function and _builds_fresh_weights(each) for each in built)
    if name in LAYERS or is_library_layer(name):
        has_weights = name not in LAYERS or LAYERS[name].has_weights
        return (
            has_weights and "_weight" not in getattr(call, "keywords", ()) and members.content(ref) is Content.WEIGHTS
        )
    if not (isinstance(call, Call) and isinstance(cls := resolve(call.func), Class)):
        return False
    if not members.builds_weights(cls) or not activations.runs_with_forward(call.function):
        return False
    builders = [frame.function for frame in attributes.construction(ref)]
    is_fixed = any(each.mentions(word) for each in builders for word in _SETTING_WORDS)
    made = (each for builder in builders for each in builder.body.calls if callee_name(each) in LAYERS)
    return not is_fixed and any(LAYERS[callee_name(each)].has_weights for each in made)


def _leaves_weights_fresh(read: Attr) -> bool:
    if read.name not in LAYER_TENSORS:
        return read.name in _HARMLESS
    taker = read.parent.parent if isinstance(read.parent, Attr) and read.parent.name == "data" else read.parent
    return isinstance(taker, Call | Attr) and taker.name.startswith(_RANDOM_INITIALISERS)
