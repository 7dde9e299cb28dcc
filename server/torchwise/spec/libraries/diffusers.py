"""Hugging Face diffusers."""

from torchwise.spec.library import Library

LIBRARY = Library(
    layers=[r"diffusers\.models\.(?:\w+\.)+[A-Z]\w*(?:Layer|Block\w*|Attention|MLP)"],
    start_in_eval_mode=[r"diffusers\.[\w.]+\.from_pretrained"],
)
