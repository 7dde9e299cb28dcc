from __future__ import annotations

from collections.abc import Iterator, Sequence

import libcst as cst

from torchwise.flow.ir.definitions import Class
from torchwise.flow.ir.inquiry import Ref, fact
from torchwise.flow.ir.source_files import Module
from torchwise.flow.ir.values import Attr, Call, Collection, Const, Definition, Element, Item, Op, Read, Store, Value
from torchwise.flow.resolve import classes, constants, containers, objects, roles, sources, uses
from torchwise.flow.resolve.library_objects import library_class
from torchwise.flow.resolve.names import callee_name, is_mentioned, resolve
from torchwise.flow.tensors import samples
from torchwise.rules.rule import Finding, Related, Severity, quote, rule
from torchwise.spec import frameworks as spec
from torchwise.spec.libraries.transformers import INPUTS, LABELS, TRAINER

#: Methods and functions that keep every token in its place.
_KEEPING_METHODS = frozenset(
    {"to", "cuda", "cpu", "long", "clone", "contiguous", "copy", "pin_memory", "masked_fill", "astype", "detach"}
)
_KEEPING_FUNCTIONS = frozenset({"torch.tensor", "torch.as_tensor", "torch.from_numpy", "torch.LongTensor", "list"})
_STACKERS = frozenset({"torch.stack", "torch.nn.utils.rnn.pad_sequence", "numpy.stack"})


@rule(Severity.WARNING, needs={LABELS, "Trainer", "train_dataset", "loss"})
def labels_shifted_twice(call: Call) -> Iterator[Finding]:
    """A causal language model of transformers is given labels that are already shifted by one.

    ## Why it matters
    These models compare position i with label i + 1 themselves, so `labels` should equal `input_ids`. With
    `labels=tokens[:, 1:]`, as a hand-written loss needs them, the model learns to predict the token after the next.
    The loss looks healthy, and the generated text is nonsense.

    ## Example
    ```python
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("gpt2")
    loss = model(input_ids=tokens[:, :-1], labels=tokens[:, 1:]).loss
    ```

    ## Instead
    ```python
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("gpt2")
    loss = model(input_ids=tokens, labels=tokens).loss
    ```

    ## When to ignore
    When the checkpoint is one of the few decoders that do not shift, such as BART's, and is loaded by an Auto class.
    """
    may_matter = call.name == "Trainer" or not call.keywords.keys().isdisjoint((LABELS, "**", "train_dataset"))
    if not (may_matter and is_mentioned("transformers") and is_mentioned(LABELS)):
        return
    ref = Ref(call)
    is_trainer = isinstance(resolve(call.func), str | Class) and library_class(ref) == TRAINER
    pairs = _in_trainer(ref, call) if is_trainer else _in_call(ref, call)
    shifted = next(filter(None, (_shifted(*pair) for pair in pairs)), None)
    if shifted and not roles.is_test(call.function):
        yield Finding(
            shifted if shifted.value.function.module is call.function.module else call,
            f"{quote(shifted)} shifts the labels, and the model shifts them again, so it learns to skip a token; "
            "give it the input ids as labels",
            related=[Related(call, "The model computes its own loss here"), Related(shifted, "They are shifted here")],
        )


def _in_call(ref: Ref, call: Call) -> Iterator[tuple[Ref, Ref]]:
    model = call.receiver if call.name == "forward" and call.receiver else call.func
    if callee_name(call) or not _shifts(ref.at(model)) or not _may_use_loss(ref):
        return
    inputs, labels, batch = call.argument(0, INPUTS), call.keywords.get(LABELS), call.keywords.get("**")
    if inputs and labels:
        yield ref.at(inputs), ref.at(labels)
    elif isinstance(batch, Element) and not call.function.mentions("pop"):
        yield from _in_batches(_batches(ref.at(batch.base)))


