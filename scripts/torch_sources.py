"""Reads signatures and attributes from the text of torch, for what cannot be inspected: stubs and older releases."""

from __future__ import annotations

import ast
import re
import zipfile
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

#: The files that define what a namespace offers.
_FILES = {
    "torch": r"(__init__\.pyi?|functional\.py|serialization\.py|_C/_VariableFunctions\.pyi)",
    "torch.nn.functional": r"nn/functional\.py",
    "torch.nn.init": r"nn/init\.py",
    "torch.nn.utils": r"nn/utils/\w+\.py",
    "torch.nn.utils.rnn": r"nn/utils/rnn\.py",
    "torch.nn": r"nn/(parameter|modules/\w+|parallel/data_parallel)\.py",
    "torch.optim": r"optim/(?!lr_scheduler)\w+\.py",
    "torch.optim.lr_scheduler": r"optim/lr_scheduler\.py",
    "torch.utils.data": r"utils/data/\w+\.py",
    "torch.distributions": r"distributions/\w+\.py",
    "torch.cuda": r"cuda/(__init__|memory|random)\.py",
    "torch.utils": r"utils/__init__\.py",
    "Tensor": r"(_?tensor\.py|(_C/)?__init__\.pyi)",
}


class Parameter(NamedTuple):
    name: str
    #: "", "*", "**" or "keyword".
    star: str
    has_default: bool
    annotation: str


class Signature(NamedTuple):
    parameters: tuple[Parameter, ...]
    result: str
    is_native: bool = False

    @property
    def is_open(self) -> bool:
        """It says nothing about what it takes."""
        return bool(self.parameters) and all(each.star in ("*", "**") for each in self.parameters)

    def covers(self, other: Signature) -> bool:
        """Every call that fits `other` fits this one."""
        ours, theirs = ([each.name for each in one.parameters if not each.star] for one in (self, other))
        optional = {each.name for each in self.parameters if each.has_default or each.star in ("*", "**")}
        required = {each.name for each in other.parameters if not each.has_default}
        names = {each.name for each in self.parameters}
        has_all = all(each.name in names for each in other.parameters)
        return ours[: len(theirs)] == theirs and has_all and names <= optional | required


def functions_in(scope: ast.Module | ast.ClassDef) -> dict[str, list[Signature]]:
    """Without the `self` of a method."""
    found: dict[str, list[Signature]] = {}
    for node in (each for each in scope.body if isinstance(each, ast.FunctionDef)):
        parameters = tuple(_parameters(node.args))[isinstance(scope, ast.ClassDef) :]
        found.setdefault(node.name, []).append(Signature(parameters, _text(node.returns)))
    return found


def parser_signatures(library: Path) -> dict[str, list[Signature]]:
    """What the argument parser accepts, as the compiled library spells it. It does not say whose function each is."""
    found: dict[str, list[Signature]] = {}
    for name, listed in re.findall(rb"\0(\w+)\(([^\0]+)\)(?:\|deprecated|\|hidden)?(?=\0)", library.read_bytes()):
        words = listed.decode(errors="replace").split(", ")
        matches = [re.fullmatch(r"([\w:<>\[\]?*]+) (\w+)(=.*)?", each) for each in words if each != "*"]
        if all(matches):
            star = words.index("*") if "*" in words else len(words)
            parameters = (
                Parameter(each[2], "keyword" if index >= star else "", bool(each[3]), each[1].rstrip("?"))
                for index, each in enumerate(filter(None, matches))
            )
            found.setdefault(name.decode(), []).append(Signature(tuple(parameters), "", is_native=True))
    return found


def assigned_attributes(tree: ast.AST) -> set[str]:
    found = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and _text(node.value) == "self":
            found.add(node.attr)
        elif isinstance(node, ast.Call) and node.args and isinstance(name := node.args[0], ast.Constant):
            is_setter = getattr(node.func, "attr", "") in ("register_buffer", "register_parameter", "__setattr__")
            found |= {name.value} if is_setter else set()
    return found


