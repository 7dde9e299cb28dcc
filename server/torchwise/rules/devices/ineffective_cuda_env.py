from __future__ import annotations

import re
from collections.abc import Iterator

import libcst as cst

from torchwise.fixes import expressions, imports, statements
from torchwise.fixes.fix import Fix, unsafe
from torchwise.flow.control import paths
from torchwise.flow.ir.inquiry import Ref, current
from torchwise.flow.ir.values import Binding, Call, Const, Imported, Item, Name, Statement, Store, Value
from torchwise.flow.resolve import constants, roles, sources
from torchwise.flow.resolve.names import callee_name, imported_definitions, qualified_name
from torchwise.rules.rule import Finding, Related, Severity, quote, rule

_CHOOSE_DEVICES = ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER")
_READ_AT_START = (*_CHOOSE_DEVICES, "CUDA_LAUNCH_BLOCKING")
_VARIABLES = (*_READ_AT_START, "PYTORCH_CUDA_ALLOC_CONF", "CUBLAS_WORKSPACE_CONFIG")
_SHELL_SETTING = re.compile(rf"[ \t]*(?:export[ \t]+|set[ \t]+)?({'|'.join(_VARIABLES)})=([\"']?)([\w,:.-]*)\2[ \t]*")
_STARTS_CUDA = re.compile(
    r"torch\.cuda\.(?:init|set_device|current_device|get_device_(?:name|properties|capability)|synchronize|Stream)$"
)
_STARTS_A_PROCESS = ("subprocess", "multiprocessing", "spawn", "Process", "Pool", "system", "ray", "joblib", "execv")


@rule(Severity.WARNING, needs=_VARIABLES, fixes=["environ", "move"])
def ineffective_cuda_env(step: Binding | Store | Call | Name) -> Iterator[Finding]:
    """A CUDA setting is made in a way, or at a time, that CUDA never sees.

    ## Why it matters
    CUDA reads `CUDA_VISIBLE_DEVICES` and `CUDA_LAUNCH_BLOCKING` from the environment of the process, once, when it
    starts. A Python variable of that name is not in the environment. `!export` changes only a shell that exits at
    once. A change to `os.environ` after the first use of the GPU comes too late, and for the choice of devices
    `torch.cuda.is_available()` already counts as a use.

    ## Example
    ```python
    CUDA_LAUNCH_BLOCKING = 1
    ```

    ## Instead
    ```python
    os.environ["CUDA_LAUNCH_BLOCKING"] = "1"
    ```

    ## When to ignore
    When the setting is meant for a child process that a library starts.
    """
    if isinstance(step, Binding):
        yield from _python_variable(step) if step.name in _VARIABLES else ()
    elif isinstance(step, Name):
        yield from _shell_line(step) if step.name == "_" and step.function.module.document.is_notebook else ()
    elif isinstance(step, Call) and step.name == "system":
        yield from _shell_call(step)
    elif name := _variable_set_by(step):
        yield from _set_late(step, name)


def _python_variable(binding: Binding) -> Iterator[Finding]:
    function, value = binding.function, binding.value
    if not isinstance(value, Const) or value.value in (None, binding.name) or function.body_of or _is_read(binding):
        return
    setting = int(value.value) if isinstance(value.value, bool) else value.value
    os = imports.spell("os.environ", binding)
    edit = expressions.replace(binding.statement.place, f'{os.text}["{binding.name}"] = "{setting}"')
    is_simple = isinstance(node := binding.statement.node, cst.Assign) and node.value is value.node
    is_fixable = is_simple and len(binding.statement.values) == 2 and re.fullmatch(r"[\w,:. -]*", str(setting))
    is_late = binding.name in _READ_AT_START and _cuda_start(binding, binding.name)
    yield Finding(
        binding,
        f"`{binding.name}` is only a Python variable here; CUDA reads it from `os.environ`, before its first use",
        fixes=[unsafe("environ", "Set it in `os.environ`", edit, os.changes) if is_fixable and not is_late else None],
    )


def _is_read(binding: Binding) -> bool:
    """Code reads the variable, or may: another file or a string, such as a shell line's `$NAME`, names it."""
    module, name = binding.function.module, binding.name
    scopes = [inner for root in module.mentioning(name) for inner in root.with_nested()]
    if any(scope.body.reads_of(name) for scope in scopes):
        return True
    if any(re.search(rf"[${{]{name}|environ.*{name}", cell) for cell in module.document.cells):
        return True
    program = current().program
    importers = set(program.files_mentioning(module.stem))
    return any(path != module.path and path in importers for path in program.files_mentioning(name))


def _shell_line(mask: Name) -> Iterator[Finding]:
    """A notebook's shell line reaches the analysis as `_`, so its text is read as it was written."""
    if not mask.is_discarded:
        return
    line = mask.statement.unit.written[mask.place.start :].splitlines()[0].rstrip()
    if line.startswith("!") and (setting := _SHELL_SETTING.fullmatch(line, 1)):
        place, magic = mask.place._replace(end=mask.place.start + len(line)), f"%env {setting[1]}={setting[3]}"
        yield Finding(
            place,
            f"`{line}` sets the variable in a shell that exits at once; the notebook's CUDA never sees it",
            fixes=[unsafe("environ", f"Write `{magic}`", expressions.replace(place, magic))],
        )


