"""NumPy, and the tables and splits of pandas and scikit-learn that feed it. Their `axis` arrives as `dim`."""

from __future__ import annotations

from typing import Any

from torchwise.spec.shapes import arranging, elementwise, joining, products, reducing
from torchwise.spec.shapes.abstract import Many, Record, Some, Tensor, Unknown
from torchwise.spec.shapes.declaring import broadcast, closed, declare, flag, size, sizes, tensor
from torchwise.spec.shapes.factories import arange, from_data, highest, made
from torchwise.spec.shapes.faults import UnsureError
from torchwise.spec.shapes.indexing import subscript
from torchwise.spec.shapes.promotion import FLOATING, chosen
from torchwise.spec.shapes.sizes import Formula, fresh

FRAME, POSITIONS, COLUMNS = "frame", "frame.iloc", "frame.columns"
_BUNCH = "bunch"
_RANDOM = ("numpy.random", "generator")


def _as_array(x: Tensor) -> Tensor:
    result = x.cast(x.dtype)
    result.is_array = True
    return result


@declare("array asarray ascontiguousarray copy", "numpy")
def array(object: Any, dtype: Any = None, *, copy: Any = True) -> Tensor:
    found = from_data(object, "float64")
    return _as_array(found.cast(chosen(dtype, found.dtype)))


for _name in ("float32", "float64", "int64", "int32", "uint8"):
    declare(_name, "numpy")(lambda given, dtype=_name: array(given, dtype))


@declare("astype", "ndarray")
def _astype(input: Any, dtype: Any, **_: Any) -> Tensor:
    return tensor(input).cast(chosen(dtype, None))


@declare("zeros ones empty", "numpy")
def _filled(shape: Any, dtype: Any = None, **_: Any) -> Tensor:
    return made((shape,), chosen(dtype, "float64"))


declare("full", "numpy")(lambda shape, fill_value, dtype=None: made((shape,), chosen(dtype, array(fill_value).dtype)))
declare("zeros_like ones_like empty_like", "numpy")(lambda a, dtype=None: array(a, dtype).typed(array(a, dtype).dtype))
declare("eye identity", "numpy")(lambda n, dtype=None: made((n, n), chosen(dtype, "float64")))
declare("linspace", "numpy")(lambda a, b, num=50, *, dtype=None, endpoint=True: _filled((num,), dtype))


@declare("arange", "numpy")
def _arange(*bounds: Any, dtype: Any = None) -> Tensor:
    found = arange(*bounds)
    return found.cast(chosen(dtype, "float64" if found.dtype == "float32" else found.dtype))


declare("default_rng RandomState", "numpy.random")(lambda *_, **__: Record("generator"))


def _drawn(shape: Any, dtype: str | None) -> Any:
    return (fresh() if dtype == "int64" else Some.NUMBER) if shape is None else made((shape,), dtype)


def _draw(names: str) -> Any:
    """Also as a method of a generator, which has no bearing on the shape."""

    def register(declaration: Any) -> None:
        declare(names, _RANDOM[0])(declaration)
        declare(names, _RANDOM[1])(lambda _, *given, **named: declaration(*given, **named))

    return register


def _between(low: Any = 0, high: Any = 1, size: Any = None, *, loc: Any = 0, scale: Any = 1) -> Any:
    if size is None and not all(isinstance(each, int | float) for each in (low, high, loc, scale)):
        raise UnsureError
    return _drawn(size, "float64")


def _integers(low: Any, high: Any = None, size: Any = None, dtype: Any = None) -> Any:
    found = _drawn(size, chosen(dtype, "int64"))
    if isinstance(found, Tensor):
        found.top = highest(low if high is None else high)
    return found


_draw("rand randn")(lambda *shape: _drawn(shape or None, "float64"))
_draw("random random_sample standard_normal")(lambda size=None, dtype=None: _drawn(size, chosen(dtype, "float64")))
_draw("normal uniform")(_between)
_draw("randint integers")(_integers)
_draw("choice")(lambda a, size=None, *_, **__: _drawn(size, "int64") if isinstance(a, int | Formula) else Unknown())
_draw("permutation")(lambda x: made((x,), "int64") if isinstance(x, int | Formula) else array(x))


