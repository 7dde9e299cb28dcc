"""What transformers and Lightning have removed: the generated table, with what to write instead."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from torchwise.spec.libraries import declared
from torchwise.spec.releases.api_change import ApiChange, Form, Repair, Version
from torchwise.spec.tables.operations import table_rows

DISTRIBUTIONS = dict(declared(lambda each: each.distributions.items()))


class RemovedHook(NamedTuple):
    library: str
    removed: Version
    advice: str
    #: The library raises if a class has it. Any other is silently never called.
    is_refused: bool = False


def _version(text: str) -> Version:
    major, minor = text.split(".")
    return int(major), int(minor)


_ROWS = dict(table_rows("library_releases.tsv"))
NEWEST = {
    library: _version(_ROWS[name][1]) for library, names in DISTRIBUTIONS.items() for name in names if name in _ROWS
}

#: Keywords whose successor takes the same value. They count as deprecated from its arrival on.
_RENAMED = {"evaluation_strategy": "eval_strategy", "tokenizer": "processing_class", "no_cuda": "use_cpu"}
#: Likewise, where both existed from the start or the old one went at once.
_REPLACED = {
    "per_gpu_train_batch_size": "per_device_train_batch_size",
    "per_gpu_eval_batch_size": "per_device_eval_batch_size",
    "replace_sampler_ddp": "use_distributed_sampler",
    "every_n_val_epochs": "every_n_epochs",
    "period": "every_n_epochs",
}
#: When Lightning began to warn of a keyword, with its successor in place.
_DEPRECATED = dict.fromkeys(("gpus", "tpu_cores", "ipus", "num_processes"), (1, 7)) | {"resume_from_checkpoint": (1, 5)}
_ADVICE = {
    **dict.fromkeys(("gpus", "tpu_cores", "ipus", "num_processes"), "pass `accelerator=` and `devices=`"),
    **dict.fromkeys(("auto_lr_find", "auto_scale_batch_size"), "use `Tuner`"),
    **dict.fromkeys(("amp_backend", "amp_level"), "pass `precision=` alone"),
    **dict.fromkeys(("progress_bar_refresh_rate", "process_position"), "give it to `TQDMProgressBar`"),
    **dict.fromkeys(("dispatch_batches", "split_batches"), "put it into `accelerator_config`"),
    "resume_from_checkpoint": "pass `ckpt_path=` to `fit`",
    "checkpoint_callback": "pass `enable_checkpointing=`, or the callback in `callbacks=`",
    "distributed_backend": "pass `strategy=`",
    "weights_summary": "pass `enable_model_summary=`",
    "terminate_on_nan": "pass `detect_anomaly=`",
    "stochastic_weight_avg": "use the callback `StochasticWeightAveraging`",
    "reload_dataloaders_every_epoch": "pass `reload_dataloaders_every_n_epochs=`",
    "filepath": "pass `dirpath=` and `filename=`",
    "warmup_ratio": "pass the ratio as `warmup_steps=`",
    "logging_dir": "set `TENSORBOARD_LOGGING_DIR`",
    "group_by_length": 'pass `train_sampling_strategy="group_by_length"`',
    "adafactor": 'pass `optim="adafactor"`',
    "AdamW": "use `torch.optim.AdamW`, whose `eps` and `weight_decay` have other defaults",
    "AutoModelWithLMHead": "use `AutoModelForCausalLM`, `AutoModelForMaskedLM` or `AutoModelForSeq2SeqLM`",
    "AutoModelForVision2Seq": "use `AutoModelForImageTextToText`",
    **dict.fromkeys(("TextDataset", "LineByLineTextDataset"), "load the text with the `datasets` library"),
}
#: These take the keywords of their base class.
_HEIRS = {
    "transformers.TrainingArguments": ["transformers.Seq2SeqTrainingArguments"],
    "transformers.Trainer": ["transformers.Seq2SeqTrainer"],
}

_EPOCH_ENDS = {
    "training_epoch_end": "on_train_epoch_end",
    "validation_epoch_end": "on_validation_epoch_end",
    "test_epoch_end": "on_test_epoch_end",
}
_HOOK_SUCCESSORS = {
    **_EPOCH_ENDS,
    "training_step_end": "on_train_batch_end",
    "validation_step_end": "on_validation_batch_end",
    "test_step_end": "on_test_batch_end",
    "on_epoch_start": "on_train_epoch_start",
    "on_epoch_end": "on_train_epoch_end",
    "on_batch_start": "on_train_batch_start",
    "on_batch_end": "on_train_batch_end",
    "on_pretrain_routine_start": "on_fit_start",
    "on_pretrain_routine_end": "on_fit_start",
    "on_keyboard_interrupt": "on_exception",
    "on_hpc_save": "on_save_checkpoint",
    "on_hpc_load": "on_load_checkpoint",
}
#: Without these, only the progress bar looks different.
COSMETIC_HOOKS = frozenset({"get_progress_bar_dict"})
#: From this release on, Lightning refuses a training hook that takes this parameter.
OPTIMIZER_INDEX_DROPPED: Version = (2, 0)
OPTIMIZER_INDEX = "optimizer_idx"
#: From this release on, the hooks that end an epoch are given no outputs. By class, the arguments that they get.
OUTPUTS_DROPPED: Version = (1, 5)
EPOCH_END_HOOKS = frozenset(_EPOCH_ENDS.values())
EPOCH_END_ARGUMENTS = {"lightning.LightningModule": 0, "lightning.Callback": 2}


def _changes() -> Iterator[ApiChange]:
    for row, (_, gone) in _ROWS.items():
        if "." not in row or ":" in row or gone == "-":
            continue
        name, _, keyword = row.removesuffix("=)").partition("(")
        removed, library = _version(gone), name.partition(".")[0]
        advice = _ADVICE.get(keyword or name.rpartition(".")[2], "leave it out")
        change = ApiChange(name, _DEPRECATED.get(keyword, removed), advice, removed=removed, library=library)
        if successor := _RENAMED.get(keyword) or _REPLACED.get(keyword):
            since = _version(_ROWS[f"{name}({successor}=)"][0]) if keyword in _RENAMED else removed
            advice, edits = f"pass `{successor}=`", (Repair.RENAME_KEYWORD,)
            change = change._replace(deprecated=since, advice=advice, edits=edits, parameters=(successor,))
        for each in (name, *_HEIRS.get(name, ())):
            yield change._replace(name=each, form=Form.ARGUMENT, keyword=keyword) if keyword else change


def _hooks() -> Iterator[tuple[tuple[str, str], RemovedHook]]:
    for row, (_, gone) in _ROWS.items():
        owner, _, name = row.partition(":")
        if name:
            advice = f"use `{_HOOK_SUCCESSORS[name]}`" if name in _HOOK_SUCCESSORS else "move its code to another hook"
            yield (owner, name), RemovedHook(owner.partition(".")[0], _version(gone), advice, name in _EPOCH_ENDS)


CHANGES = list(_changes())
#: By class and name.
REMOVED_HOOKS = dict(_hooks())
