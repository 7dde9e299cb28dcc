"""Puts `eval()` before an evaluation, and `train()` after it if training goes on."""

from __future__ import annotations

from itertools import takewhile

import libcst as cst

from torchwise.fixes import statements, training
from torchwise.fixes.fix import Changes, Fix, unsafe
from torchwise.flow.control import paths
from torchwise.flow.ir.inquiry import Ref
from torchwise.flow.ir.values import Call, Read, Return, Statement
from torchwise.flow.models import modes
from torchwise.flow.training import events, model_runs
from torchwise.flow.training.model_runs import Run


def switch_to_eval(call: Call, run: Run) -> Fix | None:
    model = model_runs.model_of(call)
    is_only_evaluated = all(model_runs.is_evaluation(each.forward) for each in model_runs.runs(Ref(call)))
    if not (isinstance(model, Read) and model.path and is_only_evaluated):
        return None
    first = _outermost(call, model)
    switch = training.switch_mode(model, "eval", first)
    if not _training_follows(run):
        return unsafe("eval", f"Call `{model.text}.eval()` first", switch)
    later = (each for other in model_runs.stretch(call) for each in other.statement.lineage())
    last = max((each for each in later if each.siblings is first.siblings), key=lambda each: each.values[0].order)
    title = f"Call `{model.text}.eval()` first, and `train()` afterwards"
    return unsafe("eval-and-restore", title, switch, _restore(first, last, f"{model.text}.train()"))


def _outermost(call: Call, model: Read) -> Statement:
    """The widest loop or `with` around the call that does nothing but evaluate."""
    statement = call.statement
    made = [each for read in model.walk() if isinstance(read, Read) for each in read.definitions if each]
    while statement.parent and isinstance(statement.parent.node, cst.For | cst.While | cst.With):
        inside = statement.parent.walk()
        if any(
            each in made or modes.is_switch(each) or (isinstance(each, Call) and events.trains(each)) for each in inside
        ):
            break
        statement = statement.parent
    return statement


def _training_follows(run: Run) -> bool:
    watch = modes.watch(run.module)
    found = paths.look_ahead(
        run.forward,
        lambda step: events.is_training(step) or (modes.is_switch(step.value) and bool(watch.settings_by(step))),
    )
    return any(map(events.is_training, found.hits))


def _restore(first: Statement, last: Statement, text: str) -> Changes:
    region = takewhile(lambda each: each.values[0].order <= last.values[0].order, first.and_later())
    if not any(isinstance(each, Return) for statement in region for each in statement.walk()):
        return statements.insert_below(last, text)
    opening = statements.wrap_in_block(first, last, "try:")
    closing = statements.insert_below(last, f"finally:\n{statements.indent_step(last)}{text}")
    return opening and closing and [*opening, *closing]
