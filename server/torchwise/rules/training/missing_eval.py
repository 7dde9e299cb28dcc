from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import libcst as cst

from torchwise.fixes import statements, training
from torchwise.fixes.fix import Changes, Fix, unsafe
from torchwise.flow.autograd.grad_mode import local_grad_mode
from torchwise.flow.control import nesting, paths
from torchwise.flow.ir.inquiry import Ref, fact
from torchwise.flow.ir.values import Attr, Call, Const, Definition, Element, Loop, Read, Return, Statement, Step, Value
from torchwise.flow.models import modes
from torchwise.flow.models.mode_layers import ModeLayer, possible_mode_layer
from torchwise.flow.models.modes import Mode, ModuleMode
from torchwise.flow.resolve import attributes, callers, classes, constants, objects, roles, sources
from torchwise.flow.resolve.names import callee_name
from torchwise.flow.training import events, model_runs
from torchwise.flow.training.model_runs import Pass
from torchwise.rules.rule import Finding, Related, Severity, quote, rule
from torchwise.spec.pytorch import modes as spec

#: A unit that evaluates a model turns autograd off, or takes numbers out of the result.
_WORDS = {"no_grad", "inference_mode", "set_grad_enabled", "volatile", "load_state_dict", "item", "numpy", "cpu"}
_WORDS |= {"data", "detach", "tolist", "argmax", "max", "topk", "softmax", "sigmoid", "generate", "predict"}
_WORDS |= {"cross_entropy", "nll_loss", "mse_loss"}
_NOISE = frozenset({"torch.randn", "torch.randn_like", "torch.normal", "numpy.random.normal", "numpy.random.randn"})
_SHOW_IMAGES = ("save_image", "make_grid", "imshow")
_SUMMARISE_REPEATS = ("stack", "std", "var", "time", "perf_counter", "Event")


class _Fault(NamedTuple):
    run: Pass
    setting: ModuleMode
    layer: ModeLayer


@rule(Severity.WARNING, needs=_WORDS, fixes=["eval", "eval-and-restore"])
def missing_eval(call: Call) -> Iterator[Finding]:
    """A model with dropout or batch norm is evaluated in train mode.

    ## Why it matters
    A new Module is in train mode, and loading weights or entering `no_grad` does not change that. Dropout then zeroes
    random activations, so the same input gives a different result each time. Batch norm uses the statistics of the
    batch, and mixes the evaluation data into its running statistics, which end up in the checkpoint.

    ## Example
    ```python
    model = nn.Sequential(nn.Linear(8, 8), nn.Dropout(), nn.Linear(8, 2))
    model.load_state_dict(torch.load("weights.pt"))
    with torch.no_grad():
        print(model(x).argmax(1))
    ```

    ## Instead
    ```python
    model = nn.Sequential(nn.Linear(8, 8), nn.Dropout(), nn.Linear(8, 2))
    model.load_state_dict(torch.load("weights.pt"))
    model.eval()
    with torch.no_grad():
        print(model(x).argmax(1))
    ```

    ## Fix
    Inserts `eval()`. If training can follow with no `train()` in between, it adds that call too.

    ## When to ignore
    For Monte Carlo dropout or test-time adaptation. Calling `train()` after the last training step says that you mean
    it, and silences the rule.
    """
    fault = _fault(call)
    if fault is None or any(_fault(each) for each in _neighbours(call) if each.order < call.order):
        return
    model, origin = model_runs.model_of(call), fault.setting.origin
    cause = "Train mode is set here" if fault.setting.is_explicit else "A new Module starts in train mode"
    yield Finding(
        call,
        f"{quote(model)} is evaluated in train mode, so {_layers(fault.layer)} acts as in training; call `eval()`",
        related=[Related(origin, cause), Related(fault.layer.origin, f"It has {fault.layer.what}")],
        fixes=[_fix(call, model, fault)],
    )


def _layers(layer: ModeLayer) -> str:
    return f"its {layer.what}" if layer.origin else f"any {layer.what} in it"


@fact(on_cycle=None)
def _fault(ref: Ref) -> _Fault | None:
    is_lookup = isinstance(call := ref.value, Call) and all(isinstance(each, Const) for each in call.arguments)
    if (
        is_lookup
        or not model_runs.is_outer_call(ref.value)
        or _is_plainly_training(ref)
        or not model_runs.depends_on_mode(ref)
    ):
        return None
    found = (_judged(run, context) for context in modes.contexts(ref) for run in model_runs.passes(context))
    return next(filter(None, found), None)


def _is_plainly_training(ref: Ref) -> bool:
    """Spares the search for callers where the function itself backpropagates the result."""
    return model_runs.is_differentiated_here(ref) and not _is_in_other_phase(ref)


