"""All declarations. Importing this registers them."""

from __future__ import annotations

from torchwise.spec.shapes import (  # noqa: F401
    arranging,
    arrays,
    distributions,
    elementwise,
    factories,
    indexing,
    joining,
    losses,
    normalising,
    patterns,
    pictures,
    products,
    reducing,
    resampling,
    sequences,
    spatial,
    vision,
)
from torchwise.spec.shapes.declaring import LAYERS, OPERATIONS

__all__ = ["AUTOCAST_LOWERS", "AUTOCAST_RAISES", "EXPOSED_SETTINGS", "LAYERS", "OPERATIONS", "RESHAPE_IN_PLACE"]

#: Constructor arguments that a layer keeps as they are, under the same name.
EXPOSED_SETTINGS = frozenset(
    {"in_features", "out_features", "in_channels", "out_channels", "num_features", "num_embeddings", "embedding_dim"}
    | {"input_size", "hidden_size", "num_layers", "embed_dim", "num_heads", "batch_first", "bidirectional", "groups"}
)
RESHAPE_IN_PLACE = frozenset({"unsqueeze_", "squeeze_", "transpose_", "t_", "resize_", "resize_as_", "set_"})
#: By last name: what autocast runs in half precision, and in full precision.
AUTOCAST_LOWERS = frozenset({"matmul", "mm", "bmm", "baddbmm", "einsum", "linear", "Linear", "Conv1d", "Conv2d"})
AUTOCAST_RAISES = frozenset(
    {"softmax", "log_softmax", "Softmax", "exp", "log", "pow", "sum", "cumsum", "norm", "rsqrt", "softplus"}
    | {"layer_norm", "LayerNorm", "group_norm", "GroupNorm", "normalize", "cosine_similarity"}
)