def _on_array(declaration: Any) -> Any:
    return lambda a, *given, **named: declaration(array(a), *given, **named)


def _transpose(input: Any, *order: Any, axes: Any = None) -> Tensor:
    return arranging.permute(input, *order or [axes]) if order or axes is not None else arranging.reverse(input)


def _reshape(input: Any, *shape: Any, newshape: Any = None) -> Tensor:
    return arranging.reshape(input, *shape or [newshape])


def _mean(input: Any, dim: Any = None, *, keepdim: Any = False, ddof: Any = 0) -> Tensor:
    return reducing.mean(input, dim, keepdim)


_SHARED: dict[str, Any] = {
    "reshape": _reshape,
    "transpose": _transpose,
    "swapaxes": arranging.transpose,
    "squeeze": arranging.squeeze,
    "flatten ravel": lambda input: arranging.flatten(input),
    "repeat": arranging.repeat_interleave,
    "sum prod": reducing.total,
    "mean std var": _mean,
    "max min amax amin": reducing.extreme,
    "argmax argmin": reducing.position,
    "all any": reducing.truth,
    "round clip": elementwise.keeping,
}
_FUNCTIONS: dict[str, Any] = {
    "expand_dims": arranging.unsqueeze,
    "moveaxis": arranging.movedim,
    "tile": arranging.tile,
    "exp log log1p log2 log10 sqrt sin cos tan tanh": elementwise.floating,
    "abs": elementwise.magnitude,
    "flip fliplr flipud nan_to_num sign": elementwise.keeping,
    "isnan isinf isfinite": elementwise.predicate,
    "maximum minimum add subtract multiply": elementwise.arithmetic,
    "matmul": products.matmul,
}
for _names, _declaration in (_SHARED | _FUNCTIONS).items():
    declare(_names, "numpy")(_on_array(_declaration))
for _names, _declaration in (_SHARED | {"copy": elementwise.itself, "tolist": reducing.tolist}).items():
    declare(_names, "ndarray")(_declaration)


@declare("dot", "numpy", "ndarray")
def _dot(a: Any, b: Any) -> Tensor:
    """Beyond matrices it is no `matmul`."""
    if not all(isinstance(each, Tensor) and each.rank in (1, 2) for each in (a, b)):
        raise UnsureError
    return products.matmul(array(a), array(b))


@declare("where", "numpy")
def _where(condition: Any, x: Any, y: Any) -> Tensor:
    return broadcast(array(condition), x, y).typed(
        array([x, y]).dtype if all(isinstance(each, int | float) for each in (x, y)) else None
    )


def _joining(declaration: Any) -> Any:
    def join(arrays: Any, *given: Any, **named: Any) -> Any:
        if isinstance(arrays, Many):
            return declaration(Many(array(arrays.item), arrays.length), *given, **named)
        return declaration(
            [array(each) for each in arrays] if isinstance(arrays, tuple | list) else None, *given, **named
        )

    return join


for _name, _declaration in {"concatenate": joining.cat, "stack": joining.stack}.items():
    declare(_name, "numpy")(_joining(_declaration))
declare("hstack", "numpy")(_joining(joining.hstack))
declare("vstack", "numpy")(_joining(joining.vstack))


def _frame(*shape: Any) -> Record:
    return Record(FRAME, Tensor(sizes([shape]), is_array=True))


@declare("load_dataset", "seaborn")
@declare("read_csv read_excel read_parquet read_table", "pandas")
def _read_table(*_: Any, **options: Any) -> Record:
    if not options.keys().isdisjoint(("chunksize", "iterator", "sheet_name", "squeeze")):
        raise UnsureError
    return _frame(fresh("rows"), fresh())


@declare("DataFrame", "pandas")
def _table_of(*_: Any, **__: Any) -> Record:
    """Columns may be added in place."""
    return _frame(fresh("rows"), fresh())