def _in_trainer(ref: Ref, call: Call) -> Iterator[tuple[Ref, Ref]]:
    model, cls = call.argument(0, "model"), objects.class_of(ref)
    has_own_loss = "compute_loss_func" in call.keywords or (
        cls and classes.method(classes.lineage(cls), "compute_loss")
    )
    if model is None or has_own_loss or not _shifts(ref.at(model)):
        return
    collator, dataset = call.argument(2, "data_collator"), call.argument(3, "train_dataset")
    if collator and any("LanguageModeling" in callee_name(each) for each in objects.objects(ref.at(collator))):
        return  # it makes its own labels
    for given in filter(None, (collator, dataset)):
        yield from _in_batches(_mappings_near(_files_of(ref.at(given))))


def _files_of(ref: Ref) -> list[Module]:
    made = objects.objects(ref)
    defined = (cls.module for each in made if (cls := objects.class_of(each)))
    return list(dict.fromkeys([*(each.value.function.module for each in made), *defined]))


def _batches(batch: Ref) -> Sequence[Ref]:
    """The mappings that a batch is, or that its loader may have made it from."""
    made = sources.sources(batch)
    written = [
        each
        for each in made
        if containers.is_mapping(each) and any(one.key == LABELS for one in containers.entries(each))
    ]
    return written or _mappings_near([batch.value.function.module])


def _mappings_near(files: Sequence[Module]) -> list[Ref]:
    """A batch passes through `map`, collators and loaders, where we cannot follow it. A file rarely has two kinds."""
    functions = (inner for module in files for root in module.mentioning(LABELS) for inner in root.with_nested())
    found: dict[Ref, None] = {}
    for value in (each for function in functions for each in function.body.values):
        holder = value.parent if isinstance(value, Const) and value.value == LABELS else None
        if isinstance(holder, Collection) or (
            isinstance(value, Call) and LABELS in value.keywords and callee_name(value) == "dict"
        ):
            found[Ref(holder or value)] = None
        elif isinstance(holder, Item) and any(each.target is holder for each in holder.function.body.stores):
            found[Ref(holder)] = None
    return list(found)


def _in_batches(batches: Sequence[Ref]) -> Iterator[tuple[Ref, Ref]]:
    for batch in batches:
        value = batch.value
        if isinstance(value, Item):
            written = {
                getattr(each.target.index, "value", None): batch.at(each.value)
                for each in value.function.body.stores
                if isinstance(each.target, Item) and each.target.base.text == value.base.text
            }
            reads = (each for each in written[LABELS].value.walk() if isinstance(each, Item))
            own = next((batch.at(each) for each in reads if getattr(each.index, "value", None) == INPUTS), None)
            inputs = written.get(INPUTS, own)
            yield from [(inputs, written[LABELS])] if inputs else ()
        else:
            held = {each.key: each.value for each in containers.entries(batch)}
            yield from [(held[INPUTS], held[LABELS])] if INPUTS in held and LABELS in held else ()


@fact(on_cycle=False)
def _shifts(model: Ref) -> bool:
    made = objects.prototypes(model)
    known = [each for each in made if isinstance(each.value, Call)]
    return bool(known) and all(map(_makes_shifting_model, known))


def _makes_shifting_model(made: Ref) -> bool:
    call, name = made.value, callee_name(made)
    assert isinstance(call, Call)
    if spec.injects_adapter(name):
        base = call.argument(0, "model")
        return base is not None and _shifts(made.at(base))
    cls = objects.class_of(made)
    is_heir = cls and not classes.method(classes.lineage(cls), "forward")
    return any(map(spec.shifts_labels, classes.library_bases(cls) if cls and is_heir else [name]))


def _may_use_loss(output: Ref) -> bool:
    found = uses.follow(output)
    return bool(found.escapes) or any(getattr(each.consumer, "name", "") != "logits" for each in found.uses)


def _shifted(inputs: Ref, labels: Ref) -> Ref | None:
    """The expression that starts the labels one token later than the inputs."""
    ours, theirs = _sequences(labels), _sequences(inputs)
    is_shifted = bool(ours) and all(any(_is_one_later(each, other) for other in theirs) for each in ours)
    return ours[0] if is_shifted else next(_moved_up(labels, theirs), None)


