"""Which calls make 64-bit floats or integers, and which layers refuse them."""

from __future__ import annotations

import enum
import re


class Dtype(enum.Enum):
    INTEGER = enum.auto()  # or bool
    DOUBLE = enum.auto()


_DOUBLE = re.compile(r"(?:(?:torch|numpy)\.(?:cuda\.)?)?(?:float64|double|DoubleTensor)|(?:numpy\.)?float_?")
_INTEGER = re.compile(r"(?:(?:torch|numpy)\.)?(?:u?int\d*|long|short|bool_?)")

#: These give float64 unless they are told otherwise.
MAKES_DOUBLES = re.compile(
    r"numpy\.(?:zeros|ones|empty|eye|identity|linspace|logspace|loadtxt|genfromtxt|random\.(?:rand|randn|random|"
    r"random_sample|normal|uniform|standard_normal|multivariate_normal|exponential))"
)
GENERATOR_DOUBLES = frozenset({"random", "normal", "uniform", "standard_normal", "rand", "randn"})
MAKES_INTEGERS = frozenset({"torch.randint", "torch.randperm", "numpy.random.randint", "cv2.imread"})
#: These give float32 unless they are told otherwise.
MAKES_FLOATS = frozenset(
    f"torch.{name}" for name in ("zeros", "ones", "empty", "rand", "randn", "eye", "linspace", "Tensor", "FloatTensor")
)
#: The first array that these return is float64.
SAMPLE_DATA = re.compile(r"sklearn\.datasets\.make_(?:classification|regression|blobs|moons|circles)")

#: Keep the dtype of their first argument, or of its items.
_NUMPY_KEEPING_TEXT = """
    array asarray ascontiguousarray copy reshape transpose expand_dims squeeze stack concatenate vstack hstack
    column_stack abs clip flip pad
"""
NUMPY_KEEPING = frozenset(f"numpy.{name}" for name in _NUMPY_KEEPING_TEXT.split())
NUMPY_KEEPING_DOUBLES = frozenset(f"numpy.{name}" for name in ("sin", "cos", "tanh", "exp", "log", "sqrt"))

#: Raise when their input's dtype is not that of their weights.
NEEDS_OWN_DTYPE = re.compile(r"torch\.nn\.(?:Linear|Conv(?:Transpose)?\dd|(?:RNN|LSTM|GRU)(?:Cell)?|BatchNorm\dd)")


def dtype_named(name: str) -> Dtype | None:
    """For `torch.float64`, `np.int32`, `float` or "float64". None for the other floats."""
    if name == "torch.float":
        return None
    return Dtype.DOUBLE if _DOUBLE.fullmatch(name) else Dtype.INTEGER if _INTEGER.fullmatch(name) else None


SPLITTER = "sklearn.model_selection.train_test_split"
SCALERS = re.compile(r"sklearn\.(?:\w+\.)*\w*Scaler")
IMAGE_READER = "cv2.imread"
DEFAULT_SETTERS = ("set_default_dtype", "set_default_tensor_type")

TABLE_PACKAGE = "pandas"
TABLE_READERS = frozenset({"pandas.read_csv", "pandas.read_table", "pandas.read_excel"})
#: Methods of a DataFrame that keep the types of its columns.
TABLE_KEEPING = frozenset({"drop", "dropna", "fillna", "copy", "sample", "head", "reset_index", "sort_values"})
