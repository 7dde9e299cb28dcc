"""Writes `signatures.tsv` and `members.tsv` in `spec/tables/` from the installed torch and NumPy.

Given wheels of older releases, it also writes `former.tsv`: what only they accepted.

    pip download --no-deps --only-binary :all: --python-version 3.7 --platform macosx_10_9_x86_64 torch==1.4.0
    python scripts/generate_signatures.py [WHEEL ...]

`spec/tables/signatures.py` explains the notation.
"""

from __future__ import annotations

import ast
import inspect
import pkgutil
import re
import sys
import textwrap
import warnings
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

import numpy
import torch
from generate_spec import SPEC, observe_all, public_callables
from torch import nn
from torch_sources import Parameter, Release, Signature, assigned_attributes, functions_in, parser_signatures

CLASS_HOMES = ("torch.nn", "torch.optim", "torch.optim.lr_scheduler", "torch.utils.data", "torch.distributions")
FUNCTION_HOMES = ("torch.nn.init", "torch.nn.utils", "torch.nn.utils.rnn", "torch.utils.data")
NAMESPACES = ("torch", "torch.cuda", "torch.nn.functional", "torch.nn.init", "torch.utils", *CLASS_HOMES)
PROTOCOLS = {"__call__", "__getitem__", "__iter__", "__len__", "__next__", "__getattr__"}
#: What a parameter takes, where its annotation does not say so. Each key is a pattern for `callable:parameter`.
WANTS = {
    r"torch\.optim\.[A-Z]\w+:params": "P",
    r"torch\.optim\.lr_scheduler\.\w+:optimizer": "O",
    r"torch\.optim\.[A-Z]\w+:lr": "R",
    r"torch\.nn\.Sequential:args": "M",
    r"torch\.nn\.ModuleList:modules": "S",
    r"torch\.nn\.DataParallel:module": "M",
    r"torch\.nn\.(Parameter:data|(RNN|LSTM|GRU)\.forward:input|(RNN|GRU)(Cell)?\.forward:hx)": "T",
    r"torch\.nn\.LSTM(Cell)?\.forward:hx": "H",
    r"torch\.nn\.Module\.load_state_dict:state_dict": "D",
    r"torch\.nn\.\w+:((in|out)_(features|channels)|num_(features|embeddings)|embedding_dim|(input|hidden)_size)": "J",
    r"torch\.(randint|full):size": "Z",
    r"(torch|Tensor)\.(?!type:|to:|view:)\w+:dtype": "Y",
    r"torch\.nn\.(\w+Loss|functional\.\w+):(weight|pos_weight)": "T",
    r"torch\.from_numpy:ndarray": "A",
    r"torch\.(as_)?tensor:data": "V",
    r"torch\.save:f": "F",
    r"torch\.nn\.Identity\.forward:input|.*:\w+_lengths|torch\.(\w+\.)?(is_tensor|numel):\w+": "",
}


def main() -> None:
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    header = f"# torch {torch.__version__.partition('+')[0]}; written by scripts/generate_signatures.py"
    signatures, members = dict(sorted(signature_rows())), dict(sorted(member_rows()))
    takes_numbers = observe_all(_natives(signatures), _takes_number)
    lines = ("\t".join([name, *_spelled(name, found, takes_numbers.get(name))]) for name, found in signatures.items())
    _write("signatures.tsv", header, lines)
    _write("members.tsv", header, (_member_line(name, found, members) for name, found in members.items()))
    if releases := sorted((Release(Path(each)) for each in sys.argv[1:]), key=lambda each: each.order):
        header = f"# torch {' '.join(each.version for each in releases)}; written by scripts/generate_signatures.py"
        _write("former.tsv", header, _former_lines(releases, signatures, members))


def signature_rows() -> Iterator[tuple[str, list[Signature]]]:
    callables = {**public_callables(), "torch.save": torch.save, "torch.load": torch.load}
    for home in FUNCTION_HOMES:
        callables |= {name: each for name, each in _public(home) if inspect.isfunction(each) and _is_torch(each)}
    callables |= {f"torch.nn.Module.{name}": each for name, each in vars(nn.Module).items() if name[0] != "_"}
    for name, cls in _classes():
        callables[name] = cls.__new__ if cls is nn.Parameter else cls.__init__
        if issubclass(cls, nn.Module):
            callables[f"{name}.forward"] = cls.forward
    rows = {name: found for name, function in callables.items() if (found := _signatures(name, function))}
    for short, parsed in parser_signatures(next((Path(torch.__file__).parent / "lib").glob("*torch_python.*"))).items():
        names = (f"{home}.{short}" for home in ("Tensor", "torch", "torch.nn.functional"))
        natives = [rows[name] for name in names if name in rows and rows[name][0].is_native]
        # The stubs leave out deprecated forms, and misname a few parameters.
        missing = [each for each in parsed if not any(one.covers(each) for row in natives for one in row)]
        untyped = {one.name for each in parsed for one in each.parameters if one.annotation == "PyObject*"}
        for row in natives:
            row[:] = [_untyped(each, untyped) for each in row] + [
                each._replace(result=row[0].result) for each in missing
            ]
    yield from rows.items()


