"""The Python types that meet in a torch program: what makes each, and what each kind of parameter refuses."""

from __future__ import annotations

import re
from collections import OrderedDict
from types import GeneratorType

from torchwise.spec.tables.signatures import Want

TENSOR, ARRAY, IMAGE, FRAME = "Tensor", "numpy.ndarray", "PIL.Image.Image", "pandas.DataFrame"
LIST, TUPLE, DICT, INT, FLOAT, STRING, NONE = "list", "tuple", "dict", "int", "float", "str", "None"
SIZE, NAMED, DEVICE, DTYPE, GENERATOR = "Size", "named", "torch.device", "torch.dtype", "generator"
#: Of which we know only the family: a row or an element of an array, an int or a float, a class such as `np.float32`.
ARRAY_ITEM, NUMBER, SCALAR_CLASS = "numpy.generic", "number", "scalar class"
SERIES = "pandas.Series"
CLASS, FUNCTION, INSTANCE = "class", "function", "instance"
MODULE, SEQUENTIAL = "torch.nn.Module", "torch.nn.Sequential"
DATA = "torch.utils.data."
LOADER, DATASET, ITERABLE_DATASET = f"{DATA}DataLoader", f"{DATA}Dataset", f"{DATA}IterableDataset"

DESCRIPTIONS = {
    TENSOR: "a tensor",
    ARRAY: "a NumPy array",
    IMAGE: "a PIL image",
    FRAME: "a DataFrame",
    SERIES: "a pandas Series",
    ARRAY_ITEM: "a NumPy value",
    NUMBER: "a Python number",
    SCALAR_CLASS: "no `torch.dtype`",
    INT: "an int",
    STRING: "a string",
    NONE: "None",
    SIZE: "a `torch.Size`",
    NAMED: "a tuple of tensors",
    **{name: f"a {name}" for name in (LIST, TUPLE, DICT, FLOAT, GENERATOR, CLASS, FUNCTION)},
}
#: Python's own types, whose instances take no new attributes. A state dict is an OrderedDict.
BUILTINS: dict[str, type] = {
    LIST: list,
    TUPLE: tuple,
    DICT: OrderedDict,
    INT: int,
    FLOAT: float,
    STRING: str,
    NONE: type(None),
    GENERATOR: GeneratorType,
}
LITERALS = {int: INT, float: FLOAT, str: STRING, type(None): NONE}
NUMBERS = frozenset({INT, FLOAT})
NOT_CALLABLE = frozenset({TENSOR, ARRAY, FRAME, SIZE, NAMED, DEVICE, DTYPE, LOADER, *BUILTINS})

_ARRAY_MAKERS = """
    array asarray ascontiguousarray zeros ones empty full zeros_like ones_like arange eye identity stack vstack hstack
    dstack column_stack concatenate expand_dims random.permutation
"""
#: By the name of the function or class that is called.
MADE_BY = {
    **{f"numpy.{name}": ARRAY for name in _ARRAY_MAKERS.split()},
    **{f"cv2.{name}": ARRAY for name in ("imread", "resize", "cvtColor")},
    **dict.fromkeys(("matplotlib.pyplot.imread", "skimage.io.imread"), ARRAY),
    **{f"PIL.Image.{name}": IMAGE for name in ("open", "fromarray", "new")},
    **dict.fromkeys(("pandas.DataFrame", "pandas.read_csv"), FRAME),
    **dict.fromkeys(("torch.nn.Parameter", "torch.autograd.Variable"), TENSOR),
    **{
        f"torch.{place}{name}Tensor": TENSOR
        for place in ("", "cuda.")
        for name in ("", "Float", "Double", "Half", "Long", "Int", "Byte", "Bool")
    },
    "torchvision.transforms.functional.to_tensor": TENSOR,
    "torch.device": DEVICE,
    "list": LIST,
    "sorted": LIST,
    "len": INT,
}
#: With one of these, such a function gives something else.
CHANGE_THE_RESULT = frozenset({"like", "subok", "retstep", "chunksize", "iterator", "return_indices", "out", "inplace"})
#: These give an array once they get a size, at this position.
SIZE_POSITIONS = {
    **{f"numpy.random.{name}": 0 for name in ("rand", "randn", "random", "random_sample")},
    **{f"numpy.random.{name}": 2 for name in ("randint", "normal", "uniform")},
    "numpy.linspace": 1,
}
#: The arrays that these make hold numbers. Others may hold any object, tensors too.
NUMERIC_MAKERS = frozenset({"zeros", "ones", "eye", "arange", "linspace", "rand", "randn", "imread", "numpy", "values"})
SCALAR_CLASSES = re.compile(r"numpy\.(float|u?int)\d+|torch\.(cuda\.)?(Float|Double|Half|Long|Int|Byte|Bool)Tensor")
#: NumPy hands these to the method of the same name, with arguments that a tensor's does not take.
NUMPY_DELEGATORS = frozenset({"numpy.mean", "numpy.sum"})
#: What cannot be inspected, in the notation of the generated signatures.
SIGNATURES = {
    "torch.autograd.Variable": "data=:T *args **options",
    **{name: "*args .device= .data= .size= .other= .storage=" for name in MADE_BY if name.endswith("Tensor")},
}
#: Their result has the type of their first argument.
KEEP_TYPE = frozenset({"copy.deepcopy", "numpy.reshape", "numpy.transpose"})
#: What `save_pretrained` calls a state dict.
WEIGHTS_FILE = "pytorch_model.bin"
#: It gives two parts of each argument, of that argument's type.
SPLITTER = "sklearn.model_selection.train_test_split"

