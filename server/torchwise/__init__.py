"""A language server and command line that find PyTorch pitfalls."""

__version__ = "0.1.0"
