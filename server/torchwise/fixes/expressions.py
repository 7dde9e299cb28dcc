"""Edits within an expression. They add the parentheses that are needed, and never drop a comment."""

from __future__ import annotations

import libcst as cst

from torchwise.fixes.fix import Changes, Replace
from torchwise.fixes.side_effects import effects_of
from torchwise.flow.ir.values import Attr, Call, Value
from torchwise.syntax.units import Place
from torchwise.text.scanner import comments_and_strings

_PRIMARIES = (cst.Name, cst.Attribute, cst.Call, cst.Subscript, cst.List, cst.ListComp, cst.Dict, cst.SimpleString)


def replace(target: Value | Place, content: str) -> Changes:
    """None if a comment inside the target would be lost."""
    place = _place(target)
    if any(comment not in content for comment in comments_in(place.text)):
        return None
    inside = () if isinstance(target, Place) else (each for each in target.walk() if each is not target)
    return [Replace(place, content, effects=effects_of(inside))]


def insert_before(target: Value | Place, content: str) -> Changes:
    place = _place(target)
    return [Replace(place._replace(end=place.start), content)]


def insert_after(target: Value | Place, content: str) -> Changes:
    place = _place(target)
    return [Replace(place._replace(start=place.end), content)]


def append(value: Value, suffix: str) -> Changes:
    """`loss` to `loss.detach()`, and `a + b` to `(a + b).detach()`."""
    place = with_parentheses(value)
    if isinstance(value.node, _PRIMARIES) or place != value.place:
        return insert_after(place, suffix)
    return surround(place, "(", f"){suffix}")


def surround(target: Value | Place, opening: str, closing: str) -> Changes:
    return [*(insert_before(target, opening) or ()), *(insert_after(target, closing) or ())]


def wrap_in_call(value: Value, function: str) -> Changes:
    """`x` to `function(x)`."""
    is_bare_tuple = isinstance(value.node, cst.Tuple) and not value.node.lpar
    return surround(value, f"{function}((", "))") if is_bare_tuple else surround(value, f"{function}(", ")")


def keep_only(outer: Value, inner: Value) -> Changes:
    """Reduces `outer` to the expression `inner` within it: `x.cpu()` to `x`, or `f(x)` to `x`."""
    whole, kept = outer.place, with_parentheses(inner)
    is_alone = outer.parent is None or not outer.parent.children() or outer in getattr(outer.parent, "arguments", ())
    needs_parentheses = not (isinstance(inner.node, _PRIMARIES) or kept != inner.place or is_alone)
    needs_parentheses |= isinstance(inner.node, cst.NamedExpr) and kept == inner.place
    needs_parentheses |= (
        "\n" in kept.text and kept == inner.place and kept.start != whole.start and not _is_closed(kept)
    )
    opening, closing = ("(", ")") if needs_parentheses else ("", "")
    before, after = replace(whole._replace(end=kept.start), opening), replace(whole._replace(start=kept.end), closing)
    if before is None or after is None:
        return None
    spared = {*inner.walk(), *(each for each in outer.walk() if inner in each.walk())}
    lost = effects_of(each for each in outer.walk() if each not in spared)
    edits = (each for each in (*before, *after) if isinstance(each, Replace) and each.place.text != each.content)
    return [each._replace(effects=lost) for each in edits]


def rename(read: Value, name: str) -> Changes:
    """Changes the last name of `x.old` or of `x.old(...)`."""
    return replace(name_place(read), name)


def add_argument(call: Call, text: str) -> Changes:
    """Adds a last argument, on its own line where the others have theirs."""
    node, unit = cst.ensure_type(call.node, cst.Call), call.statement.unit
    if not node.args:
        return insert_before(call.place._replace(start=call.place.end - 1), text)
    last = node.args[-1]
    end = _with_parentheses(last.value, call)
    if isinstance(last.value, cst.GeneratorExp) and not last.value.lpar:
        return surround(end, "(", f"), {text}")
    start = unit.place(last).start
    row = unit.lines.row(start)
    margin = unit.text[unit.lines.starts[row] : start]
    end_row = unit.lines.row(end.end)
    if margin.strip() or not isinstance(last.comma, cst.Comma) or unit.lines.row(call.place.end) == end_row:
        return insert_after(end, f", {text}")
    line_end = unit.lines.line_end(end_row)
    return [Replace(Place(unit, line_end, line_end), f"\n{margin}{text},")]


def set_keyword(call: Call, keyword: str, text: str) -> Changes:
    if keyword in call.keywords:
        return replace(call.keywords[keyword], text)
    return None if "**" in call.keywords else add_argument(call, f"{keyword}={text}")


def remove_argument(call: Call, argument: Value) -> Changes:
    nodes, unit = cst.ensure_type(call.node, cst.Call).args, call.statement.unit
    index = next(index for index, node in enumerate(nodes) if node.value is argument.node)
    start, end = unit.place(nodes[index]).start, _with_parentheses(argument.node, call).end
    if index + 1 < len(nodes):
        end = unit.place(nodes[index + 1]).start
    elif index:
        start = _with_parentheses(nodes[index - 1].value, call).end
    else:
        start, end = unit.text.rindex("(", 0, start) + 1, call.place.end - 1
    place = Place(unit, start, end)
    return None if comments_in(place.text) else [Replace(place, "", effects=effects_of(argument.walk()))]


def operand_text(value: Value) -> str:
    """Its text, ready to stand before a dot or beside any operator."""
    return value.text if isinstance(value.node, _PRIMARIES) and _is_closed(value.place) else f"({value.text})"


def name_place(read: Value) -> Place:
    """The last name of an attribute or a call, which is the usual thing to underline."""
    value = read.func if isinstance(read, Call) else read
    if isinstance(value, Attr) and isinstance(value.node, cst.Attribute):
        return value.statement.unit.place(value.node.attr)
    return value.place


def with_parentheses(value: Value) -> Place:
    return _with_parentheses(value.node, value)


def comments_in(text: str) -> list[str]:
    if "#" not in text:
        return []
    return [text[start:end] for is_comment, start, end in comments_and_strings(text) if is_comment]


def _with_parentheses(node: cst.CSTNode, neighbour: Value) -> Place:
    unit = neighbour.statement.unit
    if isinstance(node, cst.BaseExpression) and node.lpar:
        return Place(unit, unit.place(node.lpar[0]).start, unit.place(node.rpar[-1]).end)
    return unit.place(node)


def _is_closed(place: Place) -> bool:
    """It is an expression by itself, without the brackets around it that may carry it over several lines."""
    if "\n" not in place.text and "\r" not in place.text:
        return True
    try:
        cst.parse_expression(place.text)
    except cst.ParserSyntaxError:
        return False
    return True


def _place(target: Value | Place) -> Place:
    return target if isinstance(target, Place) else target.place
