"""What `.to()` and `.item()` do on the libraries' objects. `tests/libraries/` checks the claims."""

from __future__ import annotations

from torchwise.explain.markdown import Text, code
from torchwise.flow.ir.values import Attr, Call, Const, Value
from torchwise.flow.models import compiled, wrappings
from torchwise.flow.resolve import kinds, library_objects, objects
from torchwise.flow.resolve.names import callee_name
from torchwise.spec.frameworks import RUNNERS
from torchwise.spec.kinds import Kind, kind_made_by
from torchwise.spec.libraries.torch_compile import SCALAR_METHODS
from torchwise.spec.pytorch.library_results import gives_encodings

_MOVES = ("to", "cuda", "cpu")


def explain(member: Attr, usual: Text | None) -> Text | None:
    """`usual` is what the hover says of a Tensor or a Module. It is replaced, added to, or kept."""
    if member.name != "to" or not _is_tokenizer_batch(member.base):
        return usual and [*usual, *_note(member)]
    x = code(member.base.text)
    return [
        f"**`.to()`** on a **tokenizer's batch** moves every tensor of {x} in place, and returns {x} itself, so no "
        "assignment is needed. A tensor that you took out before stays behind, and a plain dict has no `.to()`."
    ]


def _note(member: Attr) -> Text:
    if member.name in _MOVES:
        return _placed_for_you(member.base)
    found = compiled.compilation_around(member) if member.name in SCALAR_METHODS else None
    if found is None:
        return []
    effect = (
        "Under `fullgraph=True` the number can be used in arithmetic, but a branch on it raises."
        if found.is_whole_graph
        else "`.item()` breaks the graph in two there. Keep the value as a tensor."
    )
    return ["\n\n`torch.compile` traces this code (", found.at.place, f"). {effect}"]


def _placed_for_you(model: Value) -> Text:
    for preparation in wrappings.preparations(model) if kinds.kind(model) in (Kind.MODULE, Kind.UNKNOWN) else ():
        call = preparation.value
        assert isinstance(call, Call)
        is_managed = call.receiver and library_objects.library_class(preparation.at(call.receiver)) in RUNNERS
        if (
            is_managed
            and not call.name.startswith("unwrap")
            and not {"device_placement", "move_to_device"} & {*call.keywords}
        ):
            return [
                f"\n\n{code(call.func.text)} has placed {code(model.text)} on this process's device already (",
                call.place,
                "), so you need not move it. On several GPUs, a fixed device would be wrong for all ranks but one.",
            ]
    return []


def _is_tokenizer_batch(value: Value) -> bool:
    made = objects.objects(value)
    return bool(made) and all(isinstance(each.value, Call) and _encodes(each.value) for each in made)


def _encodes(call: Call) -> bool:
    """`encode` and `apply_chat_template` may give a single tensor."""
    if call.name in ("encode", "apply_chat_template"):
        return False
    wanted = call.keywords.get("return_tensors")
    makers = [callee_name(each) for each in objects.objects(call.func)]
    is_tokenizer = makers and all(gives_encodings(each) and kind_made_by(each) is Kind.OTHER for each in makers)
    return bool(is_tokenizer) or (isinstance(wanted, Const) and wanted.value == "pt")
