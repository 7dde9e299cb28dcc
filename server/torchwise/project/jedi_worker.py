"""The process in which jedi runs. It answers one line of JSON with another, and ends with its input."""

from __future__ import annotations

import json
import os
import re
import shutil
import sys
import threading
from functools import cache
from pathlib import Path
from queue import SimpleQueue

import jedi

#: An attribute that only this kind of object has, and the modules of torch that define it.
_MARKS = {"module": ("named_parameters", "torch.nn.modules."), "tensor": ("masked_fill", "torch.")}
_CLASS = re.compile(rb"\nclass (\w+)")


def main() -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    settings = json.loads(sys.stdin.readline())
    jedi.settings.cache_directory = settings["cache"]
    jedi.settings.auto_import_modules = []
    project = jedi.Project(settings["cache"], sys_path=settings["search_path"], smart_sys_path=False)
    questions: SimpleQueue[str] = SimpleQueue()
    threading.Thread(target=_read, args=(questions,), daemon=True).start()
    while True:
        callee = json.loads(questions.get())
        try:
            answer = describe(callee, project)
        except Exception:
            # A truncated cache never heals by itself.
            shutil.rmtree(settings["cache"], ignore_errors=True)
            answer = describe(callee, project)
        print(json.dumps(answer), file=answers, flush=True)


def describe(callee: str, project: jedi.Project) -> list[str]:
    """What a call gives, if that is known. For a Module, then the file and the name of the callee's definition."""
    callee = _past_stars(callee, project)
    kind = result_kind(callee, project)
    found = _script(callee, "{}", project).goto(follow_imports=True) if kind == "module" else []
    is_written = len(found) == 1 and found[0].module_path and found[0].module_path.suffix == ".py"
    if kind and is_written and found[0].type in ("class", "function") and found[0].parent().type == "module":
        return [kind, str(found[0].module_path), found[0].name]
    return [kind] if kind else []


def _script(callee: str, code: str, project: jedi.Project) -> jedi.Script:
    """`code` with the callee in place of `{}`, imported straight from the deepest module that its name spells."""
    parts = callee.split(".")
    depth = min(_deepest(parts, project)[1], len(parts) - 1) or 1
    head = f"from {'.'.join(parts[:depth])} import {parts[depth]}\n"
    text = head + code.format(".".join(parts[depth:]))
    return jedi.Script(text, project=project, environment=jedi.InterpreterEnvironment())


def _deepest(parts: list[str], project: jedi.Project) -> tuple[Path | None, int]:
    """The last package or module on the disk that a dotted name leads through, and how many parts that takes."""
    for depth in range(len(parts) - 1, 0, -1):
        for stem in (Path(folder, *parts[:depth]) for folder in project.sys_path):
            if found := next((each for each in (stem, stem.with_suffix(".py")) if each.exists()), None):
                return found, depth
    return None, 0


def _past_stars(callee: str, project: jedi.Project) -> str:
    """The full name of a class that a package offers by `import *`, which would have jedi load all of its modules."""
    parts = callee.split(".")
    folder, depth = _deepest(parts, project)
    start = folder / "__init__.py" if folder else None
    text = start.read_bytes() if start and start.is_file() else b""
    if folder is None or b"import *" not in text or re.search(rb"\b%s\b" % re.escape(parts[depth].encode()), text):
        return callee
    homes = _classes_under(folder).get(parts[depth], [])
    return ".".join([*parts[:depth], *homes[0], *parts[depth:]]) if len(homes) == 1 else callee


@cache
def _classes_under(folder: Path) -> dict[str, list[tuple[str, ...]]]:
    """For each name of a top-level class, the modules that define one. Sources of generated modules are left out."""
    found: dict[str, list[tuple[str, ...]]] = {}
    for file in folder.rglob("*.py"):
        is_public = file.stem != "__init__" and not file.stem.startswith("modular_")
        for name in _CLASS.findall(file.read_bytes()) if is_public and file.is_file() else ():
            found.setdefault(name.decode(), []).append(file.relative_to(folder).with_suffix("").parts)
    return found


def result_kind(callee: str, project: jedi.Project) -> str | None:
    def script(suffix: str) -> jedi.Script:
        return _script(callee, "_result = {}()\n_result" + suffix, project)

    inferred = [each for each in script("").infer() if each.name != "NoneType"]
    for kind, (attribute, home) in _MARKS.items() if inferred else ():
        found = script(f".{attribute}").goto()
        if any(f"{each.module_name}.".startswith(home) for each in found):
            is_certain = len(inferred) == 1 or all(each.module_name != "builtins" for each in inferred)
            return kind if is_certain else None
    package = callee.partition(".")[0]
    return "other" if len(inferred) == 1 and inferred[0].module_name.partition(".")[0] == package else None


def _read(questions: SimpleQueue[str]) -> None:
    for line in sys.stdin:
        questions.put(line)
    os._exit(0)  # the parent is gone, even if jedi is still busy
