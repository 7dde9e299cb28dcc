"""The one table of what names suggest. A name only breaks a tie that the code leaves open, and only by whole words."""

from __future__ import annotations

import enum
import re
from functools import lru_cache

_WORD = re.compile(r"[A-Z]+s?(?![a-z])|[A-Z]?[a-z]+|\d+")


class Topic(enum.Enum):
    """An entry with a hyphen is a run of words."""

    DEVICE = "device devices cuda gpu gpus ngpu cpu mps xla tpu"
    DTYPE = "dtype type precision"
    OPTIMIZER = "optimizer optimizers optimiser optim opt"
    SCHEDULER = "scheduler schedulers sched lr-schedule"
    VERSION = "version"
    TRAINING = "train training"
    EVALUATION = "eval evaluate evaluation val valid validate validation test testing predict infer inference"
    GRADIENT = "grad grads gradient gradients"
    LOADING = "load loads restore resume"
    SHARING = "share shared sharing tie tied tying"
    SHARDING = "rank shard shards sharded world replica replicas partition chunk"
    BATCH_SIZE = "batch-size bs"
    PADDING = "pad padding"
    FREEZING = "freeze unfreeze requires-grad"
    LASTING_DROPOUT = (
        "monte-carlo mc mcdropout bayesian prenet pre-net always-on always-active always-apply always-applied "
        "always-enabled always-drop always-dropout always-use always-used time-too "
        + " ".join(
            f"{also}-{when}-{phase}"
            for also in ("also", "even")
            for when in ("at", "in", "during")
            for phase in ("test", "testing", "eval", "evaluation", "inference")
        )
    )

    def __init__(self, entries: str) -> None:
        self.entries = [f"-{entry}-" for entry in entries.split()]


@lru_cache(maxsize=8192)
def suggests(name: str, topic: Topic) -> bool:
    """`useGPU` and `gpu_id` suggest a device, but `conversion` suggests no version."""
    words = f"-{'-'.join(_WORD.findall(name)).lower()}-"
    return any(entry in words for entry in topic.entries)
