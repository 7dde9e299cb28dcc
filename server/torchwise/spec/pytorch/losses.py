"""What torch's classification losses expect, and what its activations give."""

from __future__ import annotations

import enum

_F = "torch.nn.functional."


class Scale(enum.Enum):
    LOGITS = "logits"
    PROBABILITIES = "probabilities"
    LOG_PROBABILITIES = "log-probabilities"


class Loss(enum.Enum):
    """Each is named by its class."""

    CROSS_ENTROPY = "torch.nn.CrossEntropyLoss"
    NLL = "torch.nn.NLLLoss"
    BCE = "torch.nn.BCELoss"
    BCE_WITH_LOGITS = "torch.nn.BCEWithLogitsLoss"


#: The function that does the work of each loss class.
LOSS_FUNCTIONS = {
    f"torch.nn.{name}Loss": _F + function
    for name, function in {
        "BCE": "binary_cross_entropy",
        "BCEWithLogits": "binary_cross_entropy_with_logits",
        "CTC": "ctc_loss",
        "CosineEmbedding": "cosine_embedding_loss",
        "CrossEntropy": "cross_entropy",
        "GaussianNLL": "gaussian_nll_loss",
        "HingeEmbedding": "hinge_embedding_loss",
        "Huber": "huber_loss",
        "KLDiv": "kl_div",
        "L1": "l1_loss",
        "MSE": "mse_loss",
        "MarginRanking": "margin_ranking_loss",
        "MultiLabelMargin": "multilabel_margin_loss",
        "MultiLabelSoftMargin": "multilabel_soft_margin_loss",
        "MultiMargin": "multi_margin_loss",
        "NLL": "nll_loss",
        "PoissonNLL": "poisson_nll_loss",
        "SmoothL1": "smooth_l1_loss",
        "SoftMargin": "soft_margin_loss",
        "TripletMargin": "triplet_margin_loss",
    }.items()
}

#: By the name of their class or function.
LOSSES = {name: loss for loss in Loss for name in (loss.value, LOSS_FUNCTIONS[loss.value])} | {
    "torch.nn.NLLLoss2d": Loss.NLL
}

#: By the last name of the layer, function or method.
SOFTMAXES = frozenset({"Softmax", "Softmax2d", "softmax"})
SIGMOIDS = frozenset({"Sigmoid", "sigmoid", "sigmoid_", "expit"})
SCALES = {
    **dict.fromkeys(SOFTMAXES | SIGMOIDS, Scale.PROBABILITIES),
    **dict.fromkeys(("LogSoftmax", "log_softmax", "LogSigmoid", "logsigmoid"), Scale.LOG_PROBABILITIES),
    **dict.fromkeys(("Linear", "LazyLinear", "Bilinear", "linear"), Scale.LOGITS),
    **{
        f"{family}{rank}d": Scale.LOGITS
        for family in ("Conv", "ConvTranspose", "LazyConv", "conv", "conv_transpose")
        for rank in (1, 2, 3)
    },
}

_SELECTING_TEXT = """
    view view_as reshape reshape_as squeeze unsqueeze flatten unflatten ravel permute transpose t contiguous clone
    to cpu cuda float double half type type_as detach Flatten Unflatten Identity Variable rearrange
"""
_MIXING_TEXT = """
    expand expand_as repeat gather index_select masked_select narrow select mean interpolate upsample Upsample
    dropout Dropout Dropout2d AdaptiveAvgPool1d AdaptiveAvgPool2d AvgPool2d adaptive_avg_pool2d avg_pool2d
"""

#: Operations and layers that leave every element as it is.
KEEP_ELEMENTS = frozenset(_SELECTING_TEXT.split())
#: Those, and the ones that pick or average elements, so that probabilities stay probabilities.
KEEP_SCALE = KEEP_ELEMENTS.union(_MIXING_TEXT.split())

#: Their functions are judged by their last names.
OPERATION_PACKAGES = ("torch.", "einops.")

#: The attribute under which torchvision's and timm's classifiers keep their last layers.
HEADS = ("fc", "classifier", "head", "heads")

_GRAPH_LAYERS = ("GCNConv", "SAGEConv", "GATConv", "GATv2Conv", "ChebConv", "GraphConv", "RGCNConv", "SGConv", "Linear")


def is_linear_graph_layer(dotted: str) -> bool:
    """One of PyTorch Geometric's layers that end in no activation."""
    return dotted.startswith("torch_geometric.nn.") and dotted.rpartition(".")[2] in _GRAPH_LAYERS
