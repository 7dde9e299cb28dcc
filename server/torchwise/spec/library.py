"""The form in which a library is declared. A pattern matches the whole of a qualified name."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

DROPOUT, BATCH_NORM = "dropout", "batch norm"


class Rate(NamedTuple):
    """Where a layer or function takes its dropout rate, and whether it drops anything without one."""

    position: int | None
    keyword: str
    is_on_by_default: bool


class Hook(NamedTuple):
    """A method that the library calls on the user's class."""

    has_autograd: bool
    #: It runs the Module, as `forward` does.
    is_step: bool = True


@dataclass(frozen=True)
class Library:
    #: Patterns for the start of a name, each with the spelling that the other patterns expect.
    respellings: Mapping[str, str] = field(default_factory=dict)

    # What a call returns: patterns.
    modules: Sequence[str] = ()
    tensors: Sequence[str] = ()
    optimizers: Sequence[str] = ()
    schedulers: Sequence[str] = ()
    #: Known to be none of the above.
    plain_objects: Sequence[str] = ()
    #: Building blocks that have weights.
    layers: Sequence[str] = ()
    #: Functions whose result is computed from their first argument by torch's own operations.
    rearrangers: Sequence[str] = ()

    # What its models are like: patterns.
    #: Every instance has these layers, whose behaviour depends on the mode.
    mode_layers: Mapping[str, str] = field(default_factory=dict)
    dropout_rates: Mapping[str, Rate] = field(default_factory=dict)
    #: Their first argument names the architecture.
    builders_by_name: Sequence[str] = ()
    start_in_eval_mode: Sequence[str] = ()

    # The events that its objects' methods stand for: last names.
    #: Return their arguments, ready to use.
    preparing_methods: Sequence[str] = ()
    clipping_methods: Sequence[str] = ()
    #: Leave the mode and the gradients of what they are given as they were.
    bystander_methods: Sequence[str] = ()
    #: Give a context that leaves the grad mode alone.
    neutral_contexts: Sequence[str] = ()
    #: Give a context that acts like `with torch.device(..)`.
    device_contexts: Sequence[str] = ()
    #: The classes whose `backward` takes the loss as an argument.
    backward_runners: Sequence[str] = ()

    # What it does for the user.
    #: The import names under which it moves data, sets modes and clears gradients.
    framework_packages: Sequence[str] = ()
    #: Patterns for the classes whose methods it calls in that way.
    framework_classes: Sequence[str] = ()
    hooks: Mapping[str, Hook] = field(default_factory=dict)