def _judged(run: Pass, site: Ref) -> _Fault | None:
    layer = possible_mode_layer(run.module)
    if layer is None or not (_is_in_other_phase(site) or model_runs.is_evaluation(run.forward)):
        return None
    settings = [each for each in modes.last_settings(run.module) if not _is_other_kind_of_model(each, run)]
    known = [each for each in settings if each.origin]
    if not known and (left := _left_by_other_method(run, site)):
        return _Fault(run, left, layer)
    if not known or any(each.mode is not Mode.TRAIN for each in known):
        return None
    setting = max(known, key=lambda each: each.is_explicit)
    if (len(known) < len(settings) or layer.origin is None) and not setting.is_explicit:
        return None
    if not setting.is_explicit and setting.origin and roles.module_class(setting.origin.value.function):
        return None  # a part of a larger model, whose mode reaches it
    if roles.module_class(site.value.function) and not _is_set_by_own_class(setting):
        return None  # whoever calls the method chooses the mode, and is told there
    is_meant = (
        (_is_training_batch(site) and not _is_in_other_phase(site))
        or (run.forward == site and _is_sampled_repeatedly(site))
        or _shows_generated_images(site)
        or (_is_inside_step(site.value) and not _is_in_other_phase(site))
    )
    return _Fault(run, setting, layer) if _has_learned(run, known) and not is_meant else None


def _left_by_other_method(run: Pass, site: Ref) -> ModuleMode | None:
    """Its class calls `train()` on the model, and `eval()` before its other evaluations, but not before this one."""
    model, call = run.module.value, site.value
    function, owner = call.function, call.function.owner
    if not (owner and run.forward == site and isinstance(model, Attr) and objects.is_self(model.base)):
        return None
    if site.frame or function.mentions("eval") or function.mentions("train") or not local_grad_mode(site):
        return None
    if not any(_iterates_data(each) and _takes_element(site, each) for each in call.loops()):
        return None
    is_driven = set(classes.library_bases(owner)) - {"object"}
    if is_driven or any(each.function.mentions("eval") for each in callers.callers(function).possible):
        return None
    uses = (getattr(read.parent, "parent", None) for read in attributes.self_reads([owner], model.name))
    switches = {each.name: each for each in uses if isinstance(each, Call) and modes.is_switch(each)}
    return ModuleMode(Mode.TRAIN, Ref(switches["train"])) if len(switches) == 2 else None


def _is_other_kind_of_model(setting: ModuleMode, run: Pass) -> bool:
    """On this path the program gets its model in another way, such as `torch.load`, which excuses no other path."""
    made = [each.value for each in objects.objects(run.module)]
    return setting.mode is not Mode.TRAIN and setting.origin is not None and setting.origin.value in made


def _is_set_by_own_class(setting: ModuleMode) -> bool:
    return (
        setting.origin is not None and setting.is_explicit and bool(roles.module_class(setting.origin.value.function))
    )


def _is_in_other_phase(site: Ref) -> bool:
    """One loop serves training and validation, and turns autograd off for the latter."""
    switch = local_grad_mode(site)
    origin = switch.origin if switch else None
    if not (isinstance(origin, Call) and callee_name(origin) == "torch.set_grad_enabled" and origin.args):
        return False
    compared = [each for each in origin.args[0].children() if isinstance(each, Read)]
    phases = [each.value for read in compared for each in sources.local_sources(site.at(read))]
    return len(phases) > 1 and all(isinstance(each, Const) for each in phases) and bool(site.value.loops())


def _has_learned(run: Pass, settings: list[ModuleMode]) -> bool:
    """It was trained or given weights, and nobody asked for train mode since. A new network's output means nothing."""
    origins = [each.origin for each in settings if each.origin]
    switches = {each.value for each in origins if modes.is_switch(each.value)}
    makers = [each.value for each in origins if isinstance(each.value, Call) and each.value not in switches]
    starts = {*switches, *(each for each in makers if each.function is run.forward.value.function)}
    found = paths.look_back(run.forward, lambda step: step.value in starts or _teaches(step))
    if any(hit.value not in starts for hit in found.hits):
        return True
    is_loaded = not found.hits and found.reaches_unseen and any(map(_is_loaded_where_made, makers))
    return is_loaded or any(map(_is_pretrained, makers))


def _teaches(step: Ref) -> bool:
    return isinstance(step.value, Call) and (step.value.name == "load_state_dict" or model_runs.is_training(step))


def _is_loaded_where_made(maker: Call) -> bool:
    return any(call.name == "load_state_dict" for call in maker.function.body.calls)


def _is_pretrained(maker: Call) -> bool:
    name = callee_name(maker)
    wanted = maker.keywords.get("pretrained") or maker.keywords.get("weights")
    return bool(name) and (constants.truth(wanted) is not False if wanted else spec.is_always_pretrained(name))


def _is_training_batch(site: Ref) -> bool:
    """It looks at the batch that is being trained on, for a running metric."""
    loops = [loop for loop in nesting.loops_around(site)[:1] if _iterates_data(loop.value) and events.trains(loop)]
    return any(_takes_element(site, loop.value) for loop in loops)


def _iterates_data(loop: Value) -> bool:
    return isinstance(loop, Loop) and loop.iterable is not None and callee_name(loop.iterable) != "range"


