"""Hugging Face transformers, and the trainers of TRL."""

from torchwise.spec.library import Hook, Library

LIBRARY = Library(
    modules=[r"transformers\.(?:\w+\.)*\w*PreTrainedModel", r"transformers\.AutoModel\w*\.from_(?:pretrained|config)"],
    optimizers=[r"transformers\.(?:\w+\.)?(?:AdamW|Adafactor)"],
    schedulers=[r"transformers\.(?:\w+\.)?get_\w*schedule\w*"],
    plain_objects=[r"transformers\.\w*(?:Tokenizer|Processor)\w*(?:\.from_pretrained)?"],
    layers=[r"transformers\.models\.(?:\w+\.)+[A-Z]\w*(?:Layer|Block\w*|Attention|MLP)"],
    start_in_eval_mode=[r"transformers\.[\w.]+\.from_pretrained"],
    framework_classes=[r"transformers\.(?:\w+\.)*\w*Trainer", r"trl\.\w*Trainer"],
    hooks={"compute_loss": Hook(has_autograd=True, is_step=False)},
)
