from __future__ import annotations

from collections.abc import Iterator
from math import prod
from typing import NamedTuple

from torchwise.fixes import expressions
from torchwise.fixes.fix import Fix, unsafe
from torchwise.flow.autograd import backward_passes, nodes
from torchwise.flow.ir.certainty import proven_if
from torchwise.flow.ir.definitions import Function
from torchwise.flow.ir.inquiry import Ref, fact
from torchwise.flow.ir.values import Attr, Call, Collection, Const, Definition, Item, Op, Part, Read, Statement, Value
from torchwise.flow.resolve import constants, kinds, layers, objects, sources
from torchwise.flow.resolve.names import callee_name
from torchwise.flow.tensors import shapes
from torchwise.rules.misfits import traced_besides
from torchwise.rules.rule import Finding, Related, Severity, quote, rule
from torchwise.spec.kinds import Kind
from torchwise.spec.pytorch.autograd import BACKWARD_NAMES, DIFFERENTIABLE_OPERATORS
from torchwise.spec.pytorch.shapes import CONVERSIONS, UNARY
from torchwise.spec.shapes.faults import Flaw

_KEEP_ELEMENTS = CONVERSIONS | UNARY | {"mul", "div", "add", "sub", "pow", "view", "reshape", "flatten", "squeeze"}


class _Vector(NamedTuple):
    origin: Ref
    #: It has one element for each GPU.
    is_gathered: bool = False


@rule(Severity.ERROR, on=BACKWARD_NAMES, fixes=["reduce"])
def non_scalar_backward(subject: Call | Function | Statement) -> Iterator[Finding]:
    """`backward()` is called on a tensor with several elements.

    ## Why it matters
    Without a `gradient=` argument, `backward()` needs a single number, and raises "grad can be implicitly created only
    for scalar outputs". A loss with `reduction="none"` has one element for each sample. A loss that is computed inside
    `nn.DataParallel` has one for each GPU, so that program works until it meets a second GPU.

    ## Example
    ```python
    loss = F.cross_entropy(logits, labels, reduction="none")
    loss.backward()
    ```

    ## Instead
    ```python
    loss = F.cross_entropy(logits, labels, reduction="none")
    loss.mean().backward()
    ```

    ## Fix
    Takes the mean or the sum. Both are unsafe, since the choice scales the gradient.

    ## When to ignore
    When every batch holds one sample, or `nn.DataParallel` only ever sees one GPU.
    """
    if isinstance(subject, Call):
        return _by_its_sources(subject)
    return traced_besides(subject, Flaw.BACKWARD, _by_its_sources, lambda call: _reductions(call.receiver))


def _reductions(loss: Value | None) -> list[Fix | None]:
    if loss is None:
        return []
    return [unsafe("reduce", f"Take the {name}", expressions.append(loss, f".{name}()")) for name in ("mean", "sum")]


def _by_its_sources(call: Call) -> Iterator[Finding]:
    for found in backward_passes.in_contexts(call):
        if found.gradient or isinstance(found.loss.value, Collection) or shapes.is_shape_tested(call):
            return
        sizes = shapes.shape(found.loss)
        if sizes and None not in sizes and prod(filter(None, sizes)) == 1:
            continue
        vector = _vector(found.loss)
        if vector or any(size and size > 1 for size in sizes or ()):
            yield _finding(call, found.loss, vector)
            return


def _finding(call: Call, loss: Ref, vector: _Vector | None) -> Finding:
    is_gathered = vector is not None and vector.is_gathered
    extent = "one element for each GPU" if is_gathered else "several elements"
    cause = "DataParallel gathers the replicas' results here" if is_gathered else "Not reduced here"
    return Finding(
        call,
        f"{quote(loss)} has {extent}, and `backward()` needs a single number",
        [Related(vector and vector.origin, cause)],
        _reductions(loss.value),
        certainty=proven_if(not is_gathered),
    )


@fact(on_cycle=None)
def _vector(ref: Ref) -> _Vector | None:
    """Why a tensor has several elements on every path."""
    value = ref.value
    if gathering := _gathering_call(ref):
        return _Vector(gathering, is_gathered=True)
    earlier = [each for each in sources.upstream(ref) if not _is_placeholder(each, ref)]
    if ref not in earlier:
        found = [_vector(each) for each in earlier]
        return found[0] if found and all(found) else None
    if len(earlier) > 1:
        return None
    if isinstance(value, Call) and _is_unreduced_loss(ref, value):
        return _Vector(ref)
    is_elementwise = (isinstance(value, Op) and value.operator in DIFFERENTIABLE_OPERATORS - {"@"}) or (
        isinstance(value, Call) and value.name in _KEEP_ELEMENTS and nodes.operation(ref) is not None
    )
    operands = nodes.arguments(ref) if is_elementwise else []
    return next(filter(None, map(_vector, operands if isinstance(value, Op) else operands[:1])), None)


def _is_placeholder(earlier: Ref, ref: Ref) -> bool:
    """The `0` that a sum starts from, or what an earlier turn left."""
    value = earlier.value
    is_carried = isinstance(ref.value, Read) and value in ref.value.carried
    return is_carried or (isinstance(value, Definition) and isinstance(value.value, Const))


def _is_unreduced_loss(ref: Ref, call: Call) -> bool:
    is_function = callee_name(call).startswith("torch.nn.functional.")
    layer = None if is_function else layers.called_layer(ref)
    makers = [ref] if is_function else layers.called_objects(ref) if layer and layer.is_loss else []
    return bool(makers) and all(shapes.loss_reduces(each) is False or _has_old_flag(each) for each in makers)


def _has_old_flag(maker: Ref) -> bool:
    flag = maker.value.keywords.get("reduce") if isinstance(maker.value, Call) else None
    return flag is not None and getattr(constants.constant(maker.at(flag)), "value", None) is False


def _gathering_call(ref: Ref) -> Ref | None:
    """The call of a DataParallel that the value is the result of, or an entry of that result."""
    value = ref.value
    if isinstance(value, Call):
        return ref if not callee_name(value) and _may_be_data_parallel(ref.at(value.func)) else None
    is_entry = isinstance(value, Part) or (isinstance(value, Attr) and value.name == "loss")
    if not isinstance(value, Part | Attr | Item) or any(getattr(value, "definitions", ())):
        return None
    base = ref.at(value.base)
    if isinstance(value, Item):
        is_entry = isinstance(value.index, Const) and kinds.kind(base) is not Kind.TENSOR and not _is_used_whole(base)
    while (
        is_entry
        and not isinstance(base.value, Call)
        and len(earlier := sources.upstream(base)) == 1
        and base not in earlier
    ):
        base = earlier[0]
    return _gathering_call(base) if is_entry and isinstance(base.value, Call) else None


def _is_used_whole(output: Ref) -> bool:
    definitions = filter(None, getattr(output.value, "definitions", ()))
    return any(isinstance(read.parent, Call | Op) for each in definitions for read in each.reads)


@fact(on_cycle=False)
def _may_be_data_parallel(module: Ref) -> bool:
    for source in sources.sources(module):
        call = source.value
        if isinstance(call, Call) and callee_name(call) == "torch.nn.DataParallel":
            listed = call.argument(1, "device_ids")
            if not (isinstance(listed, Collection) and listed.is_exact and len(listed.items) == 1):
                return True
        elif isinstance(call, Call) and (inner := objects.unwrapped(source)) and _may_be_data_parallel(inner):
            return True
    return False
