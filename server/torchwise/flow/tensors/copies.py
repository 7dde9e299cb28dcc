"""Whether `value.to(..)` makes a copy. Modules, tokenizer outputs and graph batches move in place instead."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from torchwise.flow.ir.allowance import allows
from torchwise.flow.ir.budgets import Budget
from torchwise.flow.ir.inquiry import Ref, current
from torchwise.flow.ir.values import Attr, Call, Definition, Element, Item, Param, Part, Read, Value
from torchwise.flow.resolve import calls, classes, evidence, kinds, objects, sources, uses
from torchwise.flow.resolve.names import callee_name, resolve
from torchwise.spec.kinds import Kind
from torchwise.spec.names import GRAPH_PACKAGES, IN_PLACE_BATCH_PACKAGES, MODULE_CONVERSIONS
from torchwise.text.words import definition_word


def converts_a_copy(receiver: Ref) -> bool:
    """For the receiver of `.to()`, `.cuda()`, `.float()` and their kin."""
    possible = kinds.kinds(receiver) - {Kind.NONE}
    if not possible or not possible <= {Kind.TENSOR, Kind.NUMBER, Kind.UNKNOWN}:
        return False
    inner = receiver.value
    if isinstance(inner, Call) and inner.name in MODULE_CONVERSIONS and inner.receiver:
        return converts_a_copy(receiver.at(inner.receiver))
    origins = sources.sources(receiver)
    if origins and all(map(_is_computed, origins)):
        return True
    reads = _aliases(receiver)
    if evidence.is_used_unlike_tensor(each.value for each in reads):
        return False
    if Kind.TENSOR in possible:
        is_bare_batch = any(isinstance(each.value, Element) and kinds.batch_loader(each) for each in origins)
        return not (is_bare_batch and _may_hold_in_place_batches()) or any(map(_is_shown_tensor, _holders(receiver)))
    if evidence.is_used_unlike_tensor(use.ref.value for read in reads for use in uses.follow(read).uses):
        return False
    if any(_is_operand(each) or _is_target_of_criterion(each) for each in reads):
        return True
    return bool(origins) and all(_is_batch_tensor(each, reads) for each in origins)


def _is_batch_tensor(source: Ref, reads: Sequence[Ref]) -> bool:
    """It goes into a model or comes out of one, so it is no Module, and nothing in the project moves in place."""
    value = source.value
    whole = _walked_batch(source)
    if whole and any(map(_is_spread_into_model, _aliases(whole))):
        return not _may_hold_in_place_batches(GRAPH_PACKAGES)
    if isinstance(value, Call):
        return kinds.is_module(source.at(value.func)) and not _may_hold_in_place_batches()
    if not (_is_field_of_batch(source) and any(map(_is_model_input, [*reads, *_reads_of_siblings(source)]))):
        return False
    is_named = isinstance(value, Item) and kinds.kind(source.at(value.index)) is Kind.STRING
    return not _may_hold_in_place_batches(GRAPH_PACKAGES if is_named else IN_PLACE_BATCH_PACKAGES)


def _reads_of_siblings(source: Ref) -> Iterator[Ref]:
    """Those of the other names that the same statement unpacks."""
    part = source.value
    for each in part.statement.values if isinstance(part, Part) else ():
        if isinstance(each, Part) and each.base is getattr(part, "base", None) and each.parent:
            yield from evidence.family(source.at(each.parent))


def _walked_batch(source: Ref) -> Ref | None:
    """`batch`, for `batch[key]` and for the target of `for value in batch.values()` and its kin."""
    value = source.value
    if isinstance(value, Item):
        return source.at(value.base)
    element = value.base if isinstance(value, Part) and value.index == 1 else value
    walked = element.base if isinstance(element, Element) else None
    if isinstance(walked, Call) and walked.name == ("values" if element is value else "items"):
        return source.at(walked.receiver) if walked.receiver else None
    return source.at(walked) if isinstance(walked, Read) and element is value else None


def _is_spread_into_model(read: Ref) -> bool:
    """`model(**batch)`, `model(*batch)`, `model(batch["x"])` or `model(batch)`."""
    use = read.value.parent
    if isinstance(use, Call):
        return _is_model_input(read) and kinds.is_module(read.at(use.func))
    call = use.parent if isinstance(use, Element) or (isinstance(use, Item) and use.base is read.value) else None
    if use is None or not isinstance(call, Call) or not _is_model_input(read.at(use)):
        return False
    return kinds.is_module(read.at(call.func)) or all(isinstance(each.value, Element) for each in sources.sources(read))


def _is_computed(source: Ref) -> bool:
    return isinstance(source.value, Call) and source.value.name not in MODULE_CONVERSIONS and kinds.is_tensor(source)


def _holders(read: Ref) -> list[Ref]:
    return [read.at(each) for each in getattr(read.value, "definitions", ()) if each] or [read]


def _is_shown_tensor(holder: Ref) -> bool:
    return evidence.shown_by_uses(holder) is Kind.TENSOR


def _aliases(read: Ref) -> Sequence[Ref]:
    return list(dict.fromkeys(each for holder in _holders(read) for each in evidence.family(holder)))


def _is_field_of_batch(source: Ref) -> bool:
    """`x` in `for x, y in loader`, in `x, y = batch` or in `x = batch["x"]`."""
    value = source.value
    if not isinstance(value, Part | Item) or (isinstance(value, Part) and value.index is None):
        return False
    wholes = sources.sources(source.at(value.base))
    return bool(wholes) and all(_is_batch(each) or _is_field_of_batch(each) for each in wholes)


def _is_batch(source: Ref) -> bool:
    value = source.value
    if isinstance(value, Element) and isinstance(value.base, Call):
        return value.base.name not in ("items", "zip", "enumerate") and not value.base.name.startswith("named_")
    return isinstance(value, Element | Param)


def _is_model_input(read: Ref) -> bool:
    call = read.value.parent
    if not isinstance(call, Call) or call.func is read.value or not _calls_an_object(read.at(call)):
        return False
    return kinds.is_module(read.at(call.func)) or _gives_tensor(read.at(call)) or any(_criteria_taking(read.at(call)))


def _is_operand(read: Ref) -> bool:
    """A tensor operation computes with it."""
    call = read.value.parent
    row = kinds.operation(read.at(call)) if isinstance(call, Call) and read.value in call.args else None
    return (
        row is not None
        and row.is_pure
        and row.keeps_graph
        and not row.is_factory
        and getattr(call, "name", "") not in MODULE_CONVERSIONS
    )


def _is_target_of_criterion(read: Ref) -> bool:
    """`y` in `criterion(model(x), y)`, whose result is used as a tensor."""
    call = read.value.parent
    if not isinstance(call, Call) or call.args[1:] != [read.value] or not _is_criterion(read.at(call)):
        return False
    outputs = sources.local_sources(read.at(call.args[0]))
    return bool(outputs) and all(_is_model_output(each) for each in outputs)


def _is_model_output(source: Ref) -> bool:
    value = source.value
    made = source.at(value.base) if isinstance(value, Part) else source
    if not isinstance(made.value, Call):
        return False
    return kinds.is_tensor(source) or (_calls_an_object(made) and bool(made.value.arguments))


def _criteria_taking(output: Ref) -> Iterator[bool]:
    for use in uses.follow(output).uses:
        call = use.passed_to
        yield (
            call is not None
            and len(call.args) > 1
            and call.args[0] is use.ref.value
            and _is_criterion(use.ref.at(call))
        )


def _is_criterion(ref: Ref) -> bool:
    return _calls_an_object(ref) and not calls.callees(ref) and _gives_tensor(ref)


def _gives_tensor(ref: Ref) -> bool:
    result: Value = ref.value
    holder = result.parent if isinstance(result.parent, Definition) else result
    if kinds.is_tensor(ref.at(holder)):
        return True
    taken = (each.value.parent for each in evidence.family(ref.at(holder)))
    return any(isinstance(use, Attr) and use.name in ("item", "backward", "loss", "logits") for use in taken)


def _calls_an_object(ref: Ref) -> bool:
    """`model(..)` or `self.model(..)`: what is called is a variable, and no function, class or method."""
    call = ref.value
    assert isinstance(call, Call)
    func = call.func
    if not isinstance(func, Read) or callee_name(call) or resolve(func) is not None:
        return False
    if isinstance(func, Attr) and not objects.is_self(func.base):
        return func.name == "forward" or kinds.is_module(ref.at(func))
    return all(frame.function.name in ("forward", "__call__") for frame in calls.callees(ref))


def _may_hold_in_place_batches(packages: Sequence[str] = IN_PLACE_BATCH_PACKAGES) -> bool:
    """The project names a package whose batches move in place, or has a class of its own that could."""
    inquiry = current()
    home, program = inquiry.home, inquiry.program
    if any(home.mentioning(word) or program.files_mentioning(word) for word in packages):
        return True
    paths = [path for name in ("to", "cuda") for path in program.files_mentioning(definition_word(name))]
    if not allows(Budget.FILES, len(paths)):
        return True
    modules = [home, *filter(None, map(program.module, paths))]
    movers = (
        root for module in modules for name in ("to", "cuda") for root in module.mentioning(name) if root.name == name
    )
    return any(root.owner and not classes.is_module_class(root.owner) for root in movers)
