"""Hugging Face Accelerate."""

from torchwise.spec.library import Library

LIBRARY = Library(
    preparing_methods=["prepare", "prepare_model", "unwrap_model"],
    clipping_methods=["clip_grad_norm_", "clip_grad_value_"],
    bystander_methods=[
        *("accumulate", "no_sync", "autocast", "unwrap_model", "unscale_gradients"),
        *("save_model", "save_state", "get_state_dict", "register_for_checkpointing"),
    ],
    neutral_contexts=["autocast", "accumulate", "no_sync", "main_process_first"],
    backward_runners=["Accelerator"],
    framework_packages=["accelerate"],
)
