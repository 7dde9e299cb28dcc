"""The calls of classification losses, and what they are given."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torchwise.flow.control import nesting
from torchwise.flow.ir.allowance import first
from torchwise.flow.ir.budgets import Budget
from torchwise.flow.ir.definitions import Class, Function
from torchwise.flow.ir.derived import is_derived
from torchwise.flow.ir.inquiry import Ref, current, fact, remembered
from torchwise.flow.ir.source_files import is_test_file
from torchwise.flow.ir.values import Attr, Branch, Call, Collection, Const, Item, Opaque, Param, Store, Value
from torchwise.flow.resolve import activations, classes, layers, objects, roles, uses
from torchwise.flow.resolve.names import callee_name, is_mentioned, qualified_name
from torchwise.flow.tensors import checks, scores
from torchwise.flow.tensors.scores import Score
from torchwise.spec.pytorch.losses import KEEP_ELEMENTS, LOSSES, SIGMOIDS, SOFTMAXES, Loss, Scale

#: What these give is the same for logits as for their softmax.
_BLIND_TO_SCALE = frozenset({"argmax", "argsort", "size", "shape", "dim", "device", "dtype", "ndim"})


class LossCall(NamedTuple):
    loss: Loss
    call: Ref
    input: Ref
    #: The constructions of the criterion, or the reads of the function.
    makers: Sequence[Ref]
    #: What the input holds.
    scores: Sequence[Score]
    #: Of a choice of models, the one that `scores` are about.
    model: Class | None = None


def loss_calls(call: Call, loss: Loss) -> list[LossCall]:
    """The call as a call of `loss`: once, or once for each caller where the callers decide what it is or gets."""
    if len(call.args) + len(call.keywords) < 2 or not _is_named_in_project(loss):
        return []
    return [each for each in _loss_calls(call) if each.loss is loss]


def misfed(call: Call, loss: Loss, scale: Scale) -> list[LossCall]:
    """If this is the first call in its function that gives `loss` one source of `scale`: all that do."""
    own = _given(call, loss, scale)
    if own is None or roles.is_test(call.function):
        return []
    origin = own.scores[0].origin.value
    others = (_given(each, loss, scale) for each in call.function.body.calls)
    group = [each for each in others if each and each.scores[0].origin.value is origin]
    return group if group[0].call.value is call else []


def misfed_elsewhere(forward: Function, loss: Loss) -> list[LossCall]:
    """The calls of `loss` in other files that get probabilities which this `forward` makes."""
    owner = forward.owner
    if forward.name != "forward" or owner is None or not _names_activation(owner):
        return []
    program = current().program
    words = [name.rpartition(".")[2] for name, each in LOSSES.items() if each is loss]
    with_loss = {path for word in words for path in program.files_mentioning(word)}
    paths = [path for path in program.files_mentioning(owner.name) if path in with_loss and not is_test_file(path)]
    paths = first(Budget.FILES, (path for path in paths if path != forward.module.path))
    for module in map(program.module, paths if paths and _returns_probabilities(forward) else ()):
        for inner in (inner for root in (module.roots if module else ()) for inner in root.with_nested()):
            for call in inner.body.calls:
                found = _given(call, loss, Scale.PROBABILITIES)
                if found and any(each.step.value.function is forward for each in found.scores):
                    return [found]
    return []


def only_feeds(score: Score, loss: Loss) -> bool:
    """Every use that we see of an activation's result is `loss`, or would be the same without the activation."""
    for step in _applications(score):
        for context in activations.contexts(Ref(step)):
            found = uses.follow(context, _same_elements)
            if found.escapes or not all(_tolerates(use, score, loss) for use in found.uses):
                return False
    return True


@remembered(on_cycle=False)
def _is_named_in_project(loss: Loss) -> bool:
    return any(is_mentioned(name.rpartition(".")[2]) for name, each in LOSSES.items() if each is loss)


@remembered(on_cycle=())
def _loss_calls(call: Call) -> Sequence[LossCall]:
    if len(call.arguments) < 2 or not (len(call.arguments) == 2 or callee_name(call) in LOSSES):
        return ()
    if any(isinstance(each, Const | Collection | Opaque) for each in call.arguments[:2]):
        return ()
    called = Ref(call)
    if callee_name(call) not in LOSSES and not any(map(_loss_made_by, layers.called_objects(called))):
        return ()
    given = call.argument(0, "input")
    is_local = callee_name(call) or objects.is_self(getattr(call.func, "base", call.func))
    found = _loss_call(called)
    if given is None or (found and is_local and not _depends_on_caller(Ref(given))):
        return [found] if found else ()
    return [each for context in activations.contexts(called) if (each := _loss_call(context))]


def _depends_on_caller(given: Ref) -> bool:
    return scores.scale(given) is None and any(not each.is_receiver for each in given.value.function.body.params)


@fact(on_cycle=None)
def _loss_call(ref: Ref) -> LossCall | None:
    call = ref.value
    given = call.argument(0, "input") if isinstance(call, Call) else None
    if given is None or not isinstance(call, Call):
        return None
    makers = [ref.at(call.func)] if callee_name(call) else layers.called_objects(ref)
    found = {_loss_made_by(each) for each in makers}
    loss = found.pop() if len(found) == 1 else None
    is_class = callee_name(call).rpartition(".")[2][:1].isupper()
    return (
        LossCall(loss, ref, ref.at(given), makers, scores.scores_at(ref.at(given), ref) or ())
        if loss and not is_class
        else None
    )


