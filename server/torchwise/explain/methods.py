"""What a method does to this receiver. `tests/runtime/test_hover_claims.py` checks the claims against torch."""

from __future__ import annotations

from collections.abc import Callable

from torchwise.explain import libraries
from torchwise.explain.markdown import Text, code
from torchwise.explain.variables import device_phrase, trace
from torchwise.flow.autograd.graph import is_attached
from torchwise.flow.devices import device_of, may_be_on_gpu
from torchwise.flow.ir.values import Attr, Call, Name, Value
from torchwise.flow.resolve import evidence, kinds, objects, roles
from torchwise.flow.resolve.names import qualified_name
from torchwise.spec.kinds import Kind
from torchwise.spec.names import MODULE_CONVERSIONS
from torchwise.spec.shapes.abstract import Tensor
from torchwise.spec.shapes.promotion import CASTS, INTEGERS, dtype_named
from torchwise.spec.tables.operations import TENSOR_METHODS, Operation, Result

_ON_A_TENSOR = {
    "item": "gives a Python number, so {x} must have exactly one element. It cuts the graph.",
    "detach": "gives a tensor without the graph, on the same storage as {x}. It does not wait for the GPU.",
    "data": (
        "gives a tensor without the graph, on the same storage as {x}. Unlike with `.detach()`, autograd does not "
        "notice a change made through it, and may then compute wrong gradients."
    ),
    "numpy": "gives an array on the same memory as {x}, which must be on the CPU and must not require grad.",
    "clone": "copies {x} to new memory on the same device. Gradients still flow back to {x}, unless you detach too.",
    "view": (
        "gives a new tensor on the same storage, and leaves the shape of {x} as it is. It raises if the layout "
        "does not fit, as it may after a transpose."
    ),
    "reshape": "gives a view of {x} where the layout allows, and a copy otherwise. The shape of {x} stays as it is.",
    "expand": (
        "repeats {x} without copying: the repeats share their memory. Arithmetic in place on the result raises, and "
        "assigning to one repeat changes all."
    ),
    "backward": (
        "adds the gradients of {x} to each leaf's `.grad`, and frees what the graph had saved. Without `gradient=`, "
        "{x} must have exactly one element."
    ),
}
_ON_A_MODULE = {
    "eval": (
        "switches dropout off and makes batch norm use its running statistics, in {x} and all its submodules, until "
        "`train()`. Autograd stays on: that is `no_grad`."
    ),
    "train": (
        "switches dropout on and lets batch norm learn its statistics, in {x} and all its submodules, also frozen "
        "ones. It trains nothing by itself."
    ),
    "zero_grad": "sets the `.grad` of every parameter of {x} to None. Otherwise `backward()` adds to the old ones.",
}
_ZERO_GRAD = (
    "sets the `.grad` of the parameters that {x} owns to None. Otherwise `backward()` adds to the last gradients. "
    "Call it anywhere but between `backward()` and `step()`."
)
_LIMITS = {"float16": "Anything above 65504 becomes infinite.", "bfloat16": "It keeps two to three digits."}
_EXPLAINED_WHEN_UNKNOWN = frozenset({"to", "cuda", "cpu", "item", "detach"})


def explain(member: Attr) -> Text | None:
    name, receiver = member.name, member.base
    if not (name in TENSOR_METHODS or name in _ON_A_MODULE or name == "data"):
        return None
    if any(cls.scope.body.final.get(name) for cls in objects.classes_of(receiver)):
        return None
    call = member.parent if isinstance(member.parent, Call) and member.parent.func is member else None
    kind = Kind.TENSOR if call and evidence.is_tensor_call(call) and name in _ON_A_TENSOR else Kind.UNKNOWN
    kind = known if (known := kinds.kind(receiver)) is not Kind.UNKNOWN else kind
    if kind is Kind.UNKNOWN and isinstance(traced := trace(receiver)[1], Tensor) and not traced.is_array:
        kind = Kind.TENSOR
    explainer = _EXPLAINERS.get(kind)
    body = explainer(member, call) if explainer else None
    usual = [f"**{code(f'.{name}' if name == 'data' else f'.{name}()')}** {body}"] if body else None
    return libraries.explain(member, usual)


