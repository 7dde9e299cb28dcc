from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from torchwise.fixes import training
from torchwise.fixes.fix import Fix, unsafe
from torchwise.flow.autograd.fate import fate
from torchwise.flow.autograd.grad_mode import Mode as GradMode
from torchwise.flow.autograd.grad_mode import grad_mode
from torchwise.flow.control import conditions, nesting, paths, timeline
from torchwise.flow.ir.inquiry import Ref, fact
from torchwise.flow.ir.values import Call, Read, Value
from torchwise.flow.models import modes
from torchwise.flow.models.mode_layers import ModeLayer, possible_mode_layer
from torchwise.flow.models.modes import Mode
from torchwise.flow.resolve.names import callee_name
from torchwise.flow.training import events, model_runs, ownership
from torchwise.flow.training.events import Action
from torchwise.flow.training.model_runs import Pass
from torchwise.rules.rule import Finding, Related, Severity, quote, rule

_EXITS = frozenset({"exit", "quit", "sys.exit", "os._exit"})


class _Fault(NamedTuple):
    run: Pass
    #: The `eval()` call that is still in force.
    switch: Ref
    layer: ModeLayer
    #: The training code asks for train mode, and a helper in another file takes it away.
    is_helpers: bool


@rule(Severity.WARNING, needs={"backward", "step", "zero_grad", "eval", "loss"}, fixes=["train"])
def missing_train(call: Call) -> Iterator[Finding]:
    """Training goes on in the eval mode that an evaluation left behind.

    ## Why it matters
    `eval()` lasts until the next `train()`. Gradients still flow, so nothing fails, but from the first evaluation on
    dropout is off, and batch norm uses running statistics that it no longer updates.

    ## Example
    ```python
    model = nn.Sequential(nn.Linear(8, 8), nn.Dropout(), nn.Linear(8, 2))
    optimizer = torch.optim.Adam(model.parameters())
    for epoch in range(10):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        model.eval()
        with torch.no_grad():
            print(F.cross_entropy(model(x_val), y_val))
    ```

    ## Instead
    ```python
    model = nn.Sequential(nn.Linear(8, 8), nn.Dropout(), nn.Linear(8, 2))
    optimizer = torch.optim.Adam(model.parameters())
    for epoch in range(10):
        model.train()
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        model.eval()
        with torch.no_grad():
            print(F.cross_entropy(model(x_val), y_val))
    ```

    ## Fix
    Inserts `train()`. It is withheld where a part of the model is put into eval mode, which `train()` would undo.

    ## When to ignore
    When you fine-tune with dropout off and batch norm frozen. An `eval()` that leads straight into training says so,
    and is not reported.
    """
    if modes.is_switch(call):
        yield from _not_restored(call)
        return
    fault = _fault(call)
    if fault is None or fault.is_helpers:
        return
    if any(other and other.switch.value is fault.switch.value for other in map(_fault, _earlier_passes(call))):
        return
    model = model_runs.model_of(call)
    yield Finding(
        call,
        f"{quote(model)} is trained in eval mode, so {'its' if fault.layer.origin else 'any'} {fault.layer.what} "
        "acts as in evaluation; call `train()`",
        related=[
            Related(fault.switch, "Eval mode is set here"),
            Related(fault.layer.origin, f"It has {fault.layer.what}"),
        ],
        fixes=[_fix(call, model, fault)],
    )


def _not_restored(switch: Call) -> Iterator[Finding]:
    if switch.name != "eval" or switch.receiver is None or switch.function.is_module_level:
        return
    for context in modes.contexts(Ref(switch)):
        sites = nesting.sites(context)
        callers = [site.value.function for site in sites if site.value.function.module is not switch.function.module]
        for call in (call for function in callers for call in function.body.calls):
            fault = _fault(call)
            if fault and fault.is_helpers and fault.switch.value is switch:
                yield Finding(
                    switch,
                    f"`{switch.function.name}` leaves {quote(switch.receiver)} in eval mode, and its caller goes on "
                    f"training with {fault.layer.what} acting as in evaluation; call `train()` before returning",
                    related=[Related(call, "Training goes on here")],
                )
                return


@fact(on_cycle=None)
def _fault(ref: Ref) -> _Fault | None:
    if not model_runs.is_outer_call(ref.value) or not model_runs.depends_on_mode(ref):
        return None
    found = (_judged(run, context) for context in modes.contexts(ref) for run in model_runs.passes(context))
    return next(filter(None, found), None)


def _judged(run: Pass, site: Ref) -> _Fault | None:
    layer = possible_mode_layer(run.module)
    if layer is None or grad_mode(run.forward).mode is not GradMode.ON:
        return None
    settings = [each for each in modes.last_settings(run.module) if each.origin]
    switches = [each.origin for each in settings if each.origin and each.mode is Mode.EVAL and each.is_explicit]
    if not switches or any(each.mode is Mode.UNKNOWN for each in settings) or not _is_trained(run):
        return None
    switch = next((each for each in switches if _is_left_over(each, run)), None)
    if switch is None:
        return None
    asks_for_train = any(each.mode is Mode.TRAIN and each.is_explicit for each in settings)
    is_foreign = switch.value.function.module is not site.value.function.module
    is_called_here = any(each.value.function is site.value.function for each in nesting.sites(switch))
    return _Fault(run, switch, layer, asks_for_train and is_foreign and is_called_here and _cuts_in(switch, site))


