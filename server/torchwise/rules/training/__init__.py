"""The order and completeness of a training loop."""
