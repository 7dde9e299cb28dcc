"""The training step: what each call does to gradients, optimizers, scalers and schedulers, and in which order."""
