"""torchvision."""

from torchwise.spec.library import BATCH_NORM, DROPOUT, Library, Rate

_MODELS = r"torchvision\.models\.(?:\w+\.)?(?i:{})\w*"

LIBRARY = Library(
    modules=[
        r"torchvision\.models\.(?:\w+\.)?(?:(?:alex|dense|efficient|google|mnas|mobile|reg|res|wide_res|shuffle|squeeze)net"
        r"|resnext|convnext|inception|vgg|vit_|swin_|maxvit|get_model$|\w+_(?:resnet|mobilenet))\w*"
    ],
    tensors=[r"torchvision\.(?:transforms\.functional\.to_tensor|io\.read_image|utils\.make_grid)"],
    layers=[
        r"torchvision\.(?:models|ops)\.(?:\w+\.)*(?:\w*Block|Bottleneck|InvertedResidual|Conv\w+|DeformConv2d|MLP)"
    ],
    mode_layers={
        _MODELS.format("alexnet|vgg|squeezenet|convnext|swin_"): DROPOUT,
        _MODELS.format("(?:dense|efficient|google|mnas|mobile|reg|res|wide_res|shuffle)net"): BATCH_NORM,
        _MODELS.format("resnext|inception|maxvit|deeplabv3_|fcn_|lraspp_|r3d_|mc3_|r2plus1d_"): BATCH_NORM,
    },
    dropout_rates={r"torchvision\.ops\.StochasticDepth": Rate(0, "p", True)},
    builders_by_name=[r"torchvision\.models\.get_model"],
)
