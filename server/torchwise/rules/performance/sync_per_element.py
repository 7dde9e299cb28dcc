from __future__ import annotations

from collections.abc import Iterator

from torchwise.fixes import expressions
from torchwise.fixes.fix import Fix, safe, unsafe
from torchwise.flow.devices import may_be_on_gpu
from torchwise.flow.ir.certainty import Certainty
from torchwise.flow.ir.inquiry import Ref
from torchwise.flow.ir.values import Attr, Binding, Call, Collection, Element, Item, Loop, Name, Part, Read, Value
from torchwise.flow.resolve import kinds, sources, uses
from torchwise.flow.resolve.names import callee_name
from torchwise.flow.tensors import effects, shapes
from torchwise.rules.rule import Finding, Related, Severity, quote, rule
from torchwise.spec.kinds import Kind
from torchwise.spec.tables.operations import TENSOR_METHODS

#: These hand on the elements of their arguments without looking at them.
_RELAYS = frozenset({"enumerate", "zip", "reversed", "tqdm.tqdm", "tqdm.auto.tqdm"})
_EAGER_READERS = frozenset({"sum", "min", "max", "any", "all", "list", "tuple", "set", "sorted"})


@rule(Severity.HINT, on={"item", "int", "float"}, needs={"for"}, fixes=["tolist"])
def sync_per_element(call: Call) -> Iterator[Finding]:
    """A loop fetches the elements of a GPU tensor one at a time with `.item()`.

    ## Why it matters
    Each `.item()` waits for the GPU and copies one number. `.tolist()` waits once and copies them all.
    One `.item()` for each batch, as in `total += loss.item()`, is fine and is not reported.

    ## Example
    ```python
    predicted = torch.randint(10, (512,), device="cuda")
    labels = [each.item() for each in predicted]
    ```

    ## Instead
    ```python
    predicted = torch.randint(10, (512,), device="cuda")
    labels = predicted.tolist()
    ```

    ## Fix
    There is one where the loop runs over the tensor and needs only the numbers. The list is a copy, so there is none
    if the loop or a helper writes to the tensor. It is safe only if the loop runs nothing that could do so, and the
    value is known to be a tensor with one number in each element.

    ## When to ignore
    When the loop has few turns, or leaves early.
    """
    found = _walked_tensor(call)
    if found is None:
        return
    tensor, loop = found
    if _runs_a_model(loop) or not may_be_on_gpu(tensor) or _is_repeated(call, loop):
        return
    yield Finding(
        call,
        f"{quote(call)} waits for the GPU once for each element of {quote(tensor)}; `.tolist()` waits only once",
        related=[Related(loop.iterable, "the loop runs over this")],
        fixes=[_as_list(call, tensor, loop)],
    )


def _walked_tensor(call: Call) -> tuple[Value, Loop] | None:
    """The tensor whose elements `.item()` gets in turn, and the loop that steps through them."""
    loops = call.loops()
    element = _fetched(call) if loops else None
    if element is None:
        return None
    loop = loops[0]
    while isinstance(element, Call) and element.name in ("cpu", "detach") and element.receiver:
        element = element.receiver
    found = sources.local_sources(element)
    source = found[0].value if len(found) == 1 else None
    if isinstance(source, Element) and loop.iterable and source.base in loop.iterable.walk():
        tensor: Value | None = source.base
    else:
        tensor = _indexed_tensor(source, loop) if isinstance(source, Item) and loop.holds(source) else None
    return (tensor, loop) if tensor and _is_tensor(tensor) else None


def _fetched(call: Call) -> Value | None:
    """The `x` of `x.item()`, `int(x)` or `float(x)`."""
    if call.name == "item":
        return None if call.arguments else call.receiver
    is_cast = call.name in ("int", "float") and len(call.args) == 1 and isinstance(call.args[0], Read)
    return call.args[0] if is_cast and callee_name(call) == call.name else None


def _is_tensor(value: Value) -> bool:
    """What a tensor's method makes of something on a GPU is a tensor, even where we cannot see that thing made."""
    if kinds.kind(value) is not Kind.UNKNOWN:
        return kinds.is_tensor(value)
    made = [each.value for each in sources.local_sources(value)]
    rows = [TENSOR_METHODS.get(each.name) if isinstance(each, Call) and each.receiver else None for each in made]
    return bool(rows) and all(row and row.returns_tensor for row in rows)