def _moved_up(labels: Ref, inputs: Sequence[Ref]) -> Iterator[Ref]:
    """The right side of `labels[:, :-1] = ids[:, 1:]`."""
    holders = [each for each in sources.trail(labels) if isinstance(each.value, Definition)]
    for holder in holders:
        for target in (read.parent for read in getattr(holder.value, "reads", ())):
            store = target.parent if isinstance(target, Item) and _slice_of(target) else None
            if isinstance(store, Store) and store.target is target and not (store.guards() or _start_of(target)):
                written = _sequences(holder.at(store.value))
                yield from (each for each in written if any(_is_one_later(each, other) for other in inputs))


@fact(on_cycle=())
def _sequences(ref: Ref) -> Sequence[Ref]:
    """The expressions that lay the tokens out, seen through moves, stacks, loaders and padding at the end."""
    found: list[Ref] = []
    for source in sources.sources(ref):
        inner = _inner(source)
        found += [each for part in inner for each in _sequences(part)] if inner else [source]
    return list(dict.fromkeys(found))


def _inner(source: Ref) -> Sequence[Ref]:
    value, name = source.value, callee_name(source)
    if (
        isinstance(value, Call)
        and value.args
        and name in _KEEPING_FUNCTIONS | _STACKERS | {"torch.cat", "torch.nn.functional.pad"}
    ):
        return [source.at(value.args[0])] if name != "torch.nn.functional.pad" or _pads_only_end(value) else ()
    if isinstance(value, Call) and value.receiver and not name and value.name in _KEEPING_METHODS:
        return [source.at(value.receiver)]
    if isinstance(value, Collection) and value.items and not value.keys:
        return [source.at(value.items[0])]
    if isinstance(value, Op) and value.operator == "+" and isinstance(value.operands[1], Collection):
        return [source.at(value.operands[0])]
    fields = samples.fields(source)
    return [each for field in fields for each in samples.samples(field) or samples.collated(field)]


def _pads_only_end(call: Call) -> bool:
    sizes = call.argument(1, "pad")
    return isinstance(sizes, Collection) and bool(sizes.items) and getattr(sizes.items[0], "value", None) == 0


def _is_one_later(labels: Ref, inputs: Ref) -> bool:
    value = labels.value
    if isinstance(value, Call) and value.name == "roll":
        rolled, steps = (
            (value.argument(0), value.argument(1, "shifts"))
            if callee_name(value)
            else (value.receiver, value.argument(0, "shifts"))
        )
        return (
            bool(rolled and steps)
            and getattr(steps, "text", "") == "-1"
            and inputs in _sequences(labels.at(rolled or value))
        )
    start = _start_of(value)
    if start is None or not isinstance(value, Item):
        return False
    if isinstance(start, Const) and start.value == 1 and _is_same(labels.at(value.base), inputs):
        return True
    other = inputs.value
    if not (isinstance(other, Item) and _slice_of(other) and _is_same(labels.at(value.base), inputs.at(other.base))):
        return False
    earlier = _start_of(other)
    if earlier is None or isinstance(earlier, Const):
        return isinstance(start, Const) and start.value == 1 and not getattr(earlier, "value", 0)
    is_next = isinstance(start, Op) and start.operator == "+" and getattr(start.operands[-1], "value", None) == 1
    return is_next and isinstance(start, Op) and constants.is_same_expression(start.operands[0], earlier)


def _is_same(first: Ref, second: Ref) -> bool:
    ours, theirs = first.value, second.value
    is_alike = (
        isinstance(ours, Read | Attr)
        and ours.function is theirs.function
        and constants.is_same_expression(ours, theirs)
    )
    return is_alike or not set(_sequences(first)).isdisjoint(_sequences(second))


def _slice_of(item: Item) -> Value | None:
    """Its last index, if that is a slice without a step."""
    index = item.index.items[-1] if isinstance(item.index, Collection) and item.index.items else item.index
    return index if isinstance(index.node, cst.Slice) and index.node.step is None else None


def _start_of(value: Value) -> Value | None:
    span = _slice_of(value) if isinstance(value, Item) else None
    return span.children()[0] if span and getattr(span.node, "lower", None) else None
