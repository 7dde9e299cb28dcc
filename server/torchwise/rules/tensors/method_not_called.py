from __future__ import annotations

from collections.abc import Iterator

import libcst as cst

from torchwise.fixes import expressions
from torchwise.fixes.fix import unsafe
from torchwise.flow.ir.inquiry import Ref
from torchwise.flow.ir.values import Attr, Branch, Call, Choice, Element, Item, Loop, Name, Op, Part
from torchwise.flow.resolve import kinds, layers, objects, sources, uses
from torchwise.flow.resolve.names import callee_name, qualified_name
from torchwise.flow.tensors import purity
from torchwise.rules.rule import Finding, Related, Severity, quote, rule
from torchwise.spec.kinds import Kind, kind_made_by
from torchwise.spec.names import TENSOR_MEMBERS

#: Called for their effect, and the kinds that have them.
_ACTIONS = {
    "eval": {Kind.MODULE},
    "train": {Kind.MODULE},
    "cuda": {Kind.MODULE, Kind.TENSOR},
    "zero_grad": {Kind.MODULE, Kind.OPTIMIZER},
    "step": {Kind.OPTIMIZER, Kind.SCHEDULER},
    "update": {Kind.SCALER},
    "backward": {Kind.TENSOR},
    "zero_": {Kind.TENSOR},
    "detach_": {Kind.TENSOR},
}
_PREDICATES = frozenset({"any", "all", "is_contiguous", "is_floating_point"})
_TENSOR_QUERIES = (
    _PREDICATES
    | {"cpu", "cuda", "detach", "item", "numpy", "tolist", "clone", "contiguous", "float"}
    | {"long", "size", "numel", "dim", "sum", "mean", "squeeze", "flatten"}
)
#: Called for their result.
_QUERIES = {
    **dict.fromkeys(_TENSOR_QUERIES, frozenset({Kind.TENSOR})),
    **dict.fromkeys(("parameters", "named_parameters", "children", "modules", "eval"), frozenset({Kind.MODULE})),
    "state_dict": frozenset({Kind.MODULE, Kind.OPTIMIZER, Kind.SCHEDULER, Kind.SCALER}),
}
_LIBRARY_ACTIONS = frozenset({"empty_cache", "synchronize", "barrier"})
_LIBRARY_QUERIES = frozenset(
    {"is_available", "is_initialized", "is_built", "is_bf16_supported", "is_grad_enabled", "device_count"}
)
_NEED_A_VALUE = frozenset(
    {"torch.save", "list", "len", "float", "int", "round", "sum", "enumerate", "range", "numpy.array", "numpy.mean"}
    | {"torch.nn.utils.clip_grad_norm_", "torch.nn.utils.clip_grad_norm", "torch.nn.utils.clip_grad_value_"}
)


@rule(Severity.WARNING, on={*_ACTIONS, *_QUERIES, *_LIBRARY_ACTIONS, *_LIBRARY_QUERIES}, fixes=["call"])
def method_not_called(member: Attr | Name) -> Iterator[Finding]:
    """A method or function is named, but the parentheses that would call it are missing.

    ## Why it matters
    `optimizer.step` and `model.eval` are valid statements that do nothing, so the model never learns, or is evaluated
    in training mode. `if torch.cuda.is_available:` is always true. `torch.save(model.state_dict, path)` saves the
    method, and fails only when the weights are loaded.

    ## Example
    ```python
    model = nn.Dropout()
    model.eval
    ```

    ## Instead
    ```python
    model = nn.Dropout()
    model.eval()
    ```

    ## When to ignore
    When the statement only checks that the attribute exists. A method that is passed on as a callback is not reported.
    """
    parent = member.parent
    if (isinstance(parent, Call) and parent.func is member) or getattr(parent, "target", None) is member:
        return
    library = qualified_name(member)
    if (library and not library.startswith("torch.")) or (isinstance(member, Name) and not library):
        return
    if member.is_discarded:
        if _is_dropped_action(member, library) and not purity.is_tried(member):
            yield _finding(member, f"{quote(member)} is never called, so this statement does nothing")
    elif (use := _use_as_result(member, library)) is not None:
        consequence = "it is always true" if _is_tested(use) else "this is the method itself, not its result"
        yield _finding(member, f"{quote(member)} is not called, so {consequence}", use.ref)


def _finding(member: Attr | Name, message: str, use: Ref | None = None) -> Finding:
    makers = objects.objects(member.base) if isinstance(member, Attr) and member.name == "step" else ()
    needs_argument = any(callee_name(each).endswith(("ReduceLROnPlateau", "LBFGS", "GradScaler")) for each in makers)
    call = None if needs_argument else expressions.insert_after(member, "()")
    return Finding(member, message, [Related(use, "It is used here")], [unsafe("call", f"Call {quote(member)}", call)])


