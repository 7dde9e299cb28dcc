from __future__ import annotations

from collections.abc import Iterator, Sequence

from torchwise.flow.autograd.fate import fate
from torchwise.flow.control import conditions, nesting, timeline
from torchwise.flow.ir.inquiry import Ref
from torchwise.flow.ir.values import Call, Element, Item, Store, Value, With
from torchwise.flow.models import wrappings
from torchwise.flow.models.wrappings import Ways, Wrapping
from torchwise.flow.resolve import objects, roles, sources
from torchwise.flow.resolve.names import callee_name
from torchwise.flow.resolve.uses import Use
from torchwise.rules.rule import Finding, Related, Severity, quote, rule
from torchwise.spec import frameworks as spec
from torchwise.spec.libraries.peft import REFERENCE_KEYWORDS, REFERENCE_TRAINERS, RUNNING_METHODS, SWITCHING_METHODS


@rule(Severity.WARNING, on=spec.INJECTOR_NAMES)
def adapter_misuse(call: Call) -> Iterator[Finding]:
    """A model gets PEFT adapters twice, or is used as the unchanged base after it got them.

    ## Why it matters
    `get_peft_model` and `PeftModel.from_pretrained` put the adapters into the model that they are given, in place.
    The "base" is the tuned model from then on, so a comparison of the two shows no difference, and a reference model
    follows the one in training. If the model is wrapped a second time, the names of its weights change, and a saved
    adapter is not loaded. There is at most a warning.

    ## Example
    ```python
    from peft import PeftModel

    base = torch.load("base.pt")
    tuned = PeftModel.from_pretrained(base, "adapter")
    print(tuned(tokens).logits - base(tokens).logits)
    ```

    ## Instead
    ```python
    from peft import PeftModel

    base = torch.load("base.pt")
    tuned = PeftModel.from_pretrained(base, "adapter")
    after = tuned(tokens).logits
    with tuned.disable_adapter():
        print(after - tuned(tokens).logits)
    ```

    ## When to ignore
    When you stack adapters on purpose. `load_adapter` and `add_adapter` do that on one wrapper.
    """
    if not _injects(call) or roles.is_test(call.function):
        return
    for wrapping in wrappings.wrappings(Ref(call)):
        ways = Ways(wrapping, is_parallel=False)
        methods = ((use, use.method_call) for use in (*ways.through, *ways.past))
        removals = [use.ref.at(each) for use, each in methods if each and each.name in spec.REMOVER_NAMES]
        found = _wrapped_again(wrapping, ways, removals) or _base_used(wrapping, ways, removals)
        if found:
            place, message = found
            is_here = place.value.function.module is call.function.module
            notes = [Related(call, "It gets its adapters here"), Related(place, "It is used here")]
            yield Finding(place if is_here else call, message, related=notes)


def _injects(value: Value) -> bool:
    return isinstance(value, Call) and spec.injects_adapter(callee_name(value)) and "mixed" not in value.keywords


def _wrapped_again(wrapping: Wrapping, ways: Ways, removals: Sequence[Ref]) -> tuple[Ref, str] | None:
    for use in (*ways.through, *ways.past):
        again = use.passed_to
        if again is None or use.wrapping or not _injects(again) or again.argument(0, "model") is not use.ref.value:
            continue
        second = use.ref.at(again)
        if again is wrapping.call.value:
            is_later = not removals and use not in ways.through and _repeats_on_one_model(wrapping)
        else:
            is_later = _follows(second, wrapping, removals) or (use in ways.through and _is_only(use, wrapping))
        if is_later and not _is_tested(again) and conditions.run_together(wrapping.call, second):
            return (
                second,
                f"{quote(use.ref)} already has adapters, so wrapping it again does not start from the base model",
            )
    return None


def _is_only(use: Use, wrapping: Wrapping) -> bool:
    """Apart from the result of this very use, which may be stored back."""
    return {each.value for each in objects.objects(use.ref)} - {use.consumer} == {wrapping.call.value}


def _repeats_on_one_model(wrapping: Wrapping) -> bool:
    made = objects.objects(wrapping.inner)
    if len(made) != 1 or any(isinstance(each.value, Element | Item) for each in sources.trail(wrapping.inner)):
        return False  # each turn may take another model
    return any(
        getattr(loop, "repeats", False)
        and all(isinstance(each.value, Call) and not nesting.is_inside(each, Ref(loop)) for each in made)
        for loop in wrapping.call.value.loops()[:1]
    )


def _is_tested(call: Call) -> bool:
    """Its function asks whether the model has adapters."""
    tests = (part for guard in call.guards() for part in guard.test.walk())
    return any(callee_name(each) in ("isinstance", "hasattr") for each in tests)


def _base_used(wrapping: Wrapping, ways: Ways, removals: Sequence[Ref]) -> tuple[Ref, str] | None:
    """Running the base is a fault only beside the wrapper, where the two are meant to differ."""
    if not any(_run(use) or (use.passed_to and _is_keyword(use, ("model",))) or _is_first(use) for use in ways.through):
        return None
    for use in ways.past:
        place = use.ref.at(use.consumer) if _is_reference(use) else _run(use)
        if place is None or not _follows(place, wrapping, removals) or _is_switched(place):
            continue
        is_compared = _is_reference(use) or any(
            _is_beside(place, each) for each in filter(None, map(_run, ways.through))
        )
        if is_compared and not (_run(use) and fate(place).backward):
            outermost = _site_beside(place, wrapping)
            return (
                outermost,
                f"{quote(wrapping.inner)} got the adapters in place, so {quote(outermost)} runs the tuned model, "
                "not the base; wrap a copy, or use `disable_adapter()`",
            )
    return None


def _site_beside(place: Ref, wrapping: Wrapping) -> Ref:
    return nesting.site_beside(place, wrapping.call) or place


def _is_beside(first: Ref, second: Ref) -> bool:
    return first.value.function is second.value.function and conditions.run_together(first, second)


def _run(use: Use) -> Ref | None:
    is_other = use.method_call and use.method_call.name not in RUNNING_METHODS
    return None if is_other else wrappings.running_call(use)


def _is_keyword(use: Use, keywords: Sequence[str]) -> bool:
    call = use.passed_to
    return call is not None and any(call.keywords.get(each) is use.ref.value for each in keywords)


def _is_reference(use: Use) -> bool:
    call = use.passed_to
    is_second = call is not None and callee_name(call) in REFERENCE_TRAINERS and call.argument(1) is use.ref.value
    return is_second or _is_keyword(use, REFERENCE_KEYWORDS)


def _is_first(use: Use) -> bool:
    return use.passed_to is not None and use.passed_to.argument(0) is use.ref.value


def _follows(place: Ref, wrapping: Wrapping, removals: Sequence[Ref]) -> bool:
    start = wrapping.call
    if timeline.is_related(start, place):
        is_removed = any(not timeline.is_before(place, each) for each in removals)
        return timeline.is_before(start, place) and not is_removed
    is_kept = start.value.function.name == "__init__" and isinstance(start.value.parent, Store)
    return is_kept and not removals and place.value.function.owner is start.value.function.owner


def _is_switched(place: Ref) -> bool:
    """The code turns adapters off, so it knows that both names are one model."""
    sites = [site.value for site in nesting.sites(place)]
    contexts = (each.context for site in sites for each in site.blocks() if isinstance(each, With))
    return any(getattr(each, "name", "") in SWITCHING_METHODS for each in contexts) or any(
        site.function.mentions(word) for site in sites for word in SWITCHING_METHODS[1:]
    )
