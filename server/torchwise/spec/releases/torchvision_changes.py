"""torchvision's deprecated and removed APIs. They are dated by the torch release that each came with."""

from __future__ import annotations

from collections.abc import Iterator

from torchwise.spec.releases.api_change import ApiChange, Form, Repair, renamed

_MULTI_WEIGHT_API = (1, 12)

#: The builders of each package, under the weights that `pretrained=True` stands for. "" where that depends on more.
_BUILDERS = {
    ("models", "IMAGENET1K_V1"): """
        alexnet convnext_tiny convnext_small convnext_base convnext_large densenet121 densenet161 densenet169
        densenet201 efficientnet_b0 efficientnet_b1 efficientnet_b2 efficientnet_b3 efficientnet_b4 efficientnet_b5
        efficientnet_b6 efficientnet_b7 efficientnet_v2_s efficientnet_v2_m efficientnet_v2_l googlenet inception_v3
        maxvit_t mnasnet0_5 mnasnet0_75 mnasnet1_0 mnasnet1_3 mobilenet_v2 mobilenet_v3_large mobilenet_v3_small
        regnet_y_400mf regnet_y_800mf regnet_y_1_6gf regnet_y_3_2gf regnet_y_8gf regnet_y_16gf regnet_y_32gf
        regnet_x_400mf regnet_x_800mf regnet_x_1_6gf regnet_x_3_2gf regnet_x_8gf regnet_x_16gf regnet_x_32gf resnet18
        resnet34 resnet50 resnet101 resnet152 resnext50_32x4d resnext101_32x8d resnext101_64x4d wide_resnet50_2
        wide_resnet101_2 shufflenet_v2_x0_5 shufflenet_v2_x1_0 shufflenet_v2_x1_5 shufflenet_v2_x2_0 squeezenet1_0
        squeezenet1_1 swin_t swin_s swin_b swin_v2_t swin_v2_s swin_v2_b vgg11 vgg11_bn vgg13 vgg13_bn vgg16 vgg16_bn
        vgg19 vgg19_bn vit_b_16 vit_b_32 vit_l_16 vit_l_32
    """,
    ("models", ""): "regnet_y_128gf vit_h_14",
    ("models.detection", "COCO_V1"): """
        fasterrcnn_resnet50_fpn fasterrcnn_resnet50_fpn_v2 fasterrcnn_mobilenet_v3_large_320_fpn
        fasterrcnn_mobilenet_v3_large_fpn fcos_resnet50_fpn keypointrcnn_resnet50_fpn maskrcnn_resnet50_fpn
        maskrcnn_resnet50_fpn_v2 retinanet_resnet50_fpn retinanet_resnet50_fpn_v2 ssd300_vgg16
        ssdlite320_mobilenet_v3_large
    """,
    ("models.segmentation", "COCO_WITH_VOC_LABELS_V1"): """
        deeplabv3_resnet50 deeplabv3_resnet101 deeplabv3_mobilenet_v3_large fcn_resnet50 fcn_resnet101
        lraspp_mobilenet_v3_large
    """,
    ("models.video", "KINETICS400_V1"): "mvit_v1_b mvit_v2_s r3d_18 mc3_18 r2plus1d_18 s3d swin3d_t swin3d_s swin3d_b",
    ("models.optical_flow", "C_T_SKHT_V2"): "raft_large",
    ("models.optical_flow", "C_T_V2"): "raft_small",
    ("models.quantization", ""): """
        googlenet inception_v3 mobilenet_v2 mobilenet_v3_large resnet18 resnet50 resnext101_32x8d resnext101_64x4d
        shufflenet_v2_x0_5 shufflenet_v2_x1_0 shufflenet_v2_x1_5 shufflenet_v2_x2_0
    """,
}


def _pretrained() -> Iterator[ApiChange]:
    for (package, weights), names in _BUILDERS.items():
        for name in names.split():
            builder = f"torchvision.{package}.{name}"
            yield _weights(builder, "pretrained", 0, weights)
            if package in ("models.detection", "models.segmentation"):
                backbone = "IMAGENET1K_FEATURES" if name == "ssd300_vgg16" else "IMAGENET1K_V1"
                yield _weights(builder, "pretrained_backbone", None, backbone)


def _weights(builder: str, keyword: str, position: int | None, weights: str) -> ApiChange:
    advice = f"use `{keyword.replace('pretrained', 'weights')}=`"
    edits = (Repair.NAME_WEIGHTS,)
    return ApiChange(builder, _MULTI_WEIGHT_API, advice, edits, None, Form.ARGUMENT, keyword, position, (weights,))


_T = "torchvision.transforms"
CHANGES = [
    *_pretrained(),
    renamed(f"{_T}.Scale", (1, 0), f"{_T}.Resize", removed=(1, 12)),
    renamed(f"{_T}.RandomSizedCrop", (1, 0), f"{_T}.RandomResizedCrop", removed=(1, 12)),
    ApiChange(f"{_T}.v2.ToTensor", (2, 1), "use `v2.ToImage()` and `v2.ToDtype(torch.float32, scale=True)`"),
    ApiChange(f"{_T}.v2.ConvertImageDtype", (2, 1), "use `v2.ToDtype(dtype, scale=True)`"),
    ApiChange(f"{_T}.v2.functional.to_tensor", (2, 1), "use `to_image` and `to_dtype(..., scale=True)`"),
    ApiChange(f"{_T}.functional_tensor", (2, 0), f"use `{_T}.functional`", removed=(2, 2)),
    ApiChange(f"{_T}.functional_pil", (2, 0), f"use `{_T}.functional`", removed=(2, 2)),
    ApiChange("torchvision.models.utils", (1, 10), "use `torch.hub.load_state_dict_from_url`", removed=(1, 10)),
    ApiChange("torchvision.models.model_urls", (1, 12), "use the `url` of the model's weights enum", removed=(2, 0)),
]
