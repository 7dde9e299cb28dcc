from __future__ import annotations

import re
from collections.abc import Iterator

import libcst as cst

from torchwise.fixes import expressions
from torchwise.fixes.fix import Fix, unsafe
from torchwise.flow.control import conditions
from torchwise.flow.ir.certainty import proven_if
from torchwise.flow.ir.inquiry import Ref
from torchwise.flow.ir.values import (
    Attr,
    Binding,
    Branch,
    Call,
    Collection,
    Const,
    Op,
    Opaque,
    Param,
    Value,
)
from torchwise.flow.resolve import callers, constants, kinds, uses
from torchwise.flow.resolve.names import callee_name, qualified_name
from torchwise.rules.rule import Finding, Related, Severity, quote, rule
from torchwise.spec.kinds import Kind
from torchwise.spec.pytorch.device_strings import is_misspelled_device, respelled_device

_TAKE_A_DEVICE_FIRST = frozenset(
    {"torch.device", "torch.set_default_device", "torch.cuda.set_device", "torch.autocast", "torch.amp.autocast"}
)
_TESTS = frozenset({"==", "!=", "in", "not in"})
_WORDS = {"gpu", "GPU", "Gpu", "cuda", "CUDA", "Cuda", "CPU", "MPS", "device", "DEVICE", "to", "cuda0", "cuda1", "gpu0"}


@rule(Severity.ERROR, needs=_WORDS | {"map_location"}, fixes=["respell"])
def invalid_device_string(literal: Const | Opaque) -> Iterator[Finding]:
    """A string that torch does not accept is used as a device.

    ## Why it matters
    A device is written in lower case, with an optional index and no spaces: `"cpu"`, `"cuda"`, `"cuda:0"`. `"gpu"`,
    `"0"`, `"CUDA"` and `"cuda: 0"` all raise a RuntimeError. Behind `torch.cuda.is_available()`, that happens only
    on a machine with a GPU.

    ## Example
    ```python
    device = "gpu" if torch.cuda.is_available() else "cpu"
    model = nn.Linear(4, 2).to(device)
    ```

    ## Instead
    ```python
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = nn.Linear(4, 2).to(device)
    ```

    ## When to ignore
    When the string is a default that every run overrides.
    """
    text = _sample(literal)
    if text is None or not is_misspelled_device(text):
        return
    holder = literal.parent
    if isinstance(holder, Collection) and literal in holder.keys:
        return
    default_of = _default_of(literal)
    found = [use for start in default_of or [Ref(literal)] for use in _uses(start)]
    if any(map(_inspects, found)):
        return
    reached = (each for each in found if not conditions.exclude_each_other(literal, each.ref))
    sink = next(filter(_is_device_argument, reached), None)
    if sink is None:
        return
    meant = respelled_device(text)
    advice = "a device names one GPU" if meant is None else f'write "{meant}"' if _is_plain(literal) else "respell it"
    is_certain = not default_of and not _is_fallback(literal)
    yield Finding(
        literal,
        f"torch rejects {quote(literal)} as a device; {advice}",
        related=[Related(sink.ref.at(sink.consumer), "It is used as a device here")],
        fixes=[_respell(literal, meant) if meant and all(map(_takes_any_spelling, found)) else None],
        certainty=proven_if(is_certain),
    )


def _uses(start: Ref) -> list[uses.Use]:
    own = uses.follow(start, _passes_on)
    kept = (use.consumer for use in own.passages if isinstance(use.consumer, Binding) and not use.wrapping)
    imported = (read for binding in kept for read in callers.importing_reads(binding))
    return [*own.uses, *(use for read in imported for use in uses.follow(read, _passes_on).uses)]


def _sample(literal: Const | Opaque) -> str | None:
    """The string, with 0 for each field of a template."""
    node = literal.node
    if isinstance(node, cst.FormattedString):
        parts = [part.value if isinstance(part, cst.FormattedStringText) else "0" for part in node.parts]
        return "".join(parts) if parts and parts[0][:1].isalpha() else None
    if not (isinstance(literal, Const) and isinstance(literal.value, str) and len(literal.value) < 20):
        return None
    if _filled(literal) and literal.value[:1].isalpha():
        sample, fields = re.subn(r"\{\w*\}|%[ds]", "0", literal.value)
        return sample if fields else f"{sample}0"
    return literal.value


