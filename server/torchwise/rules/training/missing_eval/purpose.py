"""Whether a pass is there to judge or use the model, or serves something that train mode suits."""

from __future__ import annotations

from torchwise.flow.autograd.fate import fate
from torchwise.flow.autograd.grad_mode import local_grad_mode
from torchwise.flow.control import conditions, nesting, timeline
from torchwise.flow.ir.inquiry import Ref
from torchwise.flow.ir.values import Binding, Call, Const, Delete, Param, Part, Read, Value
from torchwise.flow.resolve import constants, sources, uses
from torchwise.flow.resolve.names import callee_name
from torchwise.flow.training import events, loaders, model_runs
from torchwise.flow.training.events import Action
from torchwise.flow.training.model_runs import Run
from torchwise.flow.training.watch import Gradients

_NOISE = frozenset({"torch.randn", "torch.randn_like", "torch.normal", "numpy.random.normal", "numpy.random.randn"})
_SHOW_IMAGES = ("save_image", "make_grid", "imshow")
_SUMMARISE_REPEATS = ("stack", "std", "var", "time", "perf_counter", "Event")


def evaluates(run: Run) -> bool:
    return _is_in_other_phase(run.site) or model_runs.is_evaluation(run.forward)


def is_plainly_training(call: Ref) -> bool:
    """Its own function backpropagates the result, which spares the search for callers."""
    is_possible = call.value.function.mentions("backward") and not local_grad_mode(call)
    backward = fate(call).backward if is_possible else None
    if backward is None or backward.value.function is not call.value.function:
        return False
    # A function that training and validation share is told by its callers which it is.
    tests = (nesting.test_of(each) for each in conditions.extra_guards(backward, call))
    return not any(isinstance(part.value, Param) for test in tests for part in nesting.ingredients(test))


def suits_train_mode(run: Run) -> bool:
    is_sampled = run.forward == run.site and _is_sampled_repeatedly(run.site)
    if is_sampled or _shows_generated_images(run.site):
        return True
    return _is_part_of_training_step(run.site) or _previews_gradient_pass(run.site)


def is_never_read(call: Call) -> bool:
    """The output is only deleted or overwritten, so the mode changes no result."""
    found = uses.follow(call)
    unread = (isinstance(use.consumer, Delete) or _is_unread_part(use.consumer) for use in found.uses)
    return not found.escapes and all(unread) and isinstance(call.statement.values[-1], Binding)


def _is_unread_part(consumer: Value) -> bool:
    holder = consumer.parent if isinstance(consumer, Part) else None
    return isinstance(holder, Binding) and all(isinstance(each.parent, Delete) for each in holder.reads)


def _previews_gradient_pass(site: Ref) -> bool:
    """A loop with no optimizer, such as an attack's, also differentiates the very same pass."""
    call, loops = site.value, site.value.loops()
    if not (loops and call.function.mentions("backward")) or events.events_in(site.at(loops[0]), Action.STEP):
        return False
    twins = (each for each in loops[0].contents() if each is not call and constants.is_same_expression(each, call))
    return any(fate(site.at(each)).backward for each in twins if each.block is call.block)


def _is_in_other_phase(site: Ref) -> bool:
    """One loop serves training and validation, and turns autograd off for the latter."""
    switch = local_grad_mode(site)
    origin = switch.origin if switch else None
    if not (isinstance(origin, Call) and callee_name(origin) == "torch.set_grad_enabled" and origin.args):
        return False
    compared = [each for each in origin.args[0].children() if isinstance(each, Read)]
    phases = [each.value for read in compared for each in sources.local_sources(site.at(read))]
    return len(phases) > 1 and all(isinstance(each, Const) for each in phases) and bool(site.value.loops())


def _is_part_of_training_step(site: Ref) -> bool:
    """It runs with every training batch, or looks at that batch, or stands between the parts of a step."""
    around = nesting.loops_around(site)
    # A `while` loop that takes no new batch retries the step.
    is_retry = around[1:] and loaders.iterated(around[0]) is None and events.trains(around[0])
    loop = around[1] if is_retry and loaders.takes_batch(site, around[1]) else next(iter(around), None)
    if loop is None or _is_in_other_phase(site):
        return False
    is_on_batches = loaders.runs_over_batches(loop) and events.trains(loop)
    if is_on_batches and (loaders.takes_batch(site, loop) or _runs_with_each_batch(site, loop)):
        return True
    gradients = Gradients()
    opening = gradients.last(site, Action.CLEAR, Action.BACKWARD, Action.STEP, first_turn=True)
    steps = gradients.next(site, Action.CLEAR, Action.STEP).of(Action.STEP)
    is_open = any(nesting.loops_around(each.at)[:1] == [loop] for each in opening.only(Action.CLEAR, Action.BACKWARD))
    return is_open and any(timeline.is_before(site, each.at) for each in steps)


def _runs_with_each_batch(site: Ref, loop: Ref) -> bool:
    if any(nesting.is_inside(site, each) or nesting.is_periodic(each) for each in conditions.extra_guards(site, loop)):
        return False
    backwards = (each.at for each in events.events_in(loop, Action.BACKWARD))
    return any(nesting.loops_around(each)[0] == loop and loaders.takes_batch(each, loop) for each in backwards)


def _is_sampled_repeatedly(site: Ref) -> bool:
    """The same input is run again and again, to sample its dropout or to time it."""
    call, loops = site.value, site.value.loops()
    if (
        not loops
        or loaders.runs_over_batches(site.at(loops[0]))
        or not any(map(call.function.mentions, _SUMMARISE_REPEATS))
    ):
        return False
    reads = [each for each in call.walk() if isinstance(each, Read)]
    varies = any(each and loops[0].holds(each) for read in reads for each in (*read.definitions, *read.carried))
    return not varies and not events.trains(site.at(loops[0]))


def _shows_generated_images(site: Ref) -> bool:
    """A GAN's samples are commonly drawn in train mode, in which its generator has always run."""
    module = site.value.function.module
    if not any(map(module.mentioning, _SHOW_IMAGES)):
        return False
    clears = (call for root in module.mentioning("zero_grad") for call in root.body.calls if call.name == "zero_grad")
    is_adversarial = len({getattr(call.receiver, "path", None) for call in clears}) > 1
    is_saved = is_adversarial and site.value.function.mentions("save_image")
    return is_saved or any(callee_name(each) in _NOISE for each in nesting.inputs(site))
