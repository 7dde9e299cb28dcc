from __future__ import annotations

from collections.abc import Iterator

from torchwise.fixes import training
from torchwise.fixes.fix import Fix, unsafe
from torchwise.flow.autograd import grad_mode
from torchwise.flow.autograd.fate import fate
from torchwise.flow.control import nesting, paths, timeline
from torchwise.flow.ir.inquiry import Ref, fact
from torchwise.flow.ir.values import Call, Read, Value
from torchwise.flow.models import modes
from torchwise.flow.models.mode_layers import ModeLayer
from torchwise.flow.models.modes import Mode
from torchwise.flow.resolve.names import is_mentioned
from torchwise.flow.training import events, model_runs, ownership
from torchwise.flow.training.events import Action, Event
from torchwise.flow.training.model_runs import Run
from torchwise.rules.rule import Finding, Related, Severity, quote, rule
from torchwise.rules.training.missing_train import between_batches, pretrained
from torchwise.spec.library import DROPOUT


@rule(Severity.WARNING, needs={"backward", "step", "zero_grad", "eval", "loss", "training_step"}, fixes=["train"])
def missing_train(call: Call) -> Iterator[Finding]:
    """Training goes on in the eval mode that an evaluation, or `from_pretrained`, left behind.

    ## Why it matters
    `eval()` lasts until the next `train()`. Gradients still flow, so nothing fails, but from the first evaluation on
    dropout is off, and batch norm uses running statistics that it no longer updates.

    The `from_pretrained` of transformers returns a model in eval mode, so a hand-written loop fine-tunes it without
    dropout, as does Lightning's `fit` since 2.2. Architectures that have none, such as Llama, are not reported.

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
        if layer := between_batches.left_by_hook(call):
            yield Finding(
                call,
                f"Lightning does not undo {quote(call)}, so training goes on with {layer.what} acting as in "
                "evaluation; call `train()` afterwards",
                related=[Related(layer.origin, f"It has {layer.what}")],
            )
    elif part := pretrained.left_by_trainer(call):
        yield Finding(
            call,
            f"The model of {quote(part.loading)} is in eval mode, and `fit` leaves it so: "
            "it is trained without dropout; call its `train()`",
            related=[Related(part.loading, "It loads in eval mode")],
        )
    elif (fault := _fault(call)) and not _is_helpers_fault(*fault):
        run, switch = fault
        model = quote(model_runs.model_of(call))
        earlier = (_fault(each) for each in call.function.body.calls if each.order < call.order)
        if not any(other and other[1].value is switch.value for other in earlier):
            yield Finding(
                call,
                f"{model} is trained in eval mode, so {'its' if run.layer.origin else 'any'} "
                f"{run.layer.what} acts as in evaluation; call `train()`",
                related=[
                    Related(
                        switch, "Eval mode is set here" if modes.is_switch(switch.value) else "It loads in eval mode"
                    ),
                    Related(run.layer.origin, f"It has {run.layer.what}"),
                ],
                fixes=[_fix(call, run, switch)],
            )


def _not_restored(switch: Call) -> Iterator[Finding]:
    if switch.name != "eval" or switch.receiver is None or switch.function.is_module_level:
        return
    sites = (site.value for context in nesting.contexts(switch) for site in nesting.sites(context))
    callers = dict.fromkeys(site.function for site in sites if site.function.module is not switch.function.module)
    for call in (call for function in callers for call in function.body.calls):
        if (fault := _fault(call)) and fault[1].value is switch and _is_helpers_fault(*fault):
            yield Finding(
                switch,
                f"`{switch.function.name}` leaves {quote(switch.receiver)} in eval mode, and its caller goes on "
                f"training with {fault[0].layer.what} acting as in evaluation; call `train()` before returning",
                related=[Related(call, "Training goes on here")],
            )
            return


@fact(on_cycle=None)
def _fault(call: Ref) -> tuple[Run, Ref] | None:
    """A pass that trains, and the `eval()` that is still in force there."""
    if not model_runs.is_outer_call(call.value):
        return None
    for run in filter(_records, model_runs.runs(call)):
        reached = modes.last_settings(run.module)
        switches = [each.at for each in reached.of(Mode.EVAL) if not each.is_creation]
        is_possible = switches and not reached.of(None) and _is_trained(run)
        if is_possible and (switch := next((each for each in switches if _is_left_over(each, run)), None)):
            return run, switch
        if (loading := pretrained.loaded_for_evaluation(run.module)) and _is_trained(run):
            return run, loading
    return _fault_of_part(call)


def _fault_of_part(call: Ref) -> tuple[Run, Ref] | None:
    for site in nesting.contexts(call) if is_mentioned("from_pretrained") and model_runs.passes(call) else ():
        for forward, module in model_runs.passes(site):
            if part := pretrained.left_in_own_model(forward, module):
                run = Run(site, forward, part.module, ModeLayer(DROPOUT, part.loading.value))
                if _records(run) and _is_trained(run):
                    return run, part.loading
    return None


def _records(run: Run) -> bool:
    return grad_mode.grad_mode(run.forward).mode is grad_mode.Mode.ON


def _is_trained(run: Run) -> bool:
    """A backward pass reaches it, and an optimizer then updates it. An attack or a frozen teacher lacks the latter."""

    def is_for_model(event: Event) -> bool:
        if event.subject is None:
            return False
        # If we cannot see what an optimizer holds, it counts that the program puts this model into train mode.
        is_open = event.action is Action.STEP and not ownership.weights_of(event.subject).is_complete
        return ownership.owns(event.subject, run.module) or (
            is_open and bool(modes.last_settings(run.module).of(Mode.TRAIN))
        )

    def ends(step: Ref) -> bool:
        event = events.event(step)
        return bool(event and event.action in (Action.STEP, Action.CLEAR) and is_for_model(event))

    backward = fate(run.forward).backward
    if backward is None or events.action(backward) is not Action.BACKWARD:
        return False
    found = paths.look_ahead(backward, lambda step: step.value is run.forward.value or ends(step))
    return Action.STEP in map(events.action, found.hits)


def _is_left_over(switch: Ref, run: Run) -> bool:
    """It was made for an evaluation, and a path leads from it to the training pass."""
    if switch.value.function.body.reads_of("training") or _is_one_arm(switch.value):
        return False  # the code tracks the mode itself

    def ends(step: Ref) -> bool:
        is_set = step.value is not switch.value and modes.watch(run.module).settings_by(step)
        return step.value is run.forward.value or bool(is_set)

    def passes(step: Ref) -> list[Ref]:
        found = model_runs.passes(step) if isinstance(step.value, Call) and model_runs.may_run_model(step.value) else ()
        return [forward for forward, module in found if ownership.overlap(module, run.module)]

    if not any(hit.value is run.forward.value for hit in paths.look_ahead(switch, ends).hits):
        return False
    if timeline.is_before(run.forward, switch):
        return True
    following = paths.look_ahead(switch, lambda step: ends(step) or bool(passes(step))).hits
    # Where every batch calls `train()` and then `eval()` before this pass, the author means both.
    is_meant = _cuts_in(switch, run) and modes.last_settings(run.module).only(Mode.EVAL) and _calls_train(run)
    return not is_meant and any(model_runs.is_evaluation(each) for hit in following for each in passes(hit))


def _is_one_arm(switch: Value) -> bool:
    """`model.train() if training else model.eval()`, or the same as a statement."""
    others = (call for call in switch.function.body.calls if modes.is_switch(call) and call.name == "train")
    tests = {guard.test for guard in switch.guards()}
    return any(guard.test in tests and guard not in switch.guards() for call in others for guard in call.guards())


def _calls_train(run: Run) -> bool:
    return any(modes.is_switch(call) and call.name == "train" for call in run.forward.value.function.body.calls)


def _cuts_in(switch: Ref, run: Run) -> bool:
    """It runs between two batches, where a training loop has no reason to call `train()`."""
    return any(nesting.is_inside(switch, loop) for loop in nesting.loops_around(run.site)[:1])


def _is_helpers_fault(run: Run, switch: Ref) -> bool:
    """The training code asks for train mode, and a helper that it calls in another file takes it away."""
    function = run.site.value.function
    is_asked = any(not each.is_creation for each in modes.last_settings(run.module).of(Mode.TRAIN))
    is_called = any(each.value.function is function for each in nesting.sites(switch))
    return is_asked and is_called and switch.value.function.module is not function.module and _cuts_in(switch, run)


def _fix(call: Call, run: Run, switch: Ref) -> Fix | None:
    model = model_runs.model_of(call)
    files = dict.fromkeys(each.function.module for each in (call, switch.value, run.layer.origin) if each)
    has_frozen_part = any(each.state is None for each in modes.settings_in(files, Ref(model)))
    is_only_trained = all(fate(each.forward).backward and _records(each) for each in model_runs.runs(Ref(call)))
    if not (isinstance(model, Read) and model.path and is_only_trained) or has_frozen_part:
        return None
    statement, held = call.statement, [each.value for each in nesting.sites(switch)]
    held += [each for read in model.walk() if isinstance(read, Read) for each in read.definitions if each]
    while statement.parent and not any(statement.parent in each.statement.lineage() for each in held):
        statement = statement.parent
    return unsafe("train", f"Call `{model.text}.train()` first", training.switch_mode(model, "train", statement))