def _loss_made_by(maker: Ref) -> Loss | None:
    if cls := objects.class_of(maker):
        is_overridden = any(classes.method(classes.lineage(cls), name) for name in ("forward", "__call__"))
        inherited = [LOSSES[base] for base in classes.library_bases(cls) if base in LOSSES]
        return inherited[0] if inherited and not is_overridden else None
    if name := qualified_name(maker):
        return LOSSES.get(name) if name.startswith("torch.nn.functional.") else None
    name = callee_name(maker)
    if name == "functools.partial" and isinstance(maker.value, Call) and len(maker.value.args) == 1:
        return _loss_made_by(maker.at(maker.value.args[0]))
    return None if name.startswith("torch.nn.functional.") else LOSSES.get(name)


def _given(call: Call, loss: Loss, scale: Scale) -> LossCall | None:
    for found in loss_calls(call, loss):
        for model, held in ((None, found.scores), *scores.scores_by_model(found.input)):
            is_misfed = held and all(each.scale is scale and not _may_be_replaced(each) for each in held)
            if is_misfed and not _may_suit_model(found.call, is_one_of_several=model is not None):
                return found._replace(scores=held, model=model)
    return None


def _may_suit_model(call: Ref, *, is_one_of_several: bool) -> bool:
    """The program may pick this loss for other models only, by means that no condition of ours can follow."""
    if not is_one_of_several:
        tested = set(checks.names_tested(call))
        return bool(tested & checks.TYPE_TESTS) and tested.isdisjoint(("Tensor", "is_tensor", "tuple", "list", "dict"))
    function = call.value.function
    children = classes.subclasses(function.owner) if function.owner else ()
    if any(isinstance(each, Branch) for each in call.value.blocks()) or classes.method(children, function.name):
        return True
    chains = nesting.activations(call, lambda _: False)
    return all(any(map(_has_other_side, nesting.guards_around(each))) for each in chains)


def _has_other_side(guard: Ref) -> bool:
    sides = [each for each in guard.value.statement.values if isinstance(each, Branch)]
    return len(sides) > 1 and all(each.contents() for each in sides)


def _may_be_replaced(score: Score) -> bool:
    """A subclass overrides a method on the way, or a helper gives the model another layer."""
    frame = score.step.frame
    while frame:
        function, model = frame.function, frame.receiver
        if model and isinstance(model.value, Param) and (cls := objects.class_of(model)):
            if any(classes.method([child], function.name) for child in classes.subclasses(cls)):
                return True
        elif model and isinstance(model.value, Call):
            for read in (use.consumer for use in activations.module_uses(model).uses):
                is_assigned = isinstance(read.parent, Store) and read.parent.target is read
                if (
                    is_assigned
                    and isinstance(read, Attr)
                    and not objects.is_self(read.base)
                    and function.mentions(read.name)
                ):
                    return True
        frame = frame.caller
    return False


def _names_activation(cls: Class) -> bool:
    return any(method.mentions(word) for method in cls.methods for word in sorted(SOFTMAXES | SIGMOIDS))


def _returns_probabilities(forward: Function) -> bool:
    returned = [step.value for step in forward.body.returns if step.value]
    parts = [part for each in returned for part in (each.items if isinstance(each, Collection) else [each])]
    return any(scores.scale(part) is Scale.PROBABILITIES for part in parts)


def _applications(score: Score) -> Iterator[Value]:
    """The written calls whose result would change with the activation."""
    step = score.step.value
    if is_derived(step):
        sequential = score.origin.value.parent
        yield from (each.value for each in activations.calls_of(Ref(sequential))) if sequential else ()
        yield step.function.body.values[step.order]
    elif score.origin == score.step:
        yield step
    else:
        yield from (each.value for each in activations.calls_of(Ref(score.origin.value)))
        yield step


def _same_elements(use: uses.Use) -> Iterator[Ref]:
    call, consumer = use.method_call, use.consumer
    if call and call.name in KEEP_ELEMENTS:
        yield use.ref.at(call)
    elif isinstance(consumer, Item) or (isinstance(consumer, Attr) and consumer.name == "data"):
        yield use.ref.at(consumer)


def _tolerates(use: uses.Use, score: Score, loss: Loss) -> bool:
    consumer = use.consumer
    if any(_same_elements(use)):
        return True
    call = use.method_call or use.passed_to
    if isinstance(consumer, Attr | Call) and consumer.name in _BLIND_TO_SCALE:
        return True
    if call and call.name in ("max", "topk") and score.name in SOFTMAXES:
        return _gives_only_indices(call)
    found = _loss_call(use.ref.at(call)) if call else None
    return found is not None and found.loss is loss and found.input == use.ref


def _gives_only_indices(call: Call) -> bool:
    """`_, predicted = outputs.max(1)`, `outputs.max(1)[1]` or `.indices`."""
    for consumer in uses.consumers(call):
        index = getattr(consumer, "index", None)
        is_indices = getattr(index, "value", index) == 1 or getattr(consumer, "name", "") == "indices"
        if not is_indices and getattr(consumer.parent, "reads", True):
            return False
    return True
