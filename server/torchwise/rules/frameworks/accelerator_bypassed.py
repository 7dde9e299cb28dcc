from __future__ import annotations

from collections.abc import Iterator

from torchwise.fixes import expressions
from torchwise.fixes.fix import Fix, unsafe
from torchwise.fixes.training import is_available
from torchwise.flow.control import conditions, nesting
from torchwise.flow.ir.inquiry import Ref
from torchwise.flow.ir.values import Attr, Call, Const, Name, Op, Value, With
from torchwise.flow.resolve import constants, library_objects, objects, roles, sources
from torchwise.flow.resolve.names import callee_name, is_mentioned, outer_definitions
from torchwise.flow.training import clipping, events, hooks, managers, trainers
from torchwise.flow.training.events import Action, Event
from torchwise.flow.training.managers import Manager
from torchwise.rules.rule import Finding, Related, Severity, quote, rule
from torchwise.spec.pytorch.training import CLIPPING_NAMES
from torchwise.spec.training_stack import AUTOMATIC_FLAG, TRAINING_HOOK


@rule(Severity.WARNING, on={"backward", *CLIPPING_NAMES}, fixes=["backward", "clip"])
def accelerator_bypassed(call: Call) -> Iterator[Finding]:
    """A loop that Accelerate, Fabric or Lightning manages calls torch's own `backward()` or clipping.

    ## Why it matters
    Under fp16 the framework scales the loss in its `backward`, and unscales the gradients in its clipping and in
    `step()`. After a plain `loss.backward()` the step raises. Plain clipping measures gradients that are 65,536 times
    too large, and silently shrinks every update to nothing. Accelerate's `backward` also divides the loss by
    `gradient_accumulation_steps`. Fabric refuses a plain `backward()` under any mixed precision.

    ## Example
    ```python
    from accelerate import Accelerator

    accelerator = Accelerator(mixed_precision="fp16")
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters()))
    F.mse_loss(model(x), y).backward()
    optimizer.step()
    ```

    ## Instead
    ```python
    from accelerate import Accelerator

    accelerator = Accelerator(mixed_precision="fp16")
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters()))
    accelerator.backward(F.mse_loss(model(x), y))
    optimizer.step()
    ```

    ## Fix
    Calls the framework's method, where its object is at hand. Fabric's `clip_gradients` takes other arguments, and
    gets no fix.

    ## When to ignore
    When the precision comes from an option that you never set to fp16.
    """
    if not (managers.is_possible() or is_mentioned(AUTOMATIC_FLAG)) or roles.is_test(call.function):
        return
    for event in events.occurrences(call, Action.STEP):
        if event.agent or event.scaler or event.action not in (Action.BACKWARD, Action.CLIP):
            continue
        if _is_fallback(event):
            continue
        if finding := _in_manual_hook(call, event):
            yield finding
            return
        for manager in _managers(event):
            check = _plain_backward if event.action is Action.BACKWARD else _plain_clipping
            if finding := check(call, event, manager):
                yield finding
                return


def _is_fallback(event: Event) -> bool:
    """The other arm of a branch does the same through a framework."""
    others = events.events_beside(event.at, event.action)
    return any(each.agent and conditions.exclude_each_other(each.at, event.at) for each in others)


def _managers(event: Event) -> Iterator[Manager]:
    """Those of the optimizer that steps next."""
    site = next((each for each in nesting.sites(event.at) if events.events_beside(each, Action.STEP)), None)
    if site is None:
        return
    steps = events.events_beside(site, Action.STEP)
    step = next((each for each in steps if each.at.value.order > site.value.order), None)
    yield from managers.managers_of(step.subject) if step and step.subject else ()


def _in_manual_hook(call: Call, event: Event) -> Finding | None:
    """Under manual optimization, the trainer still scales the loss and unscales at the step."""
    hook = nesting.sites(event.at)[-1].value.function
    if event.action is not Action.BACKWARD or hook.owner is None or not hooks.is_manual(hook, TRAINING_HOOK):
        return None
    setting = next((each.scaling for each in trainers.fits_of(hook.owner) if each.scaling), None)
    if setting is None or hooks.mentions(hook.owner, "manual_backward"):
        return None
    return Finding(
        call,
        f"{quote(call)} bypasses the trainer's scaler, so under fp16 the step raises; call `self.manual_backward`",
        related=[Related(setting, "It is set up here")],
    )