_GENERATORS = ("parameters", "named_parameters", "children", "named_children", "modules", "named_modules", "buffers")
METHOD_RESULTS = {
    ARRAY: dict.fromkeys(("reshape", "astype", "transpose", "copy", "flatten", "ravel", "squeeze"), ARRAY),
    IMAGE: dict.fromkeys(("convert", "resize", "crop", "rotate"), IMAGE),
    FRAME: {"to_numpy": ARRAY, "drop": FRAME, "dropna": FRAME},
    SERIES: {"to_numpy": ARRAY},
    TENSOR: {"numpy": ARRAY, "item": NUMBER, "backward": NONE},
    MODULE: {"state_dict": DICT, **dict.fromkeys(_GENERATORS, GENERATOR)},
}
PROPERTIES = {
    TENSOR: {"data": TENSOR, "T": TENSOR, "shape": SIZE, "ndim": INT, "device": DEVICE, "dtype": DTYPE},
    ARRAY: {"T": ARRAY, "shape": TUPLE, "size": INT, "ndim": INT},
    IMAGE: {"size": TUPLE},
    FRAME: {"values": ARRAY},
    SERIES: {"values": ARRAY},
}
PROPERTY_NAMES = frozenset(name for each in PROPERTIES.values() for name in each)
#: The names that an image shares with tensors.
IMAGE_MEMBERS = frozenset({"size", "resize", "split", "transpose", "mode", "histogram", "filter", "load", "apply"})
#: No DataFrame has these methods.
NOT_OF_FRAMES = frozenset({"to", "cuda", "cpu", "float", "long", "view", "reshape", "unsqueeze", "permute", "numpy"})
#: Nor has any of the named tuples that torch's functions return.
NOT_OF_NAMED = NOT_OF_FRAMES | {"item", "size", "shape", "data", "squeeze", "detach", "eq", "tolist"}
#: A tensor's attributes that look like methods.
TENSOR_VALUES = frozenset({"shape", "dtype", "device", "data", "grad", "requires_grad", "is_cuda", "ndim", "T"})
#: They run a Module on example inputs, which come second.
TRACERS = frozenset({"torch.jit.trace", "torch.onnx.export"})

#: How many tensors the second result of a layer holds. 0 stands for one, or for None.
PAIR_LAYERS = {"torch.nn.LSTM": 2, "torch.nn.GRU": 0, "torch.nn.RNN": 0, "torch.nn.MultiheadAttention": 0}
PAIR_LAYERS |= {"torch.nn.LSTMCell": 0}
#: How the names end of the layers whose `weight` is always a parameter.
WEIGHTED_LAYERS = ("Linear", "Conv1d", "Conv2d", "Conv3d", "Embedding")
#: They hold layers or parameters, and have no `forward`.
HOLDERS = frozenset(f"torch.nn.{each}" for each in ("ModuleList", "ModuleDict", "ParameterList", "ParameterDict"))
#: Calls that supply attributes under a name that they are given, or test for one.
NAMERS = frozenset(
    {"setattr", "__setattr__", "hasattr", "add_module", "register_module", "register_buffer", "register_parameter"}
)
#: Attributes that torch's own tools add to a layer or an optimizer, and those that a recurrent layer numbers.
ADDED_MEMBERS = re.compile(r"(weight|bias)_\w+|parametrizations|qconfig|quantized|activation_post_process|_.*")
#: Packages that add methods to torch's classes when they are imported, and ways to make torch return other objects.
PATCHERS: tuple[str, ...] = (
    "syft",
    "fastai",
    "fastcore",
    "crypten",
    "torch_npu",
    "torch_mlu",
    "torch_musa",
    "lovely_tensors",
    "d2l",
)
PATCHERS += ("fx", "__torch_function__", "tensordict", "DTensor")
#: A name of one of these is often looked for in another.
SIBLINGS = ("torch", "torch.nn", "torch.nn.functional", "torch.optim", "torch.optim.lr_scheduler", "torch.utils.data")
#: `torch.functional` is often imported for `torch.nn.functional`, with which it shares only these names.
IN_BOTH_FUNCTIONALS = frozenset(
    {"TYPE_CHECKING", "Tensor", "boolean_dispatch", "handle_torch_function", "torch"}
    | {"has_torch_function", "has_torch_function_unary", "has_torch_function_variadic"}
)
NAMESPACES = frozenset({*SIBLINGS, "torch.cuda", "torch.nn.init", "torch.utils", "torch.distributions"})
#: What Keras, scikit-learn, pandas, lists, datasets or Modules have, and is looked for on something else.
MISPLACED = frozenset(
    {"fit", "predict", "evaluate", "summary", "save", "layers", "append", "extend", "iloc", "keys", "items", "next"}
    | {"targets", "classes", "class_to_idx", "labels", "transform", "to", "cuda", "device", "backward", "step", "lr"}
    | {"parameters", "state_dict", "eval", "train", "zero_grad", "weight", "bias", "len", "length"}
)
#: What people write for an attribute that torch calls otherwise.
OTHER_NAMES = {
    (TENSOR, "astype"): "to",
    (TENSOR, "copy"): "clone",
    (TENSOR, "expand_dims"): "unsqueeze",
    (TENSOR, "get_shape"): "size",
    (TENSOR, "asnumpy"): "numpy",
    (TENSOR, "to_numpy"): "numpy",
    (TENSOR, "to_list"): "tolist",
}

