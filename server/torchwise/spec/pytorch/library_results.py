"""What the functions and objects of other libraries give back, where that is a tensor or hands one on."""

from __future__ import annotations

#: Yield the elements of their first argument.
PROGRESS_BARS = frozenset({"tqdm.tqdm", "tqdm.tqdm_notebook", "tqdm.tqdm.tqdm", "rich.progress.track"})
#: Runs the transforms of its list in turn.
COMPOSE = "Compose"


def keeps_tensor(dotted: str) -> bool:
    """Given a tensor first, it returns one."""
    return dotted.startswith("einops.") and not dotted.startswith("einops.layers") and not dotted.endswith(".pack")


def is_transform(dotted: str) -> bool:
    return dotted.startswith("torchvision.transforms.")


def is_tensor_transform(dotted: str) -> bool:
    return is_transform(dotted) and dotted.endswith((".ToTensor", ".PILToTensor", ".Normalize"))


def gives_encodings(dotted: str) -> bool:
    """Of the classes that make neither Modules nor tensors: calling an instance gives no tensor either."""
    return dotted.startswith("transformers.")
