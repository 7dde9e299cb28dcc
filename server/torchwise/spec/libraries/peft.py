"""Hugging Face PEFT."""

from torchwise.spec.library import Library

MODEL = "peft.PeftModel"
#: On the wrapper, these write the adapter alone.
SAVING_METHODS = ("save_pretrained", "push_to_hub")
#: Methods that run a model, and those that turn its adapters off: for a block, then until further notice.
RUNNING_METHODS = ("forward", "generate")
SWITCHING_METHODS = ("disable_adapter", "disable_adapter_layers", "disable_adapters")
#: Under these keywords, trainers take a model that must stay as it is.
REFERENCE_KEYWORDS = ("ref_model", "ref_policy", "teacher_model")
#: These take it second, too.
REFERENCE_TRAINERS = ("trl.DPOTrainer", "trl.KTOTrainer")

_INJECTORS = [r"peft\.get_peft_model", r"peft\.PeftModel(?:For\w+)?\.from_pretrained"]

LIBRARY = Library(
    respellings={r"peft\.(?:peft_model|mapping|mapping_func|auto)\.": "peft."},
    modules=[r"peft\.get_peft_model"],
    classes=dict.fromkeys(
        [*_INJECTORS, r"peft\.PeftModel(?:For\w+)?", r"peft\.AutoPeftModel\w*\.from_pretrained"], MODEL
    ),
    adapter_injectors=_INJECTORS,
    adapter_removers=[
        r"peft\.PeftModel\.(?:unload|merge_and_unload|delete_adapter)",
        r"\.(?:delete_adapters|unload_lora)",
    ],
    results_to_keep={r"peft\.PeftModel\.merge_and_unload": "the wrapper is left with an empty adapter"},
    neutral_contexts=["disable_adapter"],
)