def _untyped(signature: Signature, names: set[str]) -> Signature:
    """The parser takes any object for these, whatever the stub says."""
    parameters = (each._replace(annotation="") if each.name in names else each for each in signature.parameters)
    return signature._replace(parameters=tuple(parameters))


def member_rows() -> Iterator[tuple[str, set[str]]]:
    """An instance's attributes are those of its class, and those that the class's code assigns."""
    yield "Tensor", _visible(dir(nn.Parameter))
    yield "numpy.ndarray", _visible(dir(numpy.ndarray))
    for name, cls in _classes():
        if cls is not nn.Parameter and not name.startswith("torch.distributions."):
            found = {*dir(cls), *(each for base in cls.__mro__ if _is_torch(base) for each in _assigned(base))}
            yield name, _visible(found) - ({"__getattr__"} if _has_plain_lookup(cls) else set())
    for name in NAMESPACES:
        module = pkgutil.resolve_name(name)
        inner = (each.name for each in pkgutil.iter_modules(getattr(module, "__path__", ())))
        yield name, {each for each in (*dir(module), *inner) if each[0] != "_"}


def _public(home: str) -> Iterator[tuple[str, Any]]:
    module = pkgutil.resolve_name(home)
    return ((f"{home}.{name}", getattr(module, name)) for name in dir(module) if name[0] != "_")


def _classes() -> Iterator[tuple[str, type]]:
    for name, each in (pair for home in CLASS_HOMES for pair in _public(home)):
        is_at_home = isinstance(each, type) and each.__module__.startswith(name.rpartition(".")[0])
        if is_at_home and (each is nn.Parameter or not issubclass(each, torch.Tensor)):
            yield name, each


def _is_torch(member: Any) -> bool:
    return member.__module__.startswith("torch")


def _has_plain_lookup(cls: type) -> bool:
    return getattr(cls, "__getattr__", None) is nn.Module.__getattr__


def _visible(names: Any) -> set[str]:
    return {each for each in names if each[0] != "_" or each in PROTOCOLS}


@cache
def _assigned(cls: type) -> set[str]:
    try:
        return assigned_attributes(ast.parse(textwrap.dedent(inspect.getsource(cls))))
    except (OSError, TypeError):
        return set()


def _signatures(name: str, function: Any) -> list[Signature]:
    home, _, short = name.rpartition(".")
    if function in (nn.Module.__init__, object.__init__):  # the first takes `*args` only to refuse them
        return [Signature((), "")]
    if name in ("torch.nn.RNN", "torch.nn.LSTM", "torch.nn.GRU"):  # they pass everything on, after a mode
        shared = list(_inspected(nn.RNNBase.__init__, is_method=True).parameters[1:])
        own = [Parameter("nonlinearity", "", True, "")] if short == "RNN" else []
        return [Signature((*shared[:3], *own, *shared[3:]), "")]
    if not inspect.isfunction(function):
        return _declared(function, is_method=home == "Tensor")
    if home == "torch.nn.functional" and "pool" in short:  # dispatched on `return_indices`
        function = getattr(nn.functional, f"_{short}", function)
    is_method = home == "Tensor" or function.__name__ in ("__init__", "__new__") or home.rpartition(".")[2][0].isupper()
    found = _inspected(function, is_method=is_method)
    return [found] if not found.is_open or name in ("torch.nn.Sequential", "torch.utils.data.TensorDataset") else []


def _inspected(function: Callable[..., Any], *, is_method: bool) -> Signature:
    signature = inspect.signature(function)
    stars = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}
    stars[inspect.Parameter.KEYWORD_ONLY] = "keyword"
    parameters = [
        Parameter(each.name, stars.get(each.kind, ""), each.default is not each.empty, _text(each.annotation))
        for each in signature.parameters.values()
    ]
    return Signature(tuple(parameters[is_method:]), _text(signature.return_annotation))


def _text(annotation: Any) -> str:
    return annotation if isinstance(annotation, str) else inspect.formatannotation(annotation)


def _declared(function: Any, *, is_method: bool) -> list[Signature]:
    """A native function cannot be inspected, but torch ships stubs for it."""
    name = getattr(function, "__name__", "")
    if is_method:
        found = _stub("__init__.pyi", "TensorBase").get(name, [])
    elif function is getattr(torch._C._VariableFunctions, name, None):
        found = _stub("_VariableFunctions.pyi", "").get(name, [])
    else:
        found = _stub("_nn.pyi", "").get(name, []) if function is getattr(torch._C._nn, name, None) else []
    return [each._replace(is_native=True) for each in found]


