from __future__ import annotations

from collections.abc import Iterator

from torchwise.fixes import expressions
from torchwise.fixes.fix import Fix, unsafe
from torchwise.fixes.training import is_available
from torchwise.flow.autograd import grad_mode
from torchwise.flow.autograd.fate import fate
from torchwise.flow.control import conditions, timeline
from torchwise.flow.ir.inquiry import Ref
from torchwise.flow.ir.values import Attr, Binding, Call, Name, Store, Value
from torchwise.flow.models import trainable, wrappings
from torchwise.flow.models.wrappings import Wrapping
from torchwise.flow.resolve import kinds, objects, roles
from torchwise.flow.resolve.library_objects import api_name
from torchwise.flow.resolve.names import callee_name, outer_definitions
from torchwise.flow.resolve.uses import Use
from torchwise.flow.training import model_runs
from torchwise.rules.rule import Finding, Related, Severity, quote, rule
from torchwise.spec import frameworks as spec
from torchwise.spec.pytorch.bystanders import is_bystander

#: Code that names one of these beside `grad` may share the gradients by hand.
_BY_HAND = ("all_reduce", "reducer")


@rule(Severity.WARNING, on=spec.SYNCING_NAMES, fixes=["wrapper"])
def wrapper_bypassed(call: Call) -> Iterator[Finding]:
    """A model is wrapped for distributed training, and then trained without its wrapper.

    ## Why it matters
    `DistributedDataParallel` and FSDP share gradients only for a pass that went through the wrapper's own call. So it
    is with what Accelerate's `prepare` and Fabric's `setup` return. If training calls the bare model, or a method of
    `.module`, every rank trains a model of its own on a part of the data, and nothing warns you.

    ## Example
    ```python
    model = nn.Linear(8, 1)
    parallel = nn.parallel.DistributedDataParallel(model)
    F.mse_loss(model(x), y).backward()
    ```

    ## Instead
    ```python
    model = nn.Linear(8, 1)
    parallel = nn.parallel.DistributedDataParallel(model)
    F.mse_loss(parallel(x), y).backward()
    ```

    ## Fix
    Calls the wrapper, where it is at hand. A method other than `forward` gets no fix: call it from `forward`.

    ## When to ignore
    When you average the gradients or the weights yourself. The bare model is right for evaluating and saving, and is
    not reported there.
    """
    if not spec.syncs_gradients(api_name(call)) or roles.is_test(call.function):
        return
    for wrapping in wrappings.wrappings(Ref(call)):
        if not (callee_name(call) or kinds.is_module(wrapping.inner)):
            continue
        ways = wrappings.Ways(wrapping, is_parallel=True)
        if ways.escapes or any(map(_may_train, ways.through)):
            continue
        passes = (each for use in ways.past if (each := wrappings.running_call(use)) and _trains(each, wrapping))
        bare = next(passes, None)
        if bare is None or _shares_by_hand(call, bare.value):
            continue
        is_here = bare.value.function.module is call.function.module
        yield Finding(
            bare if is_here else call,
            f"{quote(bare)} trains the model without its wrapper, so the ranks never share their gradients",
            related=[Related(call, "The model is wrapped here"), Related(bare, "The bare model is trained here")],
            fixes=[_through_wrapper(bare, wrapping)],
        )


def _trains(run: Ref, wrapping: Wrapping) -> bool:
    call = run.value
    assert isinstance(call, Call)
    if call.is_discarded or not call.arguments or objects.unwrapped(run) or timeline.is_before(run, wrapping.call):
        return False
    is_own_method = call.receiver is not None and objects.is_self(call.receiver) and roles.module_class(call.function)
    if is_own_method and objects.may_be_same(run.at(call.receiver or call), wrapping.inner):
        return False  # the model's own code, which runs inside the wrapper
    if not (_is_whole_model(run, call, wrapping) or model_runs.passes(run)) or not conditions.may_run(run):
        return False
    if grad_mode.grad_mode(run).mode is grad_mode.Mode.OFF or fate(run).backward is None:
        return False
    return trainable.weights(wrapping.inner) is not trainable.Weights.NONE


def _is_whole_model(run: Ref, call: Call, wrapping: Wrapping) -> bool:
    return call.receiver is None or call.name == "forward" or objects.may_be_same(run.at(call.func), wrapping.inner)


def _may_train(use: Use) -> bool:
    """One pass through the wrapper makes it share all the gradients of that step."""
    if call := use.passed_to:
        return not (is_bystander(callee_name(call), call.name) or call.name in spec.SYNCING_NAMES)
    run = wrappings.running_call(use)
    if run is None or (use.method_call and use.method_call.name != "forward" and not model_runs.passes(run)):
        return False
    return grad_mode.grad_mode(run).mode is not grad_mode.Mode.OFF and not fate(run).is_never_differentiated


def _shares_by_hand(*places: Value) -> bool:
    modules = dict.fromkeys(each.function.module for each in places)
    roots = (root for module in modules for word in _BY_HAND for root in module.mentioning(word))
    return any(root.mentions("grad") or (root.mentions("data") and root.mentions("parameters")) for root in roots)


def _through_wrapper(run: Ref, wrapping: Wrapping) -> Fix | None:
    call, holder = run.value, wrapping.outer.value.parent
    assert isinstance(call, Call)
    model = call.receiver if call.name == "forward" and call.receiver else call.func
    if not objects.may_be_same(run.at(model), wrapping.inner):
        return None
    if isinstance(model, Attr) and model.name == "module" and not objects.is_self(model.base):
        return unsafe("wrapper", f"Call {quote(model.base)}", expressions.keep_only(call.func, model.base))
    if not (isinstance(holder, Binding | Store) and holder.path and _is_at_hand(holder, model)):
        return None
    return unsafe("wrapper", f"Call `{holder.path}`", expressions.replace(call.func, holder.path))


def _is_at_hand(holder: Binding | Store, model: Value) -> bool:
    if conditions.extra_guards(holder, model):
        return False
    if isinstance(holder, Store):
        target, owner = holder.target, holder.function.owner
        is_own = isinstance(target, Attr) and objects.is_self(target.base) and owner is model.function.owner
        return is_own and isinstance(model, Attr) and model.base.text == target.base.text
    if len(holder.function.body.bindings_of(holder.name)) > 1:
        return False
    if holder.function is model.function:
        return holder.order < model.order and is_available(model, model.statement)
    if not isinstance(model, Name) or model.function.body.bindings_of(holder.name):
        return False
    return any(each.function is holder.function for each in outer_definitions(model))
