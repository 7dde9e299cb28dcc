from __future__ import annotations

from collections.abc import Iterator
from pathlib import PurePath

from torchwise.fixes import expressions
from torchwise.fixes.fix import safe, unsafe
from torchwise.flow.ir.certainty import Certainty, proven_if
from torchwise.flow.ir.inquiry import Ref, current, fact
from torchwise.flow.ir.source_files import Module
from torchwise.flow.ir.values import Attr, Call, Value
from torchwise.flow.resolve import calls, kinds, layers, objects, roles, sources
from torchwise.flow.resolve.names import callee_name, resolve
from torchwise.flow.tensors import changes, dtypes, purity
from torchwise.rules.rule import Finding, Related, Severity, quote, rule
from torchwise.spec.kinds import Kind
from torchwise.spec.pytorch.dtypes import DEFAULT_SETTERS, NEEDS_OWN_DTYPE, Dtype

_CONVERTERS = ("from_numpy", "tensor", "as_tensor", "float64", "double", "DoubleTensor")


@rule(Severity.ERROR, fixes=["float"], yields_to=["wrong-call"])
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
        if layer is None or purity.is_tried(call):
            continue
        model = Ref(call.func.base if isinstance(call.func, Attr) and call.name == "forward" else call.func)
        if certainty := min(
            changes.unchanged(model), changes.unchanged(layer), _keeps_default_dtype(call, layer.value)
        ):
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
    if resolve(func) is not None or objects.is_own_method(func):
        return False
    if not any(map(function.module.mentioning, (*_CONVERTERS, "DataLoader"))):
        return False
    return any(map(function.mentions, _CONVERTERS)) or not roles.module_class(function)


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
    for frame in calls.callees(ref):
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


@fact(on_cycle=False)
def _may_be_converted(model: Ref) -> bool:
    return any(
        _is_conversion(each) or ((inner := objects.unwrapped(each)) and _may_be_converted(inner))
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


def _keeps_default_dtype(call: Call, layer: Value) -> Certainty:
    """`UNKNOWN` if a file that is tied to this code changes it, and `PRESUMED` if only another one does."""
    program, own = current().program, (call.function.module, layer.function.module)
    setters = {path for word in DEFAULT_SETTERS for path in program.files_mentioning(word)}
    words = (*DEFAULT_SETTERS, *sorted(PurePath(path).stem for path in setters))
    importers = program.files_mentioning(call.function.module.stem) if setters else ()
    if any(module.mentioning(word) for module in own for word in words) or not setters.isdisjoint(importers):
        return Certainty.UNKNOWN
    return proven_if(not setters)