@cache
def _stub(file: str, cls: str) -> dict[str, list[Signature]]:
    tree = ast.parse((Path(torch.__file__).parent / "_C" / file).read_text(encoding="utf-8"))
    scope = next((each for each in tree.body if isinstance(each, ast.ClassDef) and each.name == cls), tree)
    return functions_in(scope)


def _natives(signatures: dict[str, list[Signature]]) -> dict[str, Callable[..., Any]]:
    callables = public_callables()
    return {name: callables[name] for name, found in signatures.items() if found[0].is_native}


def _takes_number(function: Callable[..., Any], *, is_method: bool) -> bool:
    """A few operations turn a number into the tensor that they declare."""
    try:
        function(torch.ones(2) if is_method else 2.0, 2.0)
    except TypeError:
        return False
    except Exception:
        return True
    return True


def _spelled(name: str, signatures: list[Signature], takes_numbers: bool | None) -> list[str]:
    found = []
    for signature in signatures:
        wants = [_want(name, signature, each, bool(takes_numbers)) for each in signature.parameters]
        found.append(" ".join(filter(None, (_notation(signature, wants), _result(signature.result)))) or "-")
    return list(dict.fromkeys(found))


def _notation(signature: Signature, wants: list[str]) -> str:
    positional = [each for each in signature.parameters if each.star in ("", "*")]
    words = ["native"] if signature.is_native else []
    for each, want in zip(signature.parameters, wants, strict=True):
        is_spread = signature.is_native and positional == [each] and not each.star and _is_sizes(each.annotation)
        mark = "+" if is_spread else {"keyword": "."}.get(each.star, each.star)
        words.append(f"{mark}{each.name}{'=' * each.has_default}{want and ':'}{want}")
    return " ".join(words)


def _is_sizes(annotation: str) -> bool:
    return re.search(r"_size|_symsize|Sequence\[.*[iI]nt", annotation) is not None


def _want(name: str, signature: Signature, parameter: Parameter, takes_numbers: bool) -> str:
    for pattern, want in WANTS.items():
        if re.fullmatch(pattern, f"{name}:{parameter.name}"):
            return want
    annotation = parameter.annotation.replace("torch.", "")
    if not signature.is_native:  # Python enforces no annotation, so only the leading inputs count
        return "T" if annotation == "Tensor" and parameter in signature.parameters[:2] else ""
    options = set(re.split(r" \| (?![^\[]*\])", annotation)) - {"None"}
    if options == {"Tensor"}:
        return "N" if takes_numbers else "T"
    if options == {"tuple[Tensor, ...]", "list[Tensor]"}:
        return "L"
    if options and options <= {"_int", "SymInt", "_size", "_symsize", "Sequence[_int | SymInt]"}:
        return "I"
    return "N" if "Tensor" in options and options <= {"Tensor", "Number", "_complex", "SymInt", "SymFloat"} else ""


def _result(annotation: str) -> str:
    annotation = annotation.replace("torch.", "")
    if annotation.startswith(("return_types.", "tuple[")):
        return ">tuple" if annotation.startswith("tuple") else ">named"
    return {"Tensor": ">Tensor", "Size": ">Size", "_int": ">int"}.get(annotation, "")


def _member_line(name: str, found: set[str], members: dict[str, set[str]]) -> str:
    base = "torch.nn.Module" if name != "torch.nn.Module" and found >= members["torch.nn.Module"] else "-"
    return f"{name}\t{base}\t{' '.join(sorted(found - members.get(base, set())))}"


def _former_lines(
    releases: list[Release], signatures: dict[str, list[Signature]], members: dict[str, set[str]]
) -> Iterator[str]:
    for name, current in signatures.items():
        known = list(current)
        for old in (each for release in reversed(releases) for each in release.signatures(name)):
            if not old.is_open and not any(each.covers(old) for each in known):
                known.append(old._replace(is_native=current[0].is_native))
        if spelled := [_notation(each, [""] * len(each.parameters)) or "-" for each in known[len(current) :]]:
            yield "\t".join([f"{name}()", *spelled])
    for name, found in members.items():
        gone = _visible(each for release in releases for each in release.members(name)) - found - {"__getattr__"}
        if gone:
            yield f"{name}\t{' '.join(sorted(gone))}"


def _write(table: str, header: str, lines: Iterator[str]) -> None:
    (SPEC / table).write_text("\n".join([header, *lines, ""]))


if __name__ == "__main__":
    main()
