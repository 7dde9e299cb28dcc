"""What `spec/` declares of torchvision and timm is true of their models, built without weights or memory."""

import contextlib
import importlib.metadata

import pytest
import torch

from torchwise.spec.kinds import Kind, kind_made_by
from torchwise.spec.library import BATCH_NORM, DROPOUT
from torchwise.spec.names import makes_module
from torchwise.spec.pytorch import modes

pytestmark = pytest.mark.libraries

with contextlib.suppress(importlib.metadata.PackageNotFoundError):
    # A CUDA build of torchvision cannot load its operators beside a CPU build of torch, but its import names two.
    if torch.__version__.endswith("+cpu") and "+cpu" not in importlib.metadata.version("torchvision"):
        for operator in ("nms", "qnms"):
            torch.library.define(f"torchvision::{operator}", "(Tensor dets, Tensor scores, float limit) -> Tensor")
torchvision = pytest.importorskip("torchvision")

FAMILIES = "alexnet vgg11 squeezenet1_0 convnext_tiny swin_t densenet121 efficientnet_b0 mnasnet0_5 mobilenet_v2"


def _mode_layers(model):
    parts = list(model.modules())
    drops = any(isinstance(each, torch.nn.Dropout | torchvision.ops.StochasticDepth) and each.p for each in parts)
    return BATCH_NORM if any(isinstance(each, torch.nn.BatchNorm2d) for each in parts) else DROPOUT if drops else None


@pytest.mark.parametrize("name", [*FAMILIES.split(), "resnet18", "shufflenet_v2_x0_5", "vit_b_32"])
def test_torchvision(name):
    with torch.device("meta"):
        model = torchvision.models.get_model(name)
    dotted = f"torchvision.models.{name}"
    assert model.training and makes_module(dotted) and modes.starts_in_train_mode(dotted)
    assert modes.mode_dependent_layers(dotted) == _mode_layers(model)


@pytest.mark.parametrize("name", ["resnet18", "resnet50_gn", "mobilenetv3_small_050", "vit_tiny_patch16_224"])
def test_timm(name):
    timm = pytest.importorskip("timm")
    with torch.device("meta"):
        model = timm.create_model(name)
    assert model.training and makes_module("timm.create_model")
    assert modes.names_model_with_batch_norm(name) is (_mode_layers(model) == BATCH_NORM)
    assert isinstance(pytest.importorskip("timm.optim").create_optimizer_v2(model), torch.optim.Optimizer)
    assert kind_made_by("timm.optim.create_optimizer_v2") is Kind.OPTIMIZER
