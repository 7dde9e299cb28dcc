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
    #: "training", "validation", "test" or "predict". Modules are in eval mode in all but the first.
    stage: str = ""


class Collective(NamedTuple):
    """A call that returns only once every rank has made it."""

    #: Where it takes a process group, which may hold only some ranks.
    group: int | None = None
    #: It is one only if this keyword is on.
    only_with: str = ""
    #: It is none if this keyword is on.
    unless: str = ""
    #: It is none if its object was made with this keyword off.
    made_without: str = ""
    #: It is one only for a sharded model, which it takes first.
    needs_shards: bool = False
    #: It is one from this release of its library on.
    since: tuple[int, int] | None = None


class Gather(NamedTuple):
    """A call that collects a tensor from all ranks, and drops its graph."""

    #: It fills its first argument from its second. Otherwise it returns what it makes of its first.
    fills: bool = False
    #: With this keyword on, gradients pass.
    unless: str = ""


class Runner(NamedTuple):
    """An object that runs the backward pass of a hand-written loop."""

    precision_keyword: str
    #: The precisions under which it scales the loss, and those under which it refuses a plain `backward()`.
    scaling: Sequence[str]
    refusing: Sequence[str] = ()
    #: Its `backward` divides the loss by this keyword, which is also its attribute.
    accumulation_keyword: str = ""
    #: The keyword for an object that holds that number instead, and the object's own keyword.
    accumulation_plugin: tuple[str, str] | None = None
    #: The method that unscales the gradients.
    unscaling: str = ""
    #: Its methods that take the arguments of torch's functions of the same name.
    clips_like_torch: Sequence[str] = ()


class Sharder(NamedTuple):
    """A call that gives each rank a part of the loaders that it takes."""

    #: It leaves a loader alone that has a DistributedSampler.
    respects_sampler: bool
    #: With this keyword off, it splits nothing.
    switch: str = ""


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

    # Its own classes. A method of one is then named like `accelerate.Accelerator.gather`.
    #: Patterns for the constructors, functions and methods that give an instance, each with that class.
    classes: Mapping[str, str] = field(default_factory=dict)
    #: The class of an attribute, by `class.attribute`. It holds for a hook's parameter of that name too.
    members: Mapping[str, str] = field(default_factory=dict)
    #: What an object is nearly always called. This counts only where its origin is out of sight.
    usual_names: Mapping[str, str] = field(default_factory=dict)

    # What its models are like: patterns.
    #: Every instance has these layers, whose behaviour depends on the mode.
    mode_layers: Mapping[str, str] = field(default_factory=dict)
    dropout_rates: Mapping[str, Rate] = field(default_factory=dict)
    #: Their first argument names the architecture.
    builders_by_name: Sequence[str] = ()
    start_in_eval_mode: Sequence[str] = ()
    #: Loaders of models that commonly have dropout, and the architectures and checkpoints that have none.
    load_with_dropout: Sequence[str] = ()
    without_dropout: Sequence[str] = ()
    #: Given `labels`, they compare each position with the label after it.
    shift_labels: Sequence[str] = ()
    #: Put adapters into the model that they take first, in place, and return a wrapper.
    adapter_injectors: Sequence[str] = ()
    #: Take the adapters out again.
    adapter_removers: Sequence[str] = ()
    #: Calls whose effect is in their result, each with what is lost without it.
    results_to_keep: Mapping[str, str] = field(default_factory=dict)

    # Several processes: patterns.
    #: A pattern that starts with a dot is for a method of any object.
    collectives: Mapping[str, Collective] = field(default_factory=dict)
    gathers: Mapping[str, Gather] = field(default_factory=dict)
    #: Return a wrapper whose call makes the ranks share their gradients.
    syncing_wrappers: Sequence[str] = ()
    #: Give a Module of which each rank holds a part.
    model_sharders: Sequence[str] = ()
    loader_sharders: Mapping[str, Sharder] = field(default_factory=dict)
    #: Give this rank's part of a dataset.
    dataset_sharders: Sequence[str] = ()
    #: Decorators under which a function runs on one rank.
    one_rank_decorators: Sequence[str] = ()

    # Several processes: last names of functions, attributes and settings.
    rank_names: Sequence[str] = ()
    world_size_names: Sequence[str] = ()
    #: True on the first rank alone.
    main_rank_names: Sequence[str] = ()
    #: True wherever several processes run.
    distributed_names: Sequence[str] = ()
    #: Choose the GPU that a bare "cuda" means.
    gpu_choosers: Sequence[str] = ()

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
    #: By class.
    runners: Mapping[str, Runner] = field(default_factory=dict)

    # What it does for the user.
    #: The import names under which it moves data, sets modes and clears gradients.
    framework_packages: Sequence[str] = ()
    #: Patterns for the classes whose methods it calls in that way.
    framework_classes: Sequence[str] = ()
    hooks: Mapping[str, Hook] = field(default_factory=dict)
    #: The distributions whose version dates its changes, by the package name that respellings lead to.
    distributions: Mapping[str, Sequence[str]] = field(default_factory=dict)