def _shell_call(call: Call) -> Iterator[Finding]:
    command = call.argument(0)
    setting = _SHELL_SETTING.fullmatch(str(command.value)) if isinstance(command, Const) else None
    if setting and callee_name(call) == "os.system" and call.is_discarded:
        os = imports.spell("os.environ", call)
        edit = expressions.replace(call, f'{os.text}["{setting[1]}"] = "{setting[3]}"')
        is_late = _cuda_start(call, setting[1])
        yield Finding(
            call,
            f"{quote(call)} sets the variable in a shell that exits at once; this process's CUDA never sees it",
            fixes=[None if is_late else unsafe("environ", "Set it in `os.environ`", edit, os.changes)],
        )


def _variable_set_by(step: Store | Call) -> str | None:
    key: Value | None = None
    if isinstance(step, Store) and isinstance(step.target, Item) and isinstance(step.target.index, Const):
        key = step.target.index if qualified_name(step.target.base) == "os.environ" else None
    elif isinstance(step, Call) and step.name in ("setdefault", "putenv"):
        key = step.argument(0) if callee_name(step) in ("os.environ.setdefault", "os.putenv") else None
    return str(key.value) if isinstance(key, Const) and key.value in _READ_AT_START else None


def _set_late(step: Store | Call, name: str) -> Iterator[Finding]:
    module = step.function.module
    if roles.is_test(step.function) or any(module.mentioning(word) for word in _STARTS_A_PROCESS):
        return
    if (start := _cuda_start(step, name)) and not _is_set_before(start, step, name):
        yield Finding(
            step.target if isinstance(step, Store) else step,
            f"`{name}` is set after {quote(start)} has started CUDA, so it has no effect",
            related=[Related(start, "CUDA starts here")],
            fixes=[_move_up(step, name)],
        )


def _is_set_before(start: Value, step: Store | Call, name: str) -> bool:
    """The function that starts CUDA first makes the very same setting, so that repeating it does no harm."""
    earlier = (each for each in start.function.body.stores if each.order < start.order)
    return isinstance(step, Store) and any(
        _variable_set_by(each) == name and constants.is_same_expression(each.value, step.value) for each in earlier
    )


def _cuda_start(step: Value, name: str) -> Value | None:
    found = paths.look_back(step, lambda each: _started_by(each, name) is not None)
    is_ever_in_time = found.reaches_end or found.reaches_unseen
    hits = [hit for hit in found.hits if hit.value.function is step.function or not is_ever_in_time]
    return _started_by(hits[0], name) if hits else None


def _started_by(ref: Ref, name: str) -> Value | None:
    """The call that starts CUDA: this step, or the top-level code of the file that it imports from."""
    step = ref.value
    if isinstance(step, Binding) and isinstance(step.value, Imported):
        for definition in imported_definitions(step.value)[:1]:
            top_level = definition.function.module.code.body.calls
            return next((call for call in top_level if not call.guards() and _starts_cuda(Ref(call), call, name)), None)
    return step if isinstance(step, Call) and _starts_cuda(ref, step, name) else None


def _starts_cuda(ref: Ref, call: Call, name: str) -> bool:
    callee = callee_name(call)
    if callee == "torch.cuda.is_available":
        return name in _CHOOSE_DEVICES and not call.function.module.mentioning("PYTORCH_NVML_BASED_CUDA_CHECK")
    if _STARTS_CUDA.match(callee) or (call.name == "cuda" and call.receiver and not callee):
        return True
    is_move = call.name == "to" and call.receiver is not None
    device = call.argument(0 if is_move else None, "device") if is_move or callee.startswith("torch.") else None
    return device is not None and _names_cuda(ref.at(device))


def _names_cuda(device: Ref) -> bool:
    for source in sources.local_sources(device):
        value = source.value
        if isinstance(value, Call) and callee_name(value) == "torch.device" and value.args:
            if _names_cuda(source.at(value.args[0])):
                return True
        elif (literal := constants.constant(source)) and str(literal.value).startswith("cuda"):
            return True
    return False


def _move_up(step: Store | Call, name: str) -> Fix | None:
    """To just below the last import before CUDA starts, if the statement depends on nothing else."""
    statement = step.statement
    names = [each for each in statement.values if isinstance(each, Name)]
    if len(names) != 1 or not step.function.is_module_level or statement.parent:
        return None
    anchor: Statement | None = None
    for earlier in statement.siblings[: statement.siblings.index(statement)]:
        if not isinstance(earlier.node, cst.Import | cst.ImportFrom):
            if any(isinstance(each, Call) for each in earlier.walk()):
                break
        elif any(_started_by(Ref(each), name) for each in earlier.values):
            break
        else:
            anchor = earlier
    has_os = anchor and all(each and each.order <= anchor.values[-1].order for each in names[0].definitions)
    return unsafe("move", "Set it before CUDA starts", statements.move(statement, below=anchor)) if has_os else None