@declare("drop dropna fillna sample copy reset_index sort_values drop_duplicates", FRAME)
def _changed_table(frame: Record, *_: Any, inplace: Any = False, **__: Any) -> Record | None:
    return None if inplace is True else _frame(*(fresh() for _ in frame.held.shape))


declare("astype", FRAME)(lambda frame, dtype: Record(FRAME, _astype(frame.held, dtype)))
declare("to_numpy", FRAME)(lambda frame, dtype=None: array(frame.held, dtype))


def record_attribute(record: Record, name: str) -> Any:
    """Raises `UnsureError` for a method. A table's columns may change in place, so each look gives new sizes."""
    if record.kind == _BUNCH:
        return record_item(record, name)
    if record.kind == FRAME and name == "iloc":
        return Record(POSITIONS, record.held)
    if record.kind == FRAME and name == "columns":
        return Record(COLUMNS)
    if record.kind == FRAME and name == "values":
        return record.held.shaped(each if isinstance(each, int) else fresh() for each in record.held.shape)
    raise UnsureError


def record_item(record: Record, index: Any) -> Any:
    if record.kind == _BUNCH and index in ("data", "target"):
        return _as_array(record.held[index == "target"])
    if record.kind == POSITIONS and (part := subscript(record.held, index)).shape:
        return _frame(*(each if isinstance(each, int) else fresh() for each in part.shape))
    if record.kind == COLUMNS and isinstance(index, slice):
        return record
    if record.kind == FRAME and record.held.rank == 2:
        if isinstance(index, Record) and index.kind == COLUMNS:
            return _frame(fresh("rows"), fresh())
        if isinstance(index, str):
            return _frame(fresh("rows"))
        if isinstance(index, list) and all(isinstance(each, str) for each in index):
            return _frame(fresh("rows"), len(index))
    raise UnsureError


@declare("train_test_split", "sklearn.model_selection")
def _split(*given: Any, **_: Any) -> list[Any]:
    counts = fresh(), fresh()

    def part(whole: Any, count: Formula) -> Any:
        if isinstance(whole, Record) and whole.kind == FRAME:
            return Record(FRAME, part(whole.held, count))
        return whole.arranged((count, *whole.shape[1:])) if isinstance(whole, Tensor) and whole.rank else Unknown()

    return [part(each, count) for each in given for count in counts]


declare("StandardScaler MinMaxScaler RobustScaler", "sklearn.preprocessing")(lambda *_, **__: Record("scaler"))


@declare("fit_transform transform inverse_transform", "scaler")
def _scaled(_: Record, X: Any) -> Tensor:  # noqa: N803
    x = closed(array(X))
    return x.typed(x.dtype if x.dtype in ("float32", "float64") else FLOATING)


def _bundled(rows: int, columns: int, target: str) -> Any:
    def load(*, return_X_y: Any = False) -> Any:  # noqa: N803
        pair = _as_array(Tensor((rows, columns), "float64")), _as_array(Tensor((rows,), target))
        return pair if flag(return_X_y) else Record(_BUNCH, pair)

    return load


for _name, _table in {
    "iris": (150, 4, "int64"),
    "wine": (178, 13, "int64"),
    "digits": (1797, 64, "int64"),
    "breast_cancer": (569, 30, "int64"),
    "diabetes": (442, 10, "float64"),
    "boston": (506, 13, "float64"),
}.items():
    declare(f"load_{_name}", "sklearn.datasets")(_bundled(*_table))


@declare("make_classification make_blobs", "sklearn.datasets")
def _made_classes(n_samples: Any = 100, *, n_features: Any, **_: Any) -> tuple[Tensor, Tensor]:
    if not isinstance(n_samples, int) or ("centers" in _ and not isinstance(_["centers"], int)):
        raise UnsureError
    return _as_array(Tensor((n_samples, size(n_features)), "float64")), _as_array(Tensor((n_samples,), "int64"))


declare("make_moons make_circles", "sklearn.datasets")(
    lambda n_samples=100, **_: _made_classes(n_samples, n_features=2)
)
