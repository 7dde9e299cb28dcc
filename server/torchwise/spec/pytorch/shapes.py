"""How operations and layers treat the shape of their input, by their last name."""

from __future__ import annotations


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


#: Change the device, dtype or graph, and keep every element where it is.
CONVERSIONS = _names(
    """
    to cuda cpu xpu float double half bfloat16 long int short char byte bool type type_as detach detach_ clone
    pin_memory requires_grad_ Variable Parameter
    """
)

#: Work on each element of one tensor.
UNARY = _names(
    """
    abs neg exp expm1 log log2 log10 log1p sqrt rsqrt square reciprocal sin cos tanh sigmoid logsigmoid relu leaky_relu
    elu gelu silu softplus sign round floor ceil nan_to_num isnan isinf isfinite logical_not
    """
)

KEEP_SHAPE = (
    CONVERSIONS
    | UNARY
    | _names(
        """
        contiguous softmax log_softmax normalize dropout layer_norm cumsum cumprod flip roll tril triu argsort
        masked_fill zeros_like ones_like empty_like full_like rand_like randn_like from_numpy zero_ fill_ normal_
        uniform_ astype
        """
    )
)

#: Broadcast their positional arguments.
BROADCASTING = _names("add sub mul div pow eq ne lt le gt ge maximum minimum logical_and logical_or clamp clip")

#: Reduce everything, or the dimensions that their first argument names.
REDUCTIONS = _names("sum mean prod nansum nanmean amax amin argmax argmin all any count_nonzero logsumexp")
#: Likewise, but an argument may mean something else.
BARE_REDUCTIONS = _names("max min median std var norm")
ALWAYS_SCALAR = _names("dot vdot trace dist scalar_tensor")

#: Take sizes as their arguments, or one tuple of them.
SIZED_FACTORIES = _names("zeros ones empty rand randn new_zeros new_ones new_empty")

#: Their result has none of their input's values.
TAKE_ONLY_SHAPE = _names(
    """
    zeros_like ones_like empty_like full_like rand_like randn_like randint_like new new_zeros new_ones new_empty
    new_full new_tensor zero_ fill_ normal_ uniform_
    """
)

#: Change the shape or strides of their receiver.
RESHAPE_IN_PLACE = _names(
    "squeeze_ unsqueeze_ t_ transpose_ swapaxes_ swapdims_ resize_ resize_as_ as_strided_ set_ resize"
)

LAYERS_KEEPING_SHAPE = _names(
    """
    Identity ReLU ReLU6 LeakyReLU PReLU ELU SELU GELU SiLU Mish Tanh Sigmoid Softplus Softmax LogSoftmax Dropout
    Dropout1d Dropout2d Dropout3d LayerNorm RMSNorm GroupNorm BatchNorm1d BatchNorm2d BatchNorm3d
    """
)

SHAPE_QUERIES = _names("dim ndim ndimension shape size numel nelement len")

SWAPS = _names("transpose swapaxes swapdims")
MOVES = _names("movedim moveaxis")
MATRIX_PRODUCTS = _names("matmul mm bmm")
EXPANSIONS = _names("expand expand_as broadcast_to")
#: Give strides that do not follow from the sizes.
OTHER_STRIDES = _names("T mT rearrange einsum unfold as_strided empty_strided empty_permuted asfortranarray rot90")
CHANNELS_LAST = ("channels_last", "channels_last_3d")

#: Rearrange the elements, and keep all of them.
REARRANGING = SWAPS | MOVES | _names("permute t view view_as reshape reshape_as flatten ravel squeeze unsqueeze")