def _indexed_tensor(item: Item, loop: Loop) -> Value | None:
    """For `t[i]` or `t[i][j]`, where the loop changes an index and leaves `t` alone."""
    indices: list[Value] = []
    tensor: Value = item
    while isinstance(tensor, Item) and (tensor is item or kinds.is_tensor(tensor.base)):
        indices += tensor.index.walk()
        tensor = tensor.base
    if not isinstance(tensor, Read) or _is_changed(tensor, loop):
        return None
    targets = (each for index in indices if isinstance(index, Name) for each in index.definitions)
    return tensor if any(each and each.statement is loop.statement and each.block is loop for each in targets) else None


def _is_changed(tensor: Read, loop: Loop) -> bool:
    is_rebound = any(each and loop.holds(each) for each in (*tensor.definitions, *tensor.carried))
    return is_rebound or effects.stays_unchanged(tensor, loop) is Certainty.UNKNOWN


def _runs_a_model(loop: Loop) -> bool:
    """One wait is little beside a forward pass."""
    called = (each for each in loop.contents() if isinstance(each, Call) and not callee_name(each))
    return any(call.name == "backward" or kinds.is_module(call.func) for call in called)


def _is_repeated(call: Call, loop: Loop) -> bool:
    earlier = (each for each in loop.contents() if isinstance(each, Call) and each.order < call.order)
    return any((found := _walked_tensor(each)) and found[1] is loop and may_be_on_gpu(found[0]) for each in earlier)


def _as_list(call: Call, tensor: Value, loop: Loop) -> Fix | None:
    """Each element has one number, so a tensor of unknown rank can be flattened."""
    variable = call.receiver
    binding = variable.definitions[0] if isinstance(variable, Name) and len(variable.definitions) == 1 else None
    if not (isinstance(binding, Binding) and isinstance(binding.value, Element | Part)):
        return None
    reads = [each.value for each in uses.reads_of(Ref(binding))]
    items = [item for read in reads if (item := _only_item(read, binding)) and loop.holds(item)]
    beside, unchanged = _iterated_beside(tensor, loop), effects.stays_unchanged(tensor, loop)
    if len(items) < len(reads) or binding.statement is not loop.statement or beside is None or not unchanged:
        return None
    is_flat, is_fetched = shapes.rank(tensor) == 1, any(_runs_every_turn(each, loop) for each in items)
    if not (is_flat or is_fetched or shapes.rank(tensor) is None):
        return None
    is_eager = all(effects.is_at_hand(Ref(each)) for each in beside) and not _is_lazy(call)
    is_known = kinds.kinds(tensor) == {Kind.TENSOR} and (is_flat or is_fetched)
    make = safe if unchanged is Certainty.PROVEN and is_eager and is_known else unsafe
    suffix = ".tolist()" if is_flat else ".flatten().tolist()"
    built = call.parent
    is_whole = isinstance(built, Collection) and built.form == "list" and not built.is_exact
    if built and is_whole and call.block is loop and built.block is loop.block and loop.iterable is tensor:
        return make("tolist", "Use `.tolist()`", expressions.replace(built, expressions.operand_text(tensor) + suffix))
    dropped = (expressions.keep_only(each, each.receiver) for each in items if each.receiver)
    return make("tolist", "Use `.tolist()`", expressions.append(tensor, suffix), *dropped)


def _only_item(read: Value, binding: Binding) -> Call | None:
    """The `.item()` on a read that no other assignment reaches."""
    call = read.parent.parent if isinstance(read.parent, Attr) else None
    is_own = isinstance(read, Read) and {*read.definitions, *read.carried} == {binding}
    return call if is_own and isinstance(call, Call) and call.name == "item" and call.receiver is read else None


def _runs_every_turn(item: Call, loop: Loop) -> bool:
    return item.block is loop and item.guards() == loop.guards()


def _iterated_beside(tensor: Value, loop: Loop) -> list[Value] | None:
    """The other arguments of a `zip` or its kin. None if more than the loop gets the tensor's elements."""
    value, beside = tensor, []
    while value is not loop.iterable:
        relay = value.parent
        if not isinstance(relay, Call) or callee_name(relay) not in _RELAYS:
            return None
        beside += [each for each in relay.arguments if each is not value]
        value = relay
    return beside


def _is_lazy(call: Call) -> bool:
    """It is in a generator expression, between whose turns other code may run."""
    generators = (each for each in call.statement.values if isinstance(each, Collection) and each.form == "generator")
    readers = (each.parent for each in generators)
    return not all(each and callee_name(each) in _EAGER_READERS for each in readers)
