"""Looks up what the libraries declare about their own objects, and about running on several processes."""

from __future__ import annotations

from torchwise.spec.libraries import declared, last_names, lookup, matcher

class_made_by = lookup(lambda each: each.classes)
MEMBERS = dict(declared(lambda each: each.members.items()))
USUAL_NAMES = dict(declared(lambda each: each.usual_names.items()))
RUNNERS = dict(declared(lambda each: each.runners.items()))
STAGES = {name: hook.stage for name, hook in declared(lambda each: each.hooks.items()) if hook.stage}

loss_of_dropping = lookup(lambda each: each.results_to_keep)
KEPT_RESULT_NAMES = last_names(lambda each: each.results_to_keep)
loads_with_dropout = matcher(lambda each: each.load_with_dropout)
lacks_dropout = matcher(lambda each: each.without_dropout)
shifts_labels = matcher(lambda each: each.shift_labels)
injects_adapter = matcher(lambda each: each.adapter_injectors)
INJECTOR_NAMES = last_names(lambda each: each.adapter_injectors)
REMOVER_NAMES = last_names(lambda each: each.adapter_removers)

collective = lookup(lambda each: each.collectives)
COLLECTIVE_NAMES = last_names(lambda each: each.collectives)
gather = lookup(lambda each: each.gathers)
GATHER_NAMES = last_names(lambda each: each.gathers)
syncs_gradients = matcher(lambda each: each.syncing_wrappers)
SYNCING_NAMES = last_names(lambda each: each.syncing_wrappers)
shards_model = matcher(lambda each: each.model_sharders)
MODEL_SHARDER_NAMES = last_names(lambda each: each.model_sharders)
loader_sharder = lookup(lambda each: each.loader_sharders)
LOADER_SHARDER_NAMES = last_names(lambda each: each.loader_sharders)
shards_dataset = matcher(lambda each: each.dataset_sharders)
runs_on_one_rank = matcher(lambda each: each.one_rank_decorators)
ONE_RANK_DECORATOR_NAMES = last_names(lambda each: each.one_rank_decorators)

RANK_NAMES = frozenset(declared(lambda each: each.rank_names))
WORLD_SIZE_NAMES = frozenset(declared(lambda each: each.world_size_names))
MAIN_RANK_NAMES = frozenset(declared(lambda each: each.main_rank_names))
DISTRIBUTED_NAMES = frozenset(declared(lambda each: each.distributed_names))
GPU_CHOOSERS = tuple(declared(lambda each: each.gpu_choosers))
#: A file that calls one of the libraries' collectives holds one of these.
PARALLEL_WORDS = ("distributed", "accelerate", "accelerator", "fabric", "lightning", "pytorch_lightning", "Trainer")
