"""The process in which jedi runs. It answers one line of JSON with another, and ends with its input."""

from __future__ import annotations

import json
import os
import shutil
import sys
import threading
from queue import SimpleQueue

import jedi

#: An attribute that only this kind of object has, and the modules of torch that define it.
_MARKS = {"module": ("named_parameters", "torch.nn.modules."), "tensor": ("masked_fill", "torch.")}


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
            answer = result_kind(callee, project)
        except Exception:
            # A truncated cache never heals by itself.
            shutil.rmtree(settings["cache"], ignore_errors=True)
            answer = result_kind(callee, project)
        print(json.dumps(answer), file=answers, flush=True)


def result_kind(callee: str, project: jedi.Project) -> str | None:
    parts = callee.split(".")
    imports = "".join(f"import {'.'.join(parts[:count])}\n" for count in range(1, len(parts)))

    def script(suffix: str) -> jedi.Script:
        code = f"{imports}result = {callee}()\nresult{suffix}"
        return jedi.Script(code, project=project, environment=jedi.InterpreterEnvironment())

    inferred = [each for each in script("").infer() if each.name != "NoneType"]
    for kind, (attribute, home) in _MARKS.items() if inferred else ():
        found = script(f".{attribute}").goto()
        if any(f"{each.module_name}.".startswith(home) for each in found):
            is_certain = len(inferred) == 1 or all(each.module_name != "builtins" for each in inferred)
            return kind if is_certain else None
    return "other" if len(inferred) == 1 and inferred[0].module_name.partition(".")[0] == parts[0] else None


def _read(questions: SimpleQueue[str]) -> None:
    for line in sys.stdin:
        questions.put(line)
    os._exit(0)  # the parent is gone, even if jedi is still busy