def _is_dropped_action(member: Attr | Name, library: str) -> bool:
    if library or isinstance(member, Name):
        return library.rpartition(".")[2] in _LIBRARY_ACTIONS
    owners = _ACTIONS.get(member.name)
    if owners is None or not _is_method(member):
        return False
    found = kinds.kind(member.base)
    if found is not Kind.UNKNOWN:
        return found in owners
    is_torch = member.name not in ("update", "cuda") and bool(member.function.module.mentioning("torch"))
    return is_torch and not purity.is_displayed(member)


def _is_method(member: Attr) -> bool:
    """The project gives no attribute or property this name."""
    return list(sources.upstream(member)) == [Ref(member)]


def _use_as_result(member: Attr | Name, library: str) -> uses.Use | None:
    """A use that only the result could serve, provided that nothing calls the method."""
    name = library.rpartition(".")[2] or member.name
    if name not in (_LIBRARY_QUERIES if library else _QUERIES):
        return None
    if isinstance(member, Attr) and not library and objects.is_self(member.base) and name in _TENSOR_QUERIES:
        return None
    if not library and name in _TENSOR_QUERIES and not _is_tensor_method(member):
        return None
    found = uses.follow(member).uses
    if isinstance(member.parent, Choice) and member.parent.operator == "and":
        # `use_cuda = wanted and torch.cuda.is_available` is a test, wherever its outcome goes.
        found.append(uses.Use(Ref(member), member.parent))
    if any(isinstance(use.consumer, Call) and use.consumer.func is use.ref.value for use in found):
        return None
    misuse = next((use for use in found if _needs_result(use, name)), None)
    if misuse is None or library or name in _TENSOR_QUERIES:
        return misuse
    assert isinstance(member, Attr)
    is_saved = name == "state_dict" and kinds.kind(member.base) is Kind.UNKNOWN and isinstance(member.base, Name)
    is_owner = kinds.kind(member.base) in _QUERIES[name] or (is_saved and callee_name(misuse.consumer) == "torch.save")
    return misuse if is_owner and _is_method(member) else None


def _is_tensor_method(member: Attr | Name) -> bool:
    """Arrays, images and settings have attributes called `size`, `dim` or `cuda`, so the owner must be certain."""
    assert isinstance(member, Attr)
    following = member.parent.name if isinstance(member.parent, Attr) else ""
    if member.name in ("cpu", "detach") and following in ("data", "numpy", "detach", "cpu", "item", "tolist", "clone"):
        return _is_method(member)
    is_indexed_size = member.name == "size" and isinstance(member.parent, Item) and member.function.name == "forward"
    if is_indexed_size or member.name in ("item", "detach", "numpy", "tolist", "numel"):
        return kinds.is_tensor(member.base) and _is_method(member)
    origins = sources.local_sources(member.base)
    return bool(origins) and all(
        isinstance(each.value, Call | Op) and kinds.kinds(each) == {Kind.TENSOR} for each in origins
    )


def _needs_result(use: uses.Use, name: str) -> bool:
    consumer, value = use.consumer, use.ref.value
    if use.wrapping:
        return callee_name(consumer) in ("torch.save", "sum", "numpy.mean", "torch.cat", "torch.stack")
    if _is_tested(use):
        return name in _PREDICATES or name in _LIBRARY_QUERIES
    if isinstance(consumer, Attr):
        return consumer.name in TENSOR_MEMBERS or consumer.name in ("keys", "items", "parameters", "load_state_dict")
    if isinstance(consumer, Op):
        return consumer.operator not in ("is", "is not", "in", "not in", "==", "!=")
    if isinstance(consumer, Call):
        is_shown = name in ("item", "size", "is_available") and consumer.name in ("print", "format")
        callee, call = callee_name(consumer), use.ref.at(consumer)
        takes_value = (
            callee in _NEED_A_VALUE or kind_made_by(callee) is Kind.OPTIMIZER or consumer.name == "load_state_dict"
        )
        return bool(is_shown or takes_value or kinds.operation(call) or layers.called_layer(call))
    is_formatted = isinstance(consumer.node, cst.FormattedString) and name == "item"
    return is_formatted or (isinstance(consumer, Item | Part | Element) and consumer.base is value)


def _is_tested(use: uses.Use) -> bool:
    consumer = use.consumer
    return isinstance(consumer, Branch | Loop | Choice) or (isinstance(consumer, Op) and consumer.operator == "not")