class Release:
    """A wheel of torch, for any platform."""

    def __init__(self, wheel: Path) -> None:
        self.version = wheel.name.split("-")[1]
        self.order = [int(each) for each in re.findall(r"\d+", self.version)]
        self._archive = zipfile.ZipFile(wheel)
        self._trees: dict[str, list[ast.Module]] = {}
        self._functions: dict[ast.AST, dict[str, list[Signature]]] = {}

    def signatures(self, name: str) -> list[Signature]:
        home, _, short = name.rpartition(".")
        if home in _FILES and home != "Tensor" and not short[0].isupper():
            return [each for tree in self._files(home) for each in self._functions_in(tree).get(short, ())]
        is_class = short[0].isupper()
        wanted = ("__init__", "__new__") if is_class else (short,)
        lineage = self._lineage(name if is_class else home)
        found = (self._functions_in(cls).get(each) for cls in lineage for each in wanted)
        return next(filter(None, found), [])

    def members(self, name: str) -> Iterator[str]:
        for cls in self._lineage(name):
            yield from (*_defined(cls), *assigned_attributes(cls))
        if name in _FILES and name != "Tensor":
            yield from (each for tree in self._files(name) for each in _defined(tree))
            folder = name.replace(".", "/")
            yield from (found[1] for each in self._paths if (found := re.match(rf"{folder}/(\w+)(/|\.py)", each)))
        # Before there were stubs, only the documentation listed what is native.
        if name in ("torch", "Tensor"):
            docs = self._archive.read(f"torch/_{name.lower()}_docs.py").decode()
            yield from re.findall(r"add_docstr(?:_all)?\(\s*(?:torch\.|['\"])(\w+)", docs)

    @cached_property
    def _paths(self) -> list[str]:
        return self._archive.namelist()

    def _functions_in(self, scope: ast.Module | ast.ClassDef) -> dict[str, list[Signature]]:
        if scope not in self._functions:
            self._functions[scope] = functions_in(scope)
        return self._functions[scope]

    def _lineage(self, name: str) -> list[ast.ClassDef]:
        home, _, short = name.rpartition(".") if name != "Tensor" else (name, "", name)
        known = [each for tree in self._files(home) for each in tree.body if isinstance(each, ast.ClassDef)]
        found = [each for each in known if each.name == short]
        for cls in found:
            bases = {_text(each).partition("[")[0].rpartition(".")[2] for each in cls.bases}
            found += [each for each in known if each.name in bases and each not in found]
        return found

    def _files(self, home: str) -> list[ast.Module]:
        if home not in self._trees:
            paths = [each for each in self._paths if home in _FILES and re.fullmatch(f"torch/{_FILES[home]}", each)]
            texts = (
                re.sub(r"\basync\b(?! (def|with|for))", "async_", self._archive.read(each).decode()) for each in paths
            )
            self._trees[home] = list(map(ast.parse, texts))
        return self._trees[home]


def _parameters(arguments: ast.arguments) -> Iterator[Parameter]:
    positional = [*arguments.posonlyargs, *arguments.args]
    for index, each in enumerate(positional):
        yield Parameter(each.arg, "", index >= len(positional) - len(arguments.defaults), _text(each.annotation))
    if arguments.vararg:
        yield Parameter(arguments.vararg.arg, "*", False, _text(arguments.vararg.annotation))
    for each, default in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True):
        yield Parameter(each.arg, "keyword", default is not None, _text(each.annotation))
    if arguments.kwarg:
        yield Parameter(arguments.kwarg.arg, "**", False, "")


def _defined(scope: ast.Module | ast.ClassDef) -> Iterator[str]:
    for node in scope.body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Import | ast.ImportFrom):
            yield from (each.asname or each.name.partition(".")[0] for each in node.names if each.name != "*")
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            yield from (each.id for each in targets if isinstance(each, ast.Name))


def _text(node: ast.expr | None) -> str:
    return ast.unparse(node) if node else ""
