"""Small packages of ready-made models."""

from torchwise.spec.library import BATCH_NORM, Library

LIBRARY = Library(
    mode_layers={
        r"segmentation_models_pytorch\.(?:Unet\w*|Linknet|PSPNet|DeepLabV3\w*|PAN|MAnet)": BATCH_NORM,
        r"efficientnet_pytorch\.(?:model\.)?EfficientNet\.from_(?:pretrained|name)": BATCH_NORM,
        r"pytorch_fid\.inception\.InceptionV3": BATCH_NORM,
    }
)
