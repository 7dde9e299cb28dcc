"""einops."""

from torchwise.spec.library import Library

LIBRARY = Library(rearrangers=[r"einops\.(?:einops\.)?(?:rearrange|repeat|reduce)"])
