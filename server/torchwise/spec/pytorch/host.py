"""What makes the CPU wait for a GPU, and what does not."""

CLOCKS = frozenset(
    {f"time.{name}{unit}" for name in ("time", "perf_counter", "monotonic") for unit in ("", "_ns")}
    | {"timeit.default_timer", "datetime.datetime.now"}
)

#: A blocking copy waits for the work before it, in either direction.
WAITING_METHODS = frozenset(
    {"synchronize", "item", "cpu", "numpy", "tolist", "to", "cuda", "type", "type_as", "copy_", "nonzero", "unique"}
)

NEVER_WAIT = frozenset(
    {
        "range",
        "len",
        "enumerate",
        "zip",
        "isinstance",
        "tqdm.tqdm",
        "tqdm.trange",
        "torch.cuda.is_available",
        "torch.no_grad",
    }
    | {
        "torch.inference_mode",
        "torch.set_grad_enabled",
        "torch.autocast",
        "torch.amp.autocast",
        "torch.cuda.amp.autocast",
    }
)

#: Operations whose kernels usually take far longer than their launch.
HEAVY_OPERATIONS = frozenset(
    {"backward", "matmul", "mm", "bmm", "addmm", "baddbmm", "einsum", "linear", "cdist", "sort", "topk"}
    | {"conv1d", "conv2d", "conv3d", "conv_transpose2d", "scaled_dot_product_attention"}
)

#: Given numbers, these NumPy functions return a number.
NUMPY_ELEMENTWISE = frozenset(
    {"abs", "ceil", "cos", "deg2rad", "exp", "float32", "float64", "floor", "log", "log10", "log1p", "log2", "power"}
    | {"radians", "sin", "sqrt", "tan", "tanh", "random.normal", "random.uniform", "random.randint", "random.beta"}
)
#: Without an axis, these return a number.
NUMPY_REDUCTIONS = frozenset({"max", "mean", "median", "min", "prod", "std", "sum", "var", "linalg.norm"})


def model_waits(factory: str) -> bool:
    """Detectors filter their boxes, and a pipeline hands back Python objects."""
    return factory.startswith(("torchvision.models.detection.", "ultralytics.", "transformers.pipeline"))


def function_waits(dotted: str) -> bool:
    """Besides the operations in the table. SciPy reads its arguments on the CPU."""
    return dotted in ("torch.cuda.synchronize", "torch.tensor") or dotted.startswith(
        ("scipy.", "torchvision.ops.nms", "torchvision.ops.batched_nms")
    )