def _filled(literal: Value) -> Value | None:
    """The expression that completes a template such as `"cuda:%d"` or `"cuda:" + index`."""
    use = literal.parent
    if not (isinstance(literal, Const) and isinstance(literal.value, str)):
        return None
    if isinstance(use, Op) and use.operands[0] is literal:
        is_open = use.operator == "+" and literal.value.rstrip().endswith(":")
        return use if is_open or use.operator == "%" else None
    return use.parent if isinstance(use, Attr) and use.name == "format" else None


def _is_plain(literal: Value) -> bool:
    return isinstance(literal, Const) and not _filled(literal)


def _default_of(literal: Value) -> list[Ref]:
    """The parameter, or the reads of the command-line option, that take the string when they are not given one."""
    params = [Ref(param) for param in literal.function.body.params if param.default is literal]
    call = literal.parent
    if not (isinstance(call, Call) and call.name == "add_argument" and call.keywords.get("default") is literal):
        return params
    if (converter := call.keywords.get("type")) and qualified_name(converter) != "str":
        return [Ref(call)]
    flags = [each.value for each in (*call.args, call.keywords.get("dest")) if isinstance(each, Const)]
    names = dict.fromkeys(str(flag).lstrip("-").replace("-", "_") for flag in flags)
    module = literal.function.module
    scopes = ((name, inner) for name in names for root in module.mentioning(name) for inner in root.with_nested())
    reads = (read for name, inner in scopes for read in inner.body.reads_of(name) if None in read.definitions)
    return [Ref(read) for read in reads if call in constants.option_declarations(read)] or [Ref(call)]


def _is_fallback(value: Value) -> bool:
    """It is the default of a lookup, as in `os.environ.get("DEVICE", "gpu")`."""
    call = value.parent
    position = {"get": 1, "getenv": 1, "getattr": 2}.get(call.name) if isinstance(call, Call) else None
    return isinstance(call, Call) and call.argument(position, "default") is value and position is not None


def _passes_on(use: uses.Use) -> list[Ref]:
    value = use.ref.value
    if filled := _filled(value):
        return [use.ref.at(filled)]
    return [use.ref.at(use.consumer)] if _is_fallback(value) and not use.wrapping else []


def _inspects(use: uses.Use) -> bool:
    """The program looks at the string, and so may translate it before torch sees it."""
    consumer = use.consumer
    if use.wrapping or _filled(use.ref.value):
        return False
    is_compared = isinstance(consumer, Op) and consumer.operator in _TESTS
    return is_compared or isinstance(consumer, Attr) or callee_name(consumer) in ("isinstance", "type", "int")


def _is_device_argument(use: uses.Use) -> bool:
    call, value = use.passed_to, use.ref.value
    if call is None or use.wrapping or conditions.is_failure_expected(Ref(call)) or constants.is_dead(use.ref.at(call)):
        return False
    if name := callee_name(call):
        if name in _TAKE_A_DEVICE_FIRST:
            return value in (call.argument(0, "device"), call.keywords.get("device_type"))
        if name in ("torch.load", "torch.jit.load"):
            return value is call.argument(1, "map_location")
        return name.startswith("torch.") and value is call.keywords.get("device")
    if call.receiver is None or value is not call.argument(0 if call.name == "to" else None, "device"):
        return False
    return _is_torch_method(use.ref.at(call), call)


def _is_torch_method(ref: Ref, call: Call) -> bool:
    assert call.receiver is not None
    module = call.function.module
    if module.mentioning("paddle"):  # its tensors look alike, and do take "gpu"
        return False
    if call.name != "to":
        return kinds.operation(ref) is not None
    kind = kinds.kind(ref.at(call.receiver))
    return kind in (Kind.TENSOR, Kind.MODULE) or (kind is Kind.UNKNOWN and bool(module.mentioning("torch")))


def _takes_any_spelling(use: uses.Use) -> bool:
    """Another consumer, such as `os.environ` or Lightning's `accelerator=`, may need the string as it is."""
    is_shown = isinstance(use.consumer, Opaque | Branch | Param) or callee_name(use.consumer) == "print"
    return is_shown or bool(use.wrapping) or bool(_passes_on(use)) or _is_device_argument(use)


def _respell(literal: Value, meant: str) -> Fix | None:
    written = re.fullmatch(r"""(\w*["']+)([^{%"']*)(.*)""", literal.text)
    if written is None:
        return None
    opening, _, rest = written.groups()
    start = meant if _is_plain(literal) else meant.partition(":")[0] + ":"
    return unsafe("respell", f"Write {opening}{start}{rest}", expressions.replace(literal, opening + start + rest))
