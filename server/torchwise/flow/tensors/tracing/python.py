"""Python's own functions."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress
from copy import copy
from dataclasses import replace
from functools import reduce
from typing import Any, NamedTuple

from torchwise.flow.ir.definitions import Class
from torchwise.flow.ir.values import Value
from torchwise.flow.resolve import attributes, classes
from torchwise.flow.tensors.tracing import (
    applying,
    builtin_methods,
    calling,
    data,
    iterating,
    joining,
    members,
    modules,
    operators,
    scalars,
)
from torchwise.flow.tensors.tracing.machine import Machine
from torchwise.flow.tensors.tracing.objects import (
    Arguments,
    Bound,
    Closure,
    Doubtful,
    Instance,
    Library,
    Listing,
    Mutable,
    Scope,
    Super,
    Table,
)
from torchwise.spec.names import canonical
from torchwise.spec.shapes.abstract import Many, Some, Tensor, Unknown
from torchwise.spec.shapes.sizes import Formula, fresh, product


class Invocation(NamedTuple):
    m: Machine
    scope: Scope
    given: Arguments
    site: Value

    def items(self, position: int = 0) -> iterating.Items:
        held = self.given.get(position, "iterable", ())
        return iterating.items_of(self.m, held, self.site)


FUNCTIONS: dict[str, Callable[[Invocation], Any]] = {}
_Function = Callable[[Invocation], Any]
_BUILT_IN_TYPES: dict[str, Callable[[Any], bool]] = {
    "int": lambda held: isinstance(held, int | Formula),
    "float": lambda held: isinstance(held, float),
    "bool": lambda held: isinstance(held, bool),
    "str": lambda held: isinstance(held, str),
    "tuple": lambda held: isinstance(held, tuple),
    "list": lambda held: isinstance(held, Listing),
    "dict": lambda held: isinstance(held, Table),
    "torch.Tensor": lambda held: isinstance(held, Tensor) and not held.is_array,
    "numpy.ndarray": lambda held: isinstance(held, Tensor) and held.is_array,
    "torch.nn.Module": lambda held: isinstance(held, Instance) and held.is_module,
}


def _function(names: str) -> Callable[[_Function], _Function]:
    def register(function: _Function) -> _Function:
        FUNCTIONS.update(dict.fromkeys(names.split(), function))
        return function

    return register


@_function("dict collections.OrderedDict")
def _dict(call: Invocation) -> Table:
    builtin_methods.update(call.m, table := call.m.table({}), call.given, call.site)
    return table


@_function("types.SimpleNamespace argparse.Namespace")
def _namespace(call: Invocation) -> Instance:
    builtin_methods.update(call.m, made := Instance(call.m.now, None, "", call.site), call.given, call.site)
    return made


_function("list")(lambda call: call.m.listing(call.items()))
_function("tuple iter")(lambda call: call.items())
_function("tqdm.tqdm")(lambda call: call.given.get(0, "iterable", Unknown()))
_function("len")(lambda call: data.length(call.m, call.given.get(0), call.site))
_function("typing.cast")(lambda call: call.given.get(1))
_function("inspect.isfunction")(lambda call: _is_function(call.given.get(0)))
_function("print")(lambda call: None)
_function("str")(lambda call: str(held) if isinstance(held := call.given.get(0), int | str) else Some.TEXT)
_function("functools.partial")(lambda call: Bound(call.given.get(0), tuple(call.given.args[1:]), call.given.kwargs))
_function("callable")(lambda call: isinstance(call.given.get(0), Bound | Class) or _is_function(call.given.get(0)))
_function("slice")(lambda call: slice(*call.given.args) if 0 < len(call.given.args) < 4 else Unknown())


@_function("bool")
def _bool(call: Invocation) -> Any:
    scalars.as_truth(call.m, held := call.given.get(0), call.site)
    return Unknown() if (found := operators.truth(call.m, held)) is None else found


@_function("itertools.chain")
def _chain(call: Invocation) -> iterating.Items:
    found: iterating.Items = ()
    for at in range(len(call.given.args)):
        found = iterating.chained(call.m, found, call.items(at))
    return found


@_function("range tqdm.trange")
def _range(call: Invocation) -> Any:
    bounds = call.given.args
    for each in bounds:
        scalars.as_index(call.m, each, call.site)
    with suppress(TypeError, ValueError, OverflowError):
        len(found := range(*bounds))
        return found
    count = bounds[0] if len(bounds) == 1 else None
    return Many(fresh(), count.size if isinstance(count, Unknown) else count if isinstance(count, Formula) else None)


@_function("enumerate")
def _enumerate(call: Invocation) -> iterating.Items:
    items, start = call.items(), call.given.get(1, "start", 0)
    if isinstance(items, tuple) and isinstance(start, int):
        return tuple(enumerate(items, start))
    many = iterating.as_many(call.m, items)
    return Many((fresh(), many.item), many.length)


@_function("zip")
def _zip(call: Invocation) -> iterating.Items:
    columns = [call.items(at) for at in range(len(call.given.args))]
    if all(isinstance(each, tuple) for each in columns):
        return tuple(zip(*columns, strict=False))
    lengths = {iterating.length(each) for each in columns}
    return Many(
        tuple(iterating.as_many(call.m, each).item for each in columns), lengths.pop() if len(lengths) == 1 else None
    )


@_function("reversed")
def _reversed(call: Invocation) -> iterating.Items:
    return items[::-1] if isinstance(items := call.items(), tuple) else items


@_function("map")
def _map(call: Invocation) -> Any:
    items = call.items(1) if len(call.given.args) == 2 else Many(Unknown())

    def mapped(item: Any) -> Any:
        return calling.call(call.m, call.scope, call.given.get(0), Arguments([item]), call.site)

    return Many(mapped(items.item), items.length) if isinstance(items, Many) else tuple(map(mapped, items))


@_function("next")
def _next(call: Invocation) -> Any:
    items = call.items()
    if not items or len(call.given.args) != 1:
        return Unknown()
    return joining.another(iterating.as_many(call.m, items).item)


@_function("sum")
def _sum(call: Invocation) -> Any:
    items, start = call.items(), call.given.get(1, "start", 0)
    if isinstance(items, tuple) and all(map(joining.is_number, (*items, start))):
        return reduce(lambda a, b: operators.arithmetic("+", a, b), items, start)
    one = iterating.as_many(call.m, items).item
    if isinstance(one, Tensor) and start == 0 and one.dtype != "bool":
        return replace(one, top=None, meaning=None, is_registered=False)
    return Some.NUMBER if joining.is_number(one) and joining.is_number(start) else Unknown()


@_function("math.prod numpy.prod")
def _product(call: Invocation) -> Any:
    if isinstance(call.given.get(0), Tensor):
        return Unknown()
    is_whole = isinstance(items := call.items(), tuple) and all(map(joining.is_integer, items))
    return product(items) if is_whole and isinstance(items, tuple) and len(call.given.values) == 1 else Unknown()


def _numeric(name: str, compute: Callable[..., Any], *, is_whole: bool) -> None:
    def run(call: Invocation) -> Any:
        args = call.given.args
        if name in ("min", "max") and len(args) == 1:
            args = list(items) if isinstance(items := call.items(), tuple) else [Unknown()]
        if name == "abs" and isinstance(call.given.get(0), Tensor):
            return applying.operation(call.m, "torch.abs", call.given, call.site)
        for each in args if name != "round" else ():
            scalars.as_number(call.m, each, call.site)
        if name == "float" and args and isinstance(args[0], str):
            args = [math.inf] if "inf" in args[0] else args
        if all(isinstance(each, int | float) for each in args) and not call.given.kwargs:
            with suppress(ArithmeticError, TypeError, ValueError):
                return compute(*args)
        if name == "int" and len(args) == 1 and isinstance(args[0], Formula):
            return args[0]
        if is_whole or (name in ("min", "max", "abs") and all(map(joining.is_integer, args))):
            return fresh()
        return Some.NUMBER if name not in ("min", "max", "abs") or all(map(joining.is_number, args)) else Unknown()

    FUNCTIONS[name] = run


for _compute in (int, float, abs, min, max, round):
    _numeric(_compute.__name__, _compute, is_whole=_compute is int)
for _name in ("ceil", "floor", "sqrt", "log", "log2", "exp", "gcd"):
    _numeric(f"math.{_name}", getattr(math, _name), is_whole=_name in ("ceil", "floor", "gcd"))


@_function("any all")
def _any_or_all(call: Invocation) -> Any:
    items = call.items()
    verdicts = {operators.truth(call.m, each) for each in items} if isinstance(items, tuple) else {None}
    return verdicts.pop() if verdicts in ({True}, {False}) else Doubtful()


@_function("super")
def _super(call: Invocation) -> Any:
    cls = call.given.get(0) or attributes.enclosing_class(call.scope.function)
    receiver = call.scope.receiver
    return Super(receiver, cls) if isinstance(receiver, Instance) and isinstance(cls, Class) else Unknown()


@_function("isinstance")
def _isinstance(call: Invocation) -> Any:
    held, wanted = call.given.get(0), call.given.get(1)
    verdicts = {_is_instance(held, each) for each in (wanted if isinstance(wanted, tuple) else [wanted])}
    return True in verdicts or (Doubtful() if None in verdicts else False)


_function("torch.is_tensor")(
    lambda call: Doubtful() if (found := _is_instance(call.given.get(0), Library("torch.Tensor"))) is None else found
)


def _is_function(held: Any) -> bool | Doubtful:
    is_data = held is None or isinstance(held, int | float | str | Formula | tuple | Tensor | Listing | Table)
    return isinstance(held, Closure) or (False if is_data else Doubtful())


def _is_instance(held: Any, wanted: Any) -> bool | None:
    if not (held is None or isinstance(held, int | float | str | Formula | tuple | Tensor | Mutable)):
        return None
    is_numpy_number = isinstance(held, Tensor) and held.is_array and not held.shape
    if is_numpy_number or (isinstance(held, Instance) and held.is_supposed):
        return None
    if isinstance(wanted, Class):
        return isinstance(held, Instance) and held.cls is not None and wanted in classes.lineage(held.cls)
    name = canonical(wanted.dotted) if isinstance(wanted, Library) else ""
    if name in _BUILT_IN_TYPES and (not isinstance(held, Instance) or held.is_module):
        return _BUILT_IN_TYPES[name](held)
    if name.endswith((".Iterable", ".Sequence")) and not isinstance(held, Tensor | Instance):
        return isinstance(held, tuple | str | Listing) or (None if isinstance(held, Table) else False)
    if modules.is_known(name):
        is_plain = not isinstance(held, Instance) or modules.is_known(held.base) or held.base == "torch.nn.Module"
        return getattr(held, "base", "") == name or (False if is_plain else None)
    return None


@_function("getattr")
def _getattr(call: Invocation) -> Any:
    holder, name = call.given.get(0), call.given.get(1)
    has_default = len(call.given.args) > 2
    if not isinstance(name, str) or (has_default and _hasattr(call) is not True):
        for held in call.m.state(holder).values() if isinstance(holder, Instance) else ():
            call.m.lose(held)
        return Unknown()
    return members.attribute(call.m, holder, name, call.site)


@_function("hasattr")
def _hasattr(call: Invocation) -> Any:
    holder, name = call.given.get(0), call.given.get(1)
    is_held = isinstance(holder, Instance) and isinstance(name, str) and name in call.m.state(holder)
    return (is_held and name not in holder.optional) or Doubtful()


@_function("setattr")
def _setattr(call: Invocation) -> None:
    holder, name, held = (call.given.get(at) for at in range(3))
    if isinstance(name, str):
        members.set_attribute(call.m, holder, name, held)
    elif isinstance(holder, Instance) and holder.is_module and isinstance(held, Instance):
        modules.method(call.m, call.scope, holder, "add_module", Arguments([name, held]), call.site)
    elif isinstance(holder, Mutable):
        call.m.forget(holder)
    elif isinstance(holder, Unknown):
        calling.unseen(call.m, "", Arguments([holder]), call.site)
        holder.members.clear()


@_function("copy.deepcopy")
def _deepcopy(call: Invocation) -> Any:
    m, copies = call.m, dict[int, Any]()

    def copied(held: Any) -> Any:
        if isinstance(held, Many):
            return Many(copied(held.item), held.length)
        if not isinstance(held, Mutable):
            return (
                tuple(map(copied, held)) if type(held) is tuple else replace(held) if isinstance(held, Tensor) else held
            )
        if id(held) not in copies:
            m.spend()
            twin = copies[id(held)] = copy(held)
            twin.born, twin.optional = m.now, set(held.optional)
            twin.versions = [(m.epoch, {key: copied(each) for key, each in m.state(held).items()})]
        return copies[id(held)]

    given = call.given.get(0)
    return Unknown() if isinstance(given, Unknown) or getattr(given, "is_supposed", False) else copied(given)