def _plain_backward(call: Call, event: Event, manager: Manager) -> Finding | None:
    runner = manager.runner
    if setting := _precision(manager, *runner.scaling, *runner.refusing):
        effect = "which raises under mixed precision" if runner.refusing else "so under fp16 the step raises"
    elif (setting := _accumulation(event, manager)) and not _is_divided(event):
        effect = "so the loss is not divided by the accumulation steps"
    else:
        return None
    name = _name_at(call, manager)
    return Finding(
        call,
        f"{quote(call)} bypasses {quote(manager.at)}, {effect}; call its `backward`",
        related=[Related(setting, "It is set up here")],
        fixes=[_managed_backward(call, name)] if name else [],
    )


def _plain_clipping(call: Call, event: Event, manager: Manager) -> Finding | None:
    runner = manager.runner
    setting = _precision(manager, *runner.scaling)
    functions = [site.value.function for site in nesting.sites(event.at)]
    is_unscaled = any(each.mentions(word) for each in functions for word in (runner.unscaling, "unscale_") if word)
    if setting is None or is_unscaled or not clipping.limits(call) or clipping.minds_scale(event.at):
        return None
    name = _name_at(call, manager) if call.name in runner.clips_like_torch and len(call.arguments) == 2 else None
    method = f"{name}.{call.name}"
    return Finding(
        call,
        f"{quote(call.func)} clips gradients that {quote(manager.at)} has scaled under fp16; clip through it instead",
        related=[Related(setting, "It is set up here")],
        fixes=[unsafe("clip", f"Use `{method}`", expressions.replace(call.func, method))] if name else [],
    )


def _precision(manager: Manager, *wanted: str) -> Ref | None:
    """The setting, if it may be one of these. One that the user gives as an option may be any that is offered."""
    for setting in library_objects.settings(manager.at, manager.runner.precision_keyword):
        offered = (each.keywords.get("choices") for each in constants.option_declarations(setting))
        choices = [item for each in offered if each for item in each.children()]
        options = choices or [each.value for each in sources.sources(setting)]
        if any(str(each.value) in wanted if isinstance(each, Const) else True for each in options):
            return setting
    return None


def _accumulation(event: Event, manager: Manager) -> Ref | None:
    keyword = manager.runner.accumulation_keyword
    contexts = (
        each.context for site in nesting.sites(event.at) for each in site.value.blocks() if isinstance(each, With)
    )
    if not (keyword and any(getattr(each, "name", "") == "accumulate" for each in contexts)):
        return None
    settings = library_objects.settings(manager.at, keyword)
    return next((each for each in settings if getattr(constants.constant(each), "value", None) != 1), None)


def _is_divided(event: Event) -> bool:
    made = sources.local_sources(event.subject) if event.subject else ()
    return any(isinstance(each.value, Op) and each.value.operator in ("/", "*") for each in made)


def _name_at(call: Call, manager: Manager) -> str | None:
    """How the manager is written where the call stands."""
    written, function = manager.at.value, call.function
    if not isinstance(written, Name | Attr) or written.path is None:
        return None
    if written.function is function:
        return written.text if is_available(written, call.statement) else None
    if isinstance(written, Attr):
        is_own = objects.is_self(written.base) and function.owner is written.function.owner
        is_spelled_alike = any(each.name == written.base.text for each in function.body.params[:1])
        return written.text if is_own and is_spelled_alike else None
    params = (each for each in function.body.params if objects.may_be_same(each, manager.at))
    if param := next((each for each in params if len(function.body.bindings_of(each.name)) == 1), None):
        return param.name
    scopes = {each.function for each in (*filter(None, written.definitions), *outer_definitions(written))}
    return written.name if scopes == {function.parent} and not function.body.bindings_of(written.name) else None


def _managed_backward(call: Call, manager: str) -> Fix | None:
    loss: Value | None = call.receiver
    if loss is None or callee_name(call) or call.args or call.has_unpacking:
        return None
    options = "".join(f", {keyword}={each.text}" for keyword, each in call.keywords.items())
    kept, whole = expressions.with_parentheses(loss), call.place
    ending = expressions.replace(whole._replace(start=kept.end), f"{options})")
    opening = expressions.insert_before(kept, f"{manager}.backward(")
    return unsafe("backward", f"Use `{manager}.backward`", opening, ending)
