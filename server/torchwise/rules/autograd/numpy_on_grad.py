from __future__ import annotations

from collections.abc import Iterator

from torchwise.fixes import expressions
from torchwise.fixes.fix import Fix, safe
from torchwise.flow.autograd.fate import fates_of_numbers
from torchwise.flow.autograd.grad_mode import Mode, grad_mode, local_grad_mode
from torchwise.flow.autograd.graph import State, graph, is_proven, requires_grad
from torchwise.flow.autograd.lineage import lineage
from torchwise.flow.control import conditions, nesting
from torchwise.flow.devices import may_be_on_gpu
from torchwise.flow.ir.certainty import Certainty, proven_if
from torchwise.flow.ir.inquiry import Ref
from torchwise.flow.ir.values import Attr, Call, Item
from torchwise.flow.models import trainable
from torchwise.flow.models.model_calls import called_module, model_call_of
from torchwise.flow.resolve import constants, kinds, objects, roles, sources
from torchwise.flow.resolve.names import callee_name
from torchwise.flow.tensors import arrays
from torchwise.rules.rule import Finding, Related, Severity, quote, rule
from torchwise.spec.pytorch.autograd import TAKE_ONLY_FORM
from torchwise.spec.pytorch.devices import ARRAY_READER_WORDS

#: These pass NumPy's keywords to the tensor's method of the same name, which raises on them.
_REFUSE_TENSORS = frozenset(
    f"numpy.{name}" for name in ("mean", "sum", "prod", "std", "var", "max", "min", "amax", "amin", "any", "all")
)


@rule(Severity.ERROR, needs=ARRAY_READER_WORDS, fixes=["detach"])
def numpy_on_grad(call: Call) -> Iterator[Finding]:
    """`.numpy()`, NumPy, scikit-learn or matplotlib is given a tensor that requires grad.

    ## Why it matters
    The call raises "Can't call numpy() on Tensor that requires grad". `.cpu()` keeps the graph, and so does `eval()`.
    A Parameter raises too.

    It is a warning where the model's layers or the function's callers are out of sight, and where the model meets
    code that may freeze it, such as `model.apply(...)` or a library's helper.

    ## Example
    ```python
    layer = nn.Linear(4, 2)
    weights = layer.weight.cpu().numpy()
    ```

    ## Instead
    ```python
    layer = nn.Linear(4, 2)
    weights = layer.weight.detach().cpu().numpy()
    ```

    ## Fix
    Adds `.detach()`, `.cpu()` if the tensor may be on a GPU, and `.numpy()` for `np.mean` and the others that refuse
    any tensor. It is safe where the finding is an error. There is no fix if the array goes on into the loss: detaching
    would stop the error, and the learning too. Use torch's own operations there.

    ## When to ignore
    When the model is frozen, or the function is called under `no_grad`, by code that torchwise cannot see.
    """
    given = arrays.converted(call)
    if not given or ((mode := local_grad_mode(call)) and mode.mode is not Mode.ON):
        return
    if roles.is_fallback_for_torch(call) or roles.expects_failure(call) or conditions.may_be_caught(call):
        return
    attached = (each for each in given if requires_grad(each) and not _is_weight_of_unknown(each))
    failing = (_failing_context(each) for each in attached if not _is_detached_sometimes(each))
    context = next(filter(None, failing), None)
    if context and (graph(context).certainty is Certainty.PROVEN or not roles.is_test(call.function)):
        yield _finding(call, context)


def _finding(call: Call, given: Ref) -> Finding:
    found = graph(given)
    feeds_loss = _feeds_loss(Ref(call))
    advice = "it feeds the loss, so keep the computation in torch" if feeds_loss else "call `.detach()` first"
    return Finding(
        call,
        f"{quote(given)} {'requires' if _is_tensor(call, given) else 'holds tensors that require'} grad, "
        f"so NumPy cannot read it; {advice}",
        [Related(found.origin and model_call_of(found.origin), "the graph starts here")],
        [None if feeds_loss else _detach(call, given)],
        certainty=proven_if(_is_whole_story(given) and is_proven(given)),
    )


def _feeds_loss(array: Ref) -> bool:
    """A loss is computed from its numbers. Those that become a model's input, or go to unseen code, are data."""
    for found in fates_of_numbers(array):
        called = (called_module(use.ref.at(use.consumer)) for use in found.uses)
        if found.backward and not found.unseen and not any(each and trainable.weights(each) for each in called):
            return True
    return False


def _is_weight_of_unknown(ref: Ref) -> bool:
    """Exporters and converters read the weights of models that were frozen when they were loaded."""
    found = graph(ref)
    leaf = found.leaf or found.origin
    if leaf is None or not isinstance(leaf.value, Attr) or objects.is_self(leaf.value.base):
        return False
    root = leaf.value.base
    while isinstance(root, Attr | Item):
        root = root.base
    return not any(isinstance(each.value, Call) or objects.class_of(each) for each in objects.objects(leaf.at(root)))


def _is_detached_sometimes(ref: Ref) -> bool:
    """Which path runs may follow from the same setting that decides whether there is a graph."""
    for source in sources.local_sources(ref):
        value = source.value
        if getattr(value, "name", "") in ("detach", "data", "numpy", "item", "tolist"):
            return True
        inner = value.base if isinstance(value, Item) else value.receiver if isinstance(value, Call) else None
        is_converted = isinstance(value, Item) or getattr(value, "name", "") in {"cpu", "float", *TAKE_ONLY_FORM}
        if inner and is_converted and inner.order < ref.value.order and _is_detached_sometimes(source.at(inner)):
            return True
    return False


def _failing_context(given: Ref) -> Ref | None:
    for context in nesting.activations(given, lambda _: False):
        is_live = not any(map(constants.is_dead, nesting.sites(context))) and not _is_shown_plain(context)
        if is_live and grad_mode(context).mode is Mode.ON and requires_grad(context):
            return context
    return None


def _is_shown_plain(given: Ref) -> bool:
    """A caller, or a helper that raises, has looked at its `requires_grad`."""
    failed = (test for test, outcome in conditions.known_at(given) if not outcome)
    flags = (
        test.at(test.value.base)
        for test in failed
        if isinstance(test.value, Attr) and test.value.name == "requires_grad"
    )
    return any(objects.may_be_same(tested, each) for tested in flags for each in lineage([given]))


def _is_whole_story(given: Ref) -> bool:
    """The mode at the outermost call is no assumption, or the same code backpropagates."""
    outermost = nesting.sites(given)[-1].value.function
    if any(map(outermost.module.mentioning, ("set_grad_enabled", "enter_context", "__enter__"))):
        return False  # the mode may be set in a way that we do not follow
    return outermost.is_module_level or (outermost.mentions("backward") and graph(given).state is State.ATTACHED)


def _is_tensor(call: Call, given: Ref) -> bool:
    return given.value is call.receiver or kinds.is_tensor(given)


def _detach(call: Call, given: Ref) -> Fix | None:
    """It stays a tensor where NumPy takes one, since `np.exp` and its kin then return a tensor too."""
    value = given.value
    if not _is_tensor(call, given):
        return None
    is_on_cpu = isinstance(value, Call) and value.name == "cpu"
    suffix = ".detach()" if is_on_cpu or not may_be_on_gpu(Ref(value)) else ".detach().cpu()"
    if callee_name(call) in _REFUSE_TENSORS:
        suffix += ".numpy()"
    elif isinstance(value, Call) and is_on_cpu and value.receiver:
        value = value.receiver
    return safe("detach", f"Add `{suffix}`", expressions.append(value, suffix))
