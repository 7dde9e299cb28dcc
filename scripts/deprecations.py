"""Finds what the installed torch has deprecated or removed. It marks these in several ways, none of them complete."""

from __future__ import annotations

import ast
import importlib
import inspect
import re
import textwrap
import warnings
from collections.abc import Iterator, Mapping, Sequence
from importlib import resources
from typing import Any

import torch

NAMESPACES = """
    torch torch.amp torch.autograd torch.backends.cuda torch.backends.cudnn torch.cpu.amp torch.cuda torch.cuda.amp
    torch.distributed torch.distributed.checkpoint torch.fft torch.func torch.hub torch.jit torch.library torch.linalg
    torch.nn torch.nn.functional torch.nn.init torch.nn.parallel torch.nn.utils torch.nn.utils.rnn
    torch.nn.utils.stateless torch.optim torch.optim.lr_scheduler torch.profiler torch.special torch.testing
    torch.utils.checkpoint torch.utils.data functorch
"""
_SIGNATURE = re.compile(r"^- name: (\w+)\(([^*]*?)\) ->", re.MULTILINE)
_SCALED = re.compile(r"Scalar (?:alpha|beta|value), Tensor")


def deprecation_lines(warned: Mapping[str, Sequence[str]]) -> list[str]:
    """Rows of `name`, how torch shows it, and details. `warned` holds what each operation warned of when it ran."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        rows = [(name, sign, "-") for name, member in _members() if (sign := _sign(name, member, warned.get(name, ())))]
    return ["\t".join(row) for row in sorted({*rows, *_old_signatures()})]


def _members() -> Iterator[tuple[str, Any]]:
    namespaces = {"Tensor": torch.Tensor} | {name: importlib.import_module(name) for name in NAMESPACES.split()}
    for prefix, namespace in namespaces.items():
        for name in dir(namespace):
            if not name.startswith("_") and callable(member := getattr(namespace, name, None)):
                yield f"{prefix}.{name}", member


def _sign(name: str, member: Any, warned: Sequence[str]) -> str | None:
    short = name.rpartition(".")[2]
    says_so = re.compile(rf"\b{short}\b[`'\"(). ]*(?:is|has been) (?:now )?deprecated", re.IGNORECASE)
    if _is_stub(member, is_method=name.startswith("Tensor.")):
        return "raises"
    if any(
        "__deprecated__" in getattr(each, "__dict__", ()) for each in (member, _class_members(member).get("__init__"))
    ):
        return "marked"
    if any(says_so.search(text) for text in warned) or _always_warns(member):
        return "warns"
    page = " ".join(str(member.__doc__).split())
    is_documented = says_so.search(page) or re.search(r"This (?:function|class|method) is deprecated", page)
    return "documented" if is_documented else None


def _class_members(member: Any) -> Mapping[str, Any]:
    return vars(member) if isinstance(member, type) else {}


def _is_stub(member: Any, *, is_method: bool) -> bool:
    """A removed function that is still there, to say so when it is called."""
    if not (inspect.isfunction(member) and "_linalg_utils" in _source(member) + member.__module__):
        return False
    required = [each for each in inspect.signature(member).parameters.values() if each.default is each.empty]
    try:
        member(*[torch.eye(2)] * max(len(required), is_method))
    except Exception as error:
        return "now removed" in str(error)
    return False


def _always_warns(member: Any) -> bool:
    """Its body holds a warning of deprecation outside every condition."""
    source = _source(member) if inspect.isfunction(member) else ""
    if "deprecat" not in source:
        return False
    definition = ast.parse(textwrap.dedent(source)).body[0]
    statements = (ast.unparse(each) for each in getattr(definition, "body", ()) if isinstance(each, ast.Expr))
    return any(re.match(r"(?:warnings\.)?_?warn\w*\(.*deprecat", each) for each in statements)


def _source(function: Any) -> str:
    try:
        return inspect.getsource(function)
    except (OSError, TypeError):
        return ""


def _old_signatures() -> Iterator[tuple[str, str, str]]:
    """Overloads that take a scalar factor before a tensor. Scalars are written with `=`, as their keyword is now."""
    text = resources.files("torchgen").joinpath("packaged/autograd/deprecated.yaml").read_text(encoding="utf-8")
    for name, parameters in _SIGNATURE.findall(text):
        if _SCALED.search(parameters):
            pairs = [each.split() for each in parameters.split(", ")]
            words = [f"{word}=" if kind == "Scalar" else word for kind, word in pairs]
            if hasattr(torch.Tensor, name):
                yield f"Tensor.{name}", "signature", " ".join(word for word in words if word != "self")
            if hasattr(torch, name):
                yield f"torch.{name}", "signature", " ".join(words)
