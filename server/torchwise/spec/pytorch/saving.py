"""What torch's operations and layers keep for the backward pass. `tests/spec/test_saving.py` runs every entry.

An operation that is not listed may save anything or nothing, so no rule rests on it.
"""

from __future__ import annotations

import enum


class Saves(enum.Flag):
    NOTHING = 0
    INPUT = enum.auto()  # its first argument
    RESULT = enum.auto()
    FACTORS = enum.auto()  # each of two arguments, if the other one needs a gradient
    DIVISOR = enum.auto()
    TARGET = enum.auto()  # the second argument of a loss
    WEIGHT = enum.auto()  # a layer's weight, if its input needs a gradient
    WEIGHT_ALWAYS = enum.auto()
    OTHER = enum.auto()  # tensors that the program cannot reach, or not on every device


def _table(*rows: tuple[Saves, str]) -> dict[str, Saves]:
    return {name: saves for saves, names in rows for name in names.split()}


#: By last name, for functions of `torch` and `torch.nn.functional` and for Tensor methods.
OPERATIONS = _table(
    (Saves.RESULT, "exp expm1 sqrt rsqrt reciprocal tan tanh sigmoid relu softmax log_softmax"),
    (Saves.INPUT, "log log1p log2 log10 sin cos abs square pow clamp clip erf var"),
    (Saves.INPUT, "gelu silu elu leaky_relu softplus"),
    (Saves.INPUT | Saves.TARGET, "mse_loss smooth_l1_loss binary_cross_entropy binary_cross_entropy_with_logits"),
    (Saves.TARGET, "cross_entropy nll_loss"),
    (Saves.INPUT | Saves.RESULT, "norm std logsumexp"),
    (Saves.FACTORS, "mul multiply mm bmm dot"),
    (Saves.DIVISOR, "div divide"),
    (Saves.OTHER, "matmul linear conv2d max_pool2d normalize cosine_similarity l1_loss kl_div"),
)

#: `@` saves its factors as `matmul` does: it may save copies, when it has to fold batch dimensions.
OPERATORS = _table((Saves.FACTORS, "*"), (Saves.DIVISOR, "/"), (Saves.INPUT, "**"), (Saves.OTHER, "@"))

LAYERS = _table(
    (Saves.RESULT, "ReLU Sigmoid Tanh Softmax LogSoftmax"),
    (Saves.INPUT, "GELU SiLU ELU LeakyReLU Softplus MaxPool2d"),
    (Saves.INPUT | Saves.TARGET, "MSELoss SmoothL1Loss BCELoss BCEWithLogitsLoss"),
    (Saves.TARGET, "CrossEntropyLoss NLLLoss"),
    (Saves.INPUT | Saves.WEIGHT, "Linear"),
    (Saves.INPUT | Saves.WEIGHT_ALWAYS, "Conv1d Conv2d Conv3d ConvTranspose1d ConvTranspose2d ConvTranspose3d"),
    (Saves.INPUT | Saves.WEIGHT_ALWAYS, "BatchNorm1d BatchNorm2d BatchNorm3d LayerNorm"),
    (Saves.OTHER | Saves.WEIGHT, "RNN GRU LSTM RNNCell GRUCell LSTMCell GroupNorm"),
    (Saves.OTHER, "Embedding MultiheadAttention TransformerEncoderLayer L1Loss KLDivLoss"),
)

#: Tensor methods whose result is always on the storage of their receiver, and shares its version counter.
VIEWS = frozenset(
    {"view", "view_as", "t", "transpose", "permute", "squeeze", "unsqueeze", "narrow", "select", "diagonal"}
)

#: In-place methods that autograd refuses on a leaf and counts as a change, with their out-of-place forms.
_WITH_TWIN = """
    add sub mul div neg abs pow sqrt exp log clamp clip clamp_min clamp_max addcmul addcdiv lerp masked_fill scatter
    scatter_add index_add index_fill index_copy relu sigmoid tanh round floor sign tril triu
"""
MUTATORS: dict[str, str | None] = {
    **{f"{name}_": name for name in _WITH_TWIN.split()},
    **dict.fromkeys(("zero_", "fill_", "copy_", "normal_", "uniform_", "bernoulli_", "fill_diagonal_")),
}
