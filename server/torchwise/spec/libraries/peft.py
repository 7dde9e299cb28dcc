"""Hugging Face PEFT."""

from torchwise.spec.library import Library

LIBRARY = Library(neutral_contexts=["disable_adapter"])
