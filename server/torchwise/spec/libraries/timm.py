"""timm's image models."""

from torchwise.spec.library import Collective, Library, Rate

_CREATE_MODEL = r"timm\.(?:models\.)?create_model"

LIBRARY = Library(
    modules=[_CREATE_MODEL],
    optimizers=[r"timm\.optim\.(?:optim_factory\.)?create_optimizer(?:_v2)?"],
    layers=[r"timm\.(?:\w+\.)+(?:\w*Block|Bottleneck|\w*Attention|\w*Mlp|PatchEmbed|Conv\w+|LayerNorm\w*|SEModule)"],
    dropout_rates={r"timm\.(?:\w+\.)+DropPath": Rate(0, "drop_prob", False)},
    builders_by_name=[_CREATE_MODEL],
    collectives={r"timm\.utils\.(?:distributed\.)?(?:reduce_tensor|distribute_bn)": Collective()},
    gpu_choosers=["init_distributed_device"],
)