_NO_TENSORS = frozenset({ARRAY, IMAGE, FRAME, LIST, TUPLE, NAMED, DICT, STRING, NONE, GENERATOR, LOADER, MODULE, CLASS})
_NO_TENSORS |= {SERIES}
_NO_MODULES = frozenset({TENSOR, LIST, TUPLE, GENERATOR, FUNCTION, CLASS, STRING, INT})
#: For each kind of parameter: what it takes, and the types that it is certain to refuse.
WANTS = {
    Want.TENSOR: ("a tensor", _NO_TENSORS | NUMBERS | {SIZE, NUMBER, ARRAY_ITEM}),
    Want.TENSOR_OR_NUMBER: ("a tensor or a number", _NO_TENSORS - {STRING, NONE}),
    Want.TENSORS: ("a list or tuple of tensors", frozenset({TENSOR, ARRAY, GENERATOR, DICT})),
    Want.INTEGERS: ("integers", frozenset({FLOAT})),
    Want.INTEGER: ("an integer", frozenset({FLOAT, TUPLE, LIST, SIZE})),
    Want.SIZES: ("a tuple of sizes", NUMBERS),
    Want.DTYPE: ("one of torch's dtypes", NUMBERS | {STRING, SCALAR_CLASS}),
    Want.ARRAY: ("a NumPy array", frozenset({TENSOR, LIST, TUPLE, IMAGE, FRAME, SERIES, *NUMBERS})),
    Want.NUMBERS: ("numbers", frozenset({IMAGE, FRAME, DICT, STRING, NONE, GENERATOR, LOADER})),
    Want.RATE: ("a learning rate", frozenset({GENERATOR, STRING})),
    Want.STATE_PAIR: ("a pair of tensors", frozenset({ARRAY, *NUMBERS})),
    Want.MODULE: ("a Module", _NO_MODULES),
    Want.MODULES: ("a list of Modules", frozenset({MODULE})),
    Want.PARAMETERS: ("an iterable of tensors", frozenset({MODULE, TENSOR, CLASS, DICT, *NUMBERS})),
    Want.OPTIMIZER: ("an optimizer", frozenset({MODULE, GENERATOR, CLASS})),
    Want.STATE_DICT: ("a state dict", frozenset({MODULE, STRING, TENSOR})),
    Want.FILE: ("a path or a file", frozenset({MODULE, DICT, TENSOR})),
}
#: The same for each item of a list that is given.
ITEM_WANTS = {
    Want.TENSORS: ("tensors", _NO_TENSORS | NUMBERS | {NUMBER, ARRAY_ITEM}),
    Want.INTEGERS: WANTS[Want.INTEGERS],
    Want.NUMBERS: ("numbers", frozenset({STRING, NONE, IMAGE})),
    Want.MODULES: ("Modules", _NO_MODULES),
    Want.PARAMETERS: ("tensors", frozenset({MODULE, GENERATOR, ARRAY, *NUMBERS})),
}
#: The default collation raises on these.
UNCOLLATABLE = frozenset({IMAGE, NONE, FRAME})

#: Modules that a vendor's package puts into `torch` when it is imported.
ADDED_BACKENDS = frozenset({"gcu", "hpu", "mlu", "musa", "npu", "sdaa", "xla"})
