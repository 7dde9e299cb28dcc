"""Edits that make a traced operation fit: convert its input, or change one of its arguments."""

from __future__ import annotations

from torchwise.fixes import expressions, imports
from torchwise.fixes.fix import Changes
from torchwise.flow.ir.values import Call, Collection, Const, Name, Op, Read, Value
from torchwise.flow.resolve.names import callee_name
from torchwise.flow.tensors.tracing.machine import Fault
from torchwise.spec.shapes.faults import Flaw, Setting

#: A title, and the edit.
Titled = tuple[str, Changes] | None


def convert(fault: Fault) -> Titled:
    misfit, operand, failing = fault.misfit, fault.operand, fault.sites[-1]
    if not (misfit.conversion and operand and misfit.culprit) or misfit.culprit.is_array:
        return None
    if misfit.flaw is not Flaw.SCRAMBLED:
        return f"Apply `{misfit.conversion}` first", expressions.append(operand, misfit.conversion)
    if not (isinstance(failing, Call) and failing.receiver is operand):
        return None
    text = expressions.with_parentheses(operand).text + misfit.conversion
    return f"Use `{misfit.conversion}`", expressions.replace(failing, text)


def set_argument(fault: Fault) -> Titled:
    setting, flaw = fault.misfit.setting, fault.misfit.flaw
    is_of_layer = fault.layer is not None and flaw is not Flaw.MASK
    call = fault.layer.made_at if fault.layer and is_of_layer else fault.sites[-1]
    if not (setting and setting.text and isinstance(call, Call)) or call.has_unpacking:
        return None
    if flaw is Flaw.MASK:
        return _invert(call.keywords.get(setting.keyword) or fault.operand)
    if is_of_layer and not callee_name(call):
        return None
    if flaw is Flaw.BATCH_FIRST:
        is_free = len(call.args) < 5
        return _set(call, setting) if is_free else None
    if flaw in (Flaw.FIXED_BATCH, Flaw.OVERFLOW):
        return _from_input(call, setting, flaw)
    is_method = not is_of_layer and not callee_name(call)
    written = call.argument(None if setting.position is None else setting.position - is_method, setting.keyword)
    # A variable may serve other layers too.
    if written is None or not all(isinstance(each, Const | Op) for each in written.walk()):
        return None
    return f"Set `{setting.keyword}` to {setting.text}", expressions.replace(written, setting.text)


def _set(call: Call, setting: Setting) -> Titled:
    return f"Pass `{setting.keyword}={setting.text}`", expressions.set_keyword(call, setting.keyword, setting.text)


def _invert(mask: Value | None) -> Titled:
    if mask is None:
        return None
    if isinstance(mask, Op) and mask.operator == "~":
        return "Invert the mask", expressions.keep_only(mask, mask.operands[0])
    edit = (
        expressions.insert_before(mask, "~") if isinstance(mask, Read | Call) else expressions.surround(mask, "~(", ")")
    )
    return "Invert the mask", edit


def _from_input(call: Call, setting: Setting, flaw: Flaw) -> Titled:
    """The new argument names the method's receiver again, so that must be a plain name."""
    written = call.argument(setting.position, setting.keyword)
    written = written.items[0] if isinstance(written, Collection) and written.items else written
    if not (isinstance(call.receiver, Name) and written) or callee_name(call):
        return None
    if flaw is Flaw.FIXED_BATCH:
        text = f"{call.receiver.name}.{setting.text}"
        is_size = len(call.args) > 1 or written is not call.args[0]
        return (f"Use `{text}`", expressions.replace(written, text)) if is_size else None
    finfo = imports.spell("torch.finfo", call)
    text = f"{finfo.text}({call.receiver.name}.dtype).{setting.text}"
    replaced = expressions.replace(written, text)
    return f"Use `{text}`", None if replaced is None or finfo.changes is None else [*replaced, *finfo.changes]