def _takes_element(site: Ref, loop: Value) -> bool:
    iterated = list(loop.iterable.walk()) if isinstance(loop, Loop) and loop.iterable else []
    return any(isinstance(each.value, Element) and each.value.base in iterated for each in model_runs.inputs(site))


def _is_sampled_repeatedly(site: Ref) -> bool:
    """The same input is run again and again, to sample its dropout or to time it."""
    call, loops = site.value, site.value.loops()
    if not loops or _iterates_data(loops[0]) or not any(map(call.function.mentions, _SUMMARISE_REPEATS)):
        return False
    reads = [each for each in call.walk() if isinstance(each, Read)]
    varies = any(each and loops[0].holds(each) for read in reads for each in (*read.definitions, *read.carried))
    return not varies and not events.trains(site.at(loops[0]))


def _shows_generated_images(site: Ref) -> bool:
    """A GAN's samples are commonly drawn in train mode, in which its generator has always run."""
    module = site.value.function.module
    if not any(module.mentioning(word) for word in _SHOW_IMAGES):
        return False
    if any(callee_name(each) in _NOISE for each in model_runs.inputs(site)):
        return True
    clears = (call for root in module.mentioning("zero_grad") for call in root.body.calls if call.name == "zero_grad")
    is_adversarial = len({getattr(call.receiver, "path", None) for call in clears}) > 1
    return is_adversarial and site.value.function.mentions("save_image")


def _is_inside_step(call: Value) -> bool:
    """It stands between `zero_grad()` or `backward()` and the `step()` that applies those gradients."""
    loops = call.loops()
    around = [each for each in loops[-1].contents() if isinstance(each, Call)] if loops else []
    marks = [each for each in around if each.name in ("zero_grad", "backward", "step")]
    before = [each for each in marks if each.order < call.order]
    following = next((each for each in marks[len(before) :] if each.name != "backward"), None)
    is_open = bool(before) and before[-1].loops() == loops
    return is_open and before[-1].name != "step" and following is not None and following.name == "step"


def _neighbours(call: Call) -> list[Call]:
    """The calls of the same model in this function, with no training or change of mode between them and this one."""
    path = getattr(model_runs.model_of(call), "path", None)
    steps = call.function.body.calls
    at = steps.index(call)
    found = [call]
    for side in (reversed(steps[:at]), steps[at + 1 :]):
        for other in side:
            is_same = path is not None and getattr(model_runs.model_of(other), "path", None) == path
            if _trains(other) or (is_same and modes.is_switch(other)):
                break
            found += [other] if is_same and model_runs.may_run_model(other) else []
    return found


def _trains(value: Value) -> bool:
    return isinstance(value, Step) and any(map(model_runs.is_training, model_runs.steps_from(Ref(value))))


def _fix(call: Call, model: Value, fault: _Fault) -> Fix | None:
    runs = [run for context in modes.contexts(Ref(call)) for run in model_runs.passes(context)]
    if not (isinstance(model, Read) and model.path and all(model_runs.is_evaluation(run.forward) for run in runs)):
        return None
    first = _outermost(call, model)
    switch = training.switch_mode(model, "eval", first)
    if not _training_follows(fault.run):
        return unsafe("eval", f"Call `{model.text}.eval()` first", switch)
    later = (each for other in _neighbours(call) for each in other.statement.lineage())
    last = max((each for each in later if each.siblings is first.siblings), key=first.siblings.index)
    title = f"Call `{model.text}.eval()` first, and `train()` afterwards"
    return unsafe("eval-and-restore", title, switch, _restore(first, last, f"{model.text}.train()"))


def _outermost(call: Call, model: Read) -> Statement:
    """The widest loop or `with` around the call that does nothing but evaluate."""
    statement = call.statement
    made = [each for read in model.walk() if isinstance(read, Read) for each in read.definitions if each]
    while statement.parent and isinstance(statement.parent.node, cst.For | cst.While | cst.With):
        inside = statement.parent.walk()
        if any(
            _trains(each) or modes.is_switch(each) or (isinstance(each, Definition) and each in made) for each in inside
        ):
            break
        statement = statement.parent
    return statement


def _training_follows(run: Pass) -> bool:
    def switches(step: Ref) -> bool:
        return modes.is_switch(step.value) and bool(modes.settings_by((step, run.module)))

    found = paths.look_ahead(run.forward, lambda step: switches(step) or model_runs.is_training(step))
    return not all(map(switches, found.hits))


def _restore(first: Statement, last: Statement, text: str) -> Changes:
    region = first.siblings[first.siblings.index(first) : first.siblings.index(last) + 1]
    if not any(isinstance(each, Return) for statement in region for each in statement.walk()):
        return statements.insert_below(last, text)
    opening = statements.wrap_in_block(first, last, "try:")
    closing = statements.insert_below(last, f"finally:\n{statements.indent_step(last)}{text}")
    return opening and closing and [*opening, *closing]
