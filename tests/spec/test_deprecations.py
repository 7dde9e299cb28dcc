"""Runs the tables of deprecations and removals against the installed torch."""

import contextlib
import inspect
import pkgutil
import warnings

import pytest
import torch

from torchwise.spec.releases.api_change import Form, Rewrite
from torchwise.spec.releases.deprecations import CHANGES
from torchwise.spec.releases.torch_changes import LOADER_ITERATOR
from torchwise.spec.tables.operations import TABLE_VERSION, table_rows

INSTALLED = tuple(map(int, torch.__version__.split(".")[:2]))
OF_TORCH = [
    each
    for each in CHANGES
    if each.library == "torch" and not each.name.startswith("torchvision.") and each.deprecated <= INSTALLED
]
MATRIX = torch.tensor([[2.0, 0.5], [0.5, 1.0]])
IMAGE = MATRIX[None, None]

#: Arguments for the exact rewrites whose results can be compared on the CPU.
SAMPLES = {
    "torch.cholesky": (MATRIX,),
    "torch.qr": (MATRIX,),
    "torch.ger": (MATRIX[0], MATRIX[1]),
    "torch.meshgrid": (MATRIX[0], MATRIX[1]),
    "torch.nn.functional.upsample": (IMAGE, 5),
    "torch.nn.functional.upsample_nearest": (IMAGE, 5),
    "torch.nn.functional.upsample_bilinear": (IMAGE, 5),
    "torch.nn.init.constant": (torch.empty(2), 3.0),
    "torch.utils.data._utils.collate.default_collate": ([1, 2],),
}

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def _every_warning():
    """Native code otherwise warns once in a process."""
    before = torch.is_warn_always_enabled()
    torch.set_warn_always(True)
    yield
    torch.set_warn_always(before)


def _find(name):
    if name.startswith(LOADER_ITERATOR):
        return getattr(iter(torch.utils.data.DataLoader([1])), name.partition(".")[2], None)
    name = f"torch.{name}" if name.startswith("Tensor.") else name
    # As an attribute first, since a function may share its name with its file.
    for spelling in (":".join(name.rsplit(".", 1)), name):
        with contextlib.suppress(AttributeError, ImportError):
            return pkgutil.resolve_name(spelling)
    return None


def _warnings_of(function, *args, **keywords):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = function(*args, **keywords)
    return result, " ".join(str(each.message) for each in caught)


def _each(changes):
    return pytest.mark.parametrize("change", changes, ids=lambda each: f"{each.name} {each.keyword}".strip())


def _select(*forms, removed):
    return [each for each in OF_TORCH if each.form in forms and each.is_removed_in(INSTALLED) is removed]


@_each(_select(Form.NAME, removed=True))
def test_removed_name_is_gone(change):
    assert _find(change.name) is None


@_each(_select(Form.CALL, removed=True))
def test_removed_function_cannot_be_called(change):
    function = _find(change.name)
    if callable(function):
        required = [each for each in inspect.signature(function).parameters.values() if each.default is each.empty]
        with pytest.raises(RuntimeError, match="removed"):
            function(*[MATRIX] * len(required))


@_each(_select(Form.ARGUMENT, removed=True))
def test_removed_argument_is_gone(change):
    parameters = inspect.signature(_find(change.name)).parameters
    assert change.keyword not in parameters
    assert all(each.kind is not each.VAR_KEYWORD for each in parameters.values())


@_each([each for each in _select(*Form, removed=False) if not each.removed and each.form is not Form.SIGNATURE])
def test_deprecated_api_still_exists(change):
    found = _find(change.name)
    if found is None and not torch.__version__.startswith(TABLE_VERSION):
        pytest.skip("this torch lacks it")
    assert found is not None
    if change.form is Form.ARGUMENT:
        assert change.keyword in inspect.signature(found.__init__ if isinstance(found, type) else found).parameters


@_each([each for each in OF_TORCH if each.keyword == "size_average"])
def test_place_of_the_old_reduction(change):
    assert list(inspect.signature(_find(change.name)).parameters).index("size_average") == change.leading


@_each([each for each in OF_TORCH if any(isinstance(edit, Rewrite) and edit.to for edit in each.edits)])
def test_replacement_exists(change):
    assert _find(change.edits[0].to) is not None


@_each([each for each in OF_TORCH if each.name in SAMPLES])
def test_exact_rewrite_gives_the_same_results(change):
    rewrite = change.edits[0]
    added = eval(f"dict({rewrite.last})")
    result, warned = _warnings_of(_find(rewrite.to or change.name), *SAMPLES[change.name], **added)
    assert rewrite.is_exact
    assert not warned
    torch.testing.assert_close(result, _find(change.name)(*SAMPLES[change.name]))


@_each([each for each in _select(Form.SIGNATURE, removed=False) if "sspaddmm" not in each.name])
def test_old_signature_equals_its_keywords(change):
    def argument(name):
        if name.endswith("="):
            return len(name) / 10
        is_vector = name.startswith("vec") or (name == "self" and "addmv" in change.name)
        is_batch = name.startswith("batch") or (name == "self" and "baddbmm" in change.name)
        return (MATRIX[0] if is_vector else MATRIX[None] if is_batch else MATRIX).clone()

    names = ("self", *change.parameters) if change.name.startswith("Tensor.") else change.parameters
    old, warned = _warnings_of(_find(change.name), *map(argument, names))
    tensors = [argument(name) for name in names if not name.endswith("=")]
    scalars = {name[:-1]: argument(name) for name in names if name.endswith("=")}
    assert "deprecated" in warned
    torch.testing.assert_close(_find(change.name)(*tensors, **scalars), old)


@_each([each for each in _select(Form.OMISSION, removed=False) if each.keyword == "dim"])
def test_implicit_dimension_warns(change):
    found = _find(change.name)
    assert "deprecated" in _warnings_of(found() if isinstance(found, type) else found, MATRIX)[1]


@pytest.mark.parametrize("name", [name for name, (sign, *_) in table_rows("deprecations.tsv") if sign == "raises"])
def test_every_stub_is_an_error(name):
    assert any(each.name == name and each.removed and each.form is Form.CALL for each in CHANGES)
