from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from torchwise.fixes import expressions, statements
from torchwise.fixes.fix import Fix, unsafe
from torchwise.flow.ir.inquiry import Ref
from torchwise.flow.ir.values import Attr, Call, Const, Definition, Op, Read, Return, Value
from torchwise.flow.resolve import constants, library_objects, objects, roles, sources
from torchwise.flow.resolve.names import callee_name, is_mentioned
from torchwise.rules.rule import Finding, Related, Severity, quote, rule
from torchwise.spec.frameworks import RUNNERS
from torchwise.spec.libraries import lightning
from torchwise.spec.pytorch.autograd import LOSS_HOOKS

_KEYWORDS = [
    *(each.accumulation_keyword for each in RUNNERS.values() if each.accumulation_keyword),
    *(each.accumulation_plugin[0] for each in RUNNERS.values() if each.accumulation_plugin),
]


@rule(Severity.WARNING, on={"backward"}, needs={"backward", *LOSS_HOOKS}, fixes=["remove"])
def accumulation_divided_twice(step: Call | Return) -> Iterator[Finding]:
    """The loss is divided by the accumulation steps, which the framework does too.

    ## Why it matters
    `accelerator.backward` divides the loss by `gradient_accumulation_steps`, inside `accumulate` or not. Lightning
    divides what `training_step` returns by `accumulate_grad_batches`. A division that is left over from a plain loop
    makes every gradient that many times too small. That slows SGD down, and moves the limit for clipping.

    ## Example
    ```python
    from accelerate import Accelerator

    accelerator = Accelerator(gradient_accumulation_steps=steps)
    accelerator.backward(F.mse_loss(model(x), y) / steps)
    ```

    ## Instead
    ```python
    from accelerate import Accelerator

    accelerator = Accelerator(gradient_accumulation_steps=steps)
    accelerator.backward(F.mse_loss(model(x), y))
    ```

    ## Fix
    Removes the division. It is withheld where other code reads the divided loss, and may make up for it.

    ## When to ignore
    When your learning rate was tuned with the smaller gradients.
    """
    found = _given_to_runner(step) if isinstance(step, Call) else _returned_to_trainer(step)
    if found is None or roles.is_test(step.function):
        return
    loss, keyword, settings = found

    def is_steps(ref: Ref) -> bool:
        is_read_back = any(_reads_setting(each, keyword) for each in sources.local_sources(ref))
        return is_read_back or any(_is_same_number(ref, each) for each in settings)

    if division := _division(Ref(loss), is_steps, set()):
        is_here = division.value.function.module is step.function.module
        yield Finding(
            division if is_here else step,
            f"{quote(division)} divides by `{keyword}`, as the framework does again, so the gradients are too small",
            related=[Related(each, "The framework is given the steps here") for each in settings[:1]],
            witnesses=[step, division],
            fixes=[_undivided(division.value, loss)],
        )


def _given_to_runner(call: Call) -> tuple[Value, str, Sequence[Ref]] | None:
    if not (call.args and call.receiver and any(map(is_mentioned, _KEYWORDS))):
        return None
    runner = RUNNERS.get(library_objects.library_class(call.receiver))
    if runner is None or not runner.accumulation_keyword:
        return None
    settings = library_objects.settings(Ref(call.receiver), runner.accumulation_keyword)
    if plugin := runner.accumulation_plugin:
        plugins = library_objects.settings(Ref(call.receiver), plugin[0])
        settings += [each for given in plugins for each in library_objects.settings(given, plugin[1])]
    return call.args[0], runner.accumulation_keyword, _above_one(settings)


def _returned_to_trainer(step: Return) -> tuple[Value, str, Sequence[Ref]] | None:
    function, keyword = step.function, lightning.ACCUMULATION_KEYWORD
    if not (step.value and function.name in LOSS_HOOKS and function.owner and is_mentioned(keyword)):
        return None
    if library_objects.declared_base(function.owner) != lightning.MODULE or function.mentions("manual_backward"):
        return None
    calls = (
        call for root in function.module.mentioning(keyword) for each in root.with_nested() for call in each.body.calls
    )
    given = [
        Ref(call.keywords[keyword])
        for call in calls
        if keyword in call.keywords and callee_name(call) == lightning.TRAINER
    ]
    return step.value, keyword, _above_one(given)


def _above_one(settings: Sequence[Ref]) -> list[Ref]:
    return [each for each in settings if getattr(constants.constant(each), "value", None) != 1]


def _division(loss: Ref, is_steps: Callable[[Ref], bool], seen: set[Ref]) -> Ref | None:
    """Looks back through sums and factors, but not past one that multiplies by the steps."""
    for source in (each for each in sources.sources(loss) if each not in seen):
        seen.add(source)
        op = source.value
        if not (isinstance(op, Op) and op.operator in ("+", "*", "/") and len(op.operands) == 2):
            continue
        left, right = map(source.at, op.operands)
        if op.operator == "/" and is_steps(right):
            return source
        if op.operator == "*" and (is_steps(left) or is_steps(right)):
            continue
        for part in (left, right) if op.operator == "*" else (left,) if op.operator == "/" else ():
            if found := _division(part, is_steps, seen):
                return found
    return None


def _reads_setting(ref: Ref, keyword: str) -> bool:
    read = ref.value
    is_named = isinstance(read, Attr) and read.name == keyword
    return is_named and library_objects.member_name(ref).rpartition(".")[0] in (*RUNNERS, lightning.TRAINER)


def _is_same_number(divisor: Ref, setting: Ref) -> bool:
    if isinstance(divisor.value, Const) and isinstance(setting.value, Const):
        return divisor.value.value == setting.value.value
    return objects.may_be_same(divisor, setting)


def _undivided(op: Value, loss: Value) -> Fix | None:
    assert isinstance(op, Op)
    holder, dividend = op.parent, op.operands[0]
    if isinstance(dividend, Const):
        return None  # `1 / steps`, as a factor
    if isinstance(holder, Definition) and any(read is not loss for read in holder.reads):
        return None
    if op.function is not loss.function:
        return None
    is_whole = isinstance(holder, Definition) and isinstance(dividend, Read) and holder.path == dividend.path
    changes = statements.remove(op.statement) if is_whole else expressions.keep_only(op, dividend)
    return unsafe("remove", "Remove the division", changes)
