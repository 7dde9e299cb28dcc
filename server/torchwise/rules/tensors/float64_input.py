from __future__ import annotations

from collections.abc import Iterator

from torchwise.fixes import expressions
from torchwise.fixes.fix import safe, unsafe
from torchwise.flow.ir.inquiry import Ref
from torchwise.flow.ir.source_files import Module
from torchwise.flow.ir.values import Attr, Call, Value
from torchwise.flow.resolve import calls, classes, kinds, layers, objects, roles, sources
from torchwise.flow.resolve.names import callee_name, is_mentioned, resolve
from torchwise.flow.tensors import changes, dtypes, purity
from torchwise.rules.rule import Finding, Related, Severity, quote, rule
from torchwise.spec.kinds import Kind
from torchwise.spec.pytorch.dtypes import NEEDS_OWN_DTYPE, Dtype

_DEFAULT_SETTERS = ("set_default_dtype", "set_default_tensor_type")
_CONVERTERS = ("from_numpy", "tensor", "as_tensor", "float64", "double", "DoubleTensor")


@rule(Severity.ERROR, fixes=["float"])
def float64_input(call: Call) -> Iterator[Finding]:
    """A float64 tensor, usually from NumPy, goes into a float32 layer.

    ## Why it matters
    NumPy makes 64-bit floats by default, and `torch.from_numpy` and `torch.tensor` keep them. Layers have 32-bit
    weights and do not convert their input, so they raise "mat1 and mat2 must have the same dtype" or the like.

    ## Example
    ```python
    x = torch.from_numpy(np.random.randn(8, 3))
    y = nn.Linear(3, 1)(x)
    ```

    ## Instead
    ```python
    x = torch.from_numpy(np.random.randn(8, 3)).float()
    y = nn.Linear(3, 1)(x)
    ```

    ## Fix
    Converts the input at the call. Converting once, where the tensor is made, is cheaper and also covers the targets.
    The fix is safe only for a layer of torch's own whose every use is in sight.

    ## When to ignore
    When code that we cannot see converts the model to float64. If such code is given the model, this is a warning.
    """
    if not _may_call_model(call):
        return
    for argument in call.args[:2]:
        found = dtypes.typed(argument)
        if not (found and found.dtype is Dtype.DOUBLE) or kinds.kind(argument) is Kind.ARRAY:
            continue
        layer = _refusing_layer(Ref(call), argument, call.function.module)
        if layer is None or purity.is_tried(call) or _default_may_change():
            continue
        model = Ref(call.func.base if isinstance(call.func, Attr) and call.name == "forward" else call.func)
        if certainty := min(changes.unchanged(model), changes.unchanged(layer)):
            # The methods of a class can do anything to its layers.
            is_plain = changes.is_in_sight(model) and not objects.classes_of(model) and not purity.is_caught(call)
            edit = expressions.append(argument, ".float()")
            yield Finding(
                argument,
                f"{quote(argument)} is float64, but the weights of {quote(call.func)} are float32",
                related=[Related(found.origin, "This makes float64"), Related(layer, "This layer is float32")],
                fixes=[(safe if is_plain else unsafe)("float", "Convert it with `.float()`", edit)],
                certainty=certainty,
            )


def _may_call_model(call: Call) -> bool:
    """A Module's own calls are left to the finding where it is called, unless they make the tensor themselves."""
    func, function = call.func, call.function
    if not call.args or (isinstance(func, Attr) and func.name != "forward" and not objects.is_self(func.base)):
        return False
    if resolve(func) is not None or _is_method(call):
        return False
    if not any(map(function.module.mentioning, (*_CONVERTERS, "DataLoader"))):
        return False
    return any(map(function.mentions, _CONVERTERS)) or not roles.module_class(function)


def _is_method(call: Call) -> bool:
    owner = call.function.owner
    return (
        owner is not None
        and call.receiver is not None
        and classes.method(classes.lineage(owner), call.name) is not None
    )


def _refusing_layer(ref: Ref, argument: Value, home: Module) -> Ref | None:
    """The float32 layer that the doubles in a call's argument always reach."""
    call = ref.value
    assert isinstance(call, Call)
    makers = layers.called_objects(ref)
    if (
        len(makers) != 1
        or _may_be_converted(ref.at(call.func))
        or _converts_models(makers[0].value.function.module, home)
    ):
        return None
    if callee_name(makers[0]) == layers.SEQUENTIAL or layers.layer_of(makers[0]):
        return _first_weights(makers[0]) if call.args[0] is argument else None
    for frame in calls.callees(ref)[:1]:
        for inner in frame.function.body.calls:
            found = (
                dtypes.typed(Ref(inner.args[0], frame))
                if inner.args and not inner.guards() and not callee_name(inner)
                else None
            )
            is_same = found is not None and found == dtypes.typed(ref.at(argument))
            if is_same and (layer := _refusing_layer(Ref(inner, frame), inner.args[0], home)):
                return layer
    return None


def _first_weights(maker: Ref) -> Ref | None:
    call, name = maker.value, callee_name(maker)
    if not isinstance(call, Call):
        return None
    if name != layers.SEQUENTIAL:
        return maker if NEEDS_OWN_DTYPE.fullmatch(name) and not {"dtype", "**"} & call.keywords.keys() else None
    for stage in layers.stages(maker):
        made = objects.prototypes(stage)
        layer = layers.layer_of(made[0]) if len(made) == 1 else None
        if layer is None or layer.has_weights or layer.name == layers.SEQUENTIAL:
            return _first_weights(made[0]) if len(made) == 1 and not _may_be_converted(stage) else None
    return None


def _may_be_converted(model: Ref, depth: int = 0) -> bool:
    return depth > 5 or any(
        _is_conversion(each) or ((inner := objects.unwrapped(each)) and _may_be_converted(inner, depth + 1))
        for each in sources.sources(model)
    )


def _converts_models(*modules: Module) -> bool:
    """Something in these files that is not known to be a tensor may become float64."""
    roots = (
        root
        for module in dict.fromkeys(modules)
        for word in ("double", "to", "type")
        for root in module.mentioning(word)
    )
    found = (call for root in roots for inner in root.with_nested() for call in inner.body.calls)
    return any(call.receiver and _is_conversion(Ref(call)) and not kinds.is_tensor(call.receiver) for call in found)


def _is_conversion(ref: Ref) -> bool:
    call = ref.value
    if not isinstance(call, Call):
        return False
    return (
        call.name == "double"
        or (call.name == "type" and bool(call.args))
        or (call.name == "to" and dtypes.changes_dtype(ref))
    )


def _default_may_change() -> bool:
    return any(map(is_mentioned, _DEFAULT_SETTERS))