def _cuts_in(switch: Ref, site: Ref) -> bool:
    """The evaluation runs between two batches, where the training loop has no reason to call `train()`."""
    return any(nesting.is_inside(switch, loop) for loop in nesting.loops_around(site)[:1])


def _is_trained(run: Pass) -> bool:
    """A backward pass reaches it, and an optimizer then updates it. An attack or a frozen teacher lacks the latter."""
    backward = fate(run.forward).backward
    if backward is None or events.action(backward) is not Action.BACKWARD:
        return False
    found = paths.look_ahead(backward, lambda step: _updates(step, run) or step.value is run.forward.value)
    return any(_updates(hit, run) for hit in found.hits)


def _updates(step: Ref, run: Pass) -> bool:
    event = events.event(step)
    if event is None or event.action is not Action.STEP or event.subject is None:
        return False
    if ownership.owns(event.subject, run.module):
        return True
    # We cannot see what the optimizer holds, but the program does put this model into train mode.
    is_open = not ownership.weights_of(event.subject).is_complete
    return is_open and any(each.mode is Mode.TRAIN for each in modes.last_settings(run.module))


def _is_left_over(switch: Ref, run: Pass) -> bool:
    """It was made for an evaluation, and a path leads from it to the training pass."""
    if switch.value.function.body.reads_of("training") or _is_one_arm(switch.value):
        return False  # the code tracks the mode itself

    def ends(step: Ref) -> bool:
        is_set = bool(modes.settings_by((step, run.module))) and step.value is not switch.value
        return step.value is run.forward.value or is_set or callee_name(step) in _EXITS

    if not any(hit.value is run.forward.value for hit in paths.look_ahead(switch, ends).hits):
        return False
    if timeline.is_before(run.forward, switch):
        return True
    first_passes = paths.look_ahead(switch, lambda step: ends(step) or bool(_passes_of(step, run.module))).hits
    is_in_step = any(nesting.is_inside(switch, loop) for loop in nesting.loops_around(run.forward)[:1])
    evaluates = any(
        model_runs.is_evaluation(each.forward) for hit in first_passes for each in _passes_of(hit, run.module)
    )
    return evaluates and not (is_in_step and not conditions.extra_guards(switch, run.forward) and _is_retrained(run))


def _is_retrained(run: Pass) -> bool:
    """Every path to the pass is in eval mode, and yet the same function calls `train()`: it means both."""
    return any(modes.is_switch(call) and call.name == "train" for call in run.forward.value.function.body.calls)


def _passes_of(step: Ref, module: Ref) -> list[Pass]:
    if not (isinstance(step.value, Call) and model_runs.may_run_model(step.value)):
        return []
    return [each for each in model_runs.passes(step) if ownership.overlap(each.module, module)]


def _is_one_arm(switch: Value) -> bool:
    """`model.train() if training else model.eval()`, or the same as a statement."""
    tests = {guard.test for guard in switch.guards()}
    others = (call for call in switch.function.body.calls if modes.is_switch(call) and call.name == "train")
    return any(guard.test in tests and guard not in switch.guards() for call in others for guard in call.guards())


def _earlier_passes(call: Call) -> list[Call]:
    path = getattr(model_runs.model_of(call), "path", None)
    earlier = (each for each in call.function.body.calls if each.order < call.order)
    return [each for each in earlier if path and getattr(model_runs.model_of(each), "path", None) == path]


def _fix(call: Call, model: Value, fault: _Fault) -> Fix | None:
    runs = [run for context in modes.contexts(Ref(call)) for run in model_runs.passes(context)]
    if not (isinstance(model, Read) and model.path) or _has_frozen_part(call, fault):
        return None
    if not all(fate(run.forward).backward and grad_mode(run.forward).mode is GradMode.ON for run in runs):
        return None  # the function evaluates too
    statement, held = call.statement, [each.value for each in nesting.sites(fault.switch)]
    held += [each for read in model.walk() if isinstance(read, Read) for each in read.definitions if each]
    while statement.parent and not any(statement.parent in each.statement.lineage() for each in held):
        statement = statement.parent
    return unsafe("train", f"Call `{model.text}.train()` first", training.switch_mode(model, "train", statement))


def _has_frozen_part(call: Call, fault: _Fault) -> bool:
    """Some other `eval()` may concern a part of the model."""
    files = dict.fromkeys(each.function.module for each in (call, fault.switch.value, fault.layer.origin) if each)
    scopes = (inner for file in files for root in file.mentioning("eval") for inner in root.with_nested())
    switches = (Ref(each) for scope in scopes for each in scope.body.calls if modes.is_switch(each))
    model = Ref(model_runs.model_of(call))
    return any(each.mode is Mode.UNKNOWN for step in switches for each in modes.settings_by((step, model)))
