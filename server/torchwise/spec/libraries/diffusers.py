"""Hugging Face diffusers."""

from torchwise.spec.library import Library

_IN = r"diffusers\.(?:models\.(?:\w+\.)*)?"
_MODEL = rf"{_IN}(?:Autoencoder(?:KL\w*|Tiny|DC)|VQModel|\w*(?:UNet|ControlNet|Transformer\dD)\w*Model)"

LIBRARY = Library(
    modules=[rf"{_MODEL}(?:\.from_(?:pretrained|config|single_file))?", r"diffusers\.(?:\w+\.)*ModelMixin"],
    schedulers=[r"diffusers\.(?:optimization\.)?get_\w*schedule\w*"],
    # A noise scheduler has a `step` too, and nothing to do with an optimizer.
    plain_objects=[r"diffusers\.(?:\w+\.)*[A-Z]\w*Scheduler(?:\.from_(?:pretrained|config))?"],
    layers=[r"diffusers\.models\.(?:\w+\.)+[A-Z]\w*(?:Layer|Block\w*|Attention|MLP)"],
    start_in_eval_mode=[r"diffusers\.[\w.]+\.from_pretrained"],
)