def _on_tensor(member: Attr, call: Call | None) -> str | None:
    name, x = member.name, code(member.base.text)
    if name in MODULE_CONVERSIONS:
        body = f"returns a copy, and {x} itself stays as it is{_assignment(member, call)}"
        body += " If there is nothing to change, it returns the same tensor."
        body += _cast(member, call)
        body += f"{_wait(member.base)} It keeps the graph." if name == "cpu" else ""
    elif name in _ON_A_TENSOR:
        body = _ON_A_TENSOR[name].format(x=x) + (_wait(member.base) if name == "item" else "")
    elif name in TENSOR_METHODS and (short := _from_table(TENSOR_METHODS[name], x)):
        return f"on a **Tensor** {short}{_wait(member.base) if TENSOR_METHODS[name].syncs else ''}"
    else:
        return None
    return f"on a **Tensor** {body}{_state(member.base, with_graph=name not in MODULE_CONVERSIONS)}"


def _on_module(member: Attr, call: Call | None) -> str | None:
    x = code(member.base.text)
    if member.name in MODULE_CONVERSIONS:
        verb = "moves" if member.name in ("to", "cuda", "cpu", "xpu") else "converts"
        return (
            f"on a **Module** {verb} the parameters and buffers of {x} in place, and returns {x} itself, so no "
            "assignment is needed. Plain tensor attributes, and layers in plain lists, stay behind."
        )
    is_switched_off = member.name == "train" and call is not None and bool(call.arguments)
    note = " `train(False)` is `eval()`." if is_switched_off else ""
    return f"on a **Module** {_ON_A_MODULE[member.name].format(x=x)}{note}" if member.name in _ON_A_MODULE else None


def _on_optimizer(member: Attr, _: Call | None) -> str | None:
    return f"on an **optimizer** {_ZERO_GRAD.format(x=code(member.base.text))}" if member.name == "zero_grad" else None


def _on_unknown(member: Attr, call: Call | None) -> str | None:
    name, x = member.name, code(member.base.text)
    uses_torch = member.function.module.mentioning("torch") or roles.module_class(member.function)
    if name not in _EXPLAINED_WHEN_UNKNOWN or call is None or not uses_torch:
        return None
    if name in _ON_A_TENSOR:
        return f"on a **Tensor** {_ON_A_TENSOR[name].format(x=x)}\n\ntorchwise cannot tell whether {x} is one."
    return (
        f"depends on what {x} is, which torchwise cannot tell.\n\n"
        f"- A **Tensor** returns a copy, and itself stays as it is{_assignment(member, call)}\n"
        "- A **Module** moves in place and returns itself, so no assignment is needed."
    )


def _assignment(member: Attr, call: Call | None) -> str:
    if call and call.is_discarded and isinstance(member.base, Name):
        return f", so the result must be assigned: {code(f'{member.base.name} = {call.text}')}."
    return ", so the result must be assigned or used."


def _wait(tensor: Value) -> str:
    if may_be_on_gpu(tensor):
        return " It waits for the GPU."
    return "" if device_of(tensor).is_cpu else " On a GPU, it waits until the work before it is done."


def _cast(member: Attr, call: Call | None) -> str:
    named = (dtype_named(qualified_name(each)) for each in (call.arguments if call and member.name == "to" else ()))
    dtype = CASTS.get(member.name) or next((each.name for each in named if each), None)
    if dtype is None:
        return ""
    loss = "Fractions are cut off, and no gradient flows through it." if dtype in INTEGERS else _LIMITS.get(dtype, "")
    return f" The result is {dtype}. {loss}".rstrip()


def _state(tensor: Value, *, with_graph: bool) -> str:
    facts = [f"is {phrase}"] if (phrase := device_phrase(device_of(tensor))) and "device of" not in phrase else []
    facts += ["carries an autograd graph"] if with_graph and is_attached(tensor) else []
    return f"\n\nHere {code(tensor.text)} {', and '.join(facts)}." if facts else ""


def _from_table(row: Operation, x: str) -> str | None:
    outcome = {
        Result.NEW: f"returns {'new tensors' if row.returns_several else 'a new tensor'}, and leaves {x} as it is.",
        Result.VIEW: f"returns {'tensors' if row.returns_several else 'a tensor'} that may share storage with {x}.",
        Result.IN_PLACE: f"changes {x} in place.",
        Result.PYTHON: "returns a Python value, not a tensor.",
        Result.NOTHING: "is called for its effect.",
    }.get(row.result)
    notes = [
        (row.result in (Result.NEW, Result.VIEW) and row.keeps_graph, "Gradients flow through it."),
        (row.is_random, "It draws random numbers."),
    ]
    return outcome and " ".join([outcome, *(note for applies, note in notes if applies)])


_EXPLAINERS: dict[Kind, Callable[[Attr, Call | None], str | None]] = {
    Kind.TENSOR: _on_tensor,
    Kind.MODULE: _on_module,
    Kind.OPTIMIZER: _on_optimizer,
    Kind.UNKNOWN: _on_unknown,
}
