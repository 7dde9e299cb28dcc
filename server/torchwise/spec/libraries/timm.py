"""timm's image models."""

from torchwise.spec.library import Library, Rate

_CREATE_MODEL = r"timm\.(?:models\.)?create_model"

LIBRARY = Library(
    modules=[_CREATE_MODEL],
    layers=[r"timm\.(?:\w+\.)+(?:\w*Block|Bottleneck|\w*Attention|\w*Mlp|PatchEmbed|Conv\w+|LayerNorm\w*|SEModule)"],
    dropout_rates={r"timm\.(?:\w+\.)+DropPath": Rate(0, "drop_prob", False)},
    builders_by_name=[_CREATE_MODEL],
)
