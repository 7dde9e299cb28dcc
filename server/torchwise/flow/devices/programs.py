"""What the files that run together say about devices. A project may hold many programs, tied by their imports."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from torchwise.flow.control import nesting
from torchwise.flow.ir.allowance import allows
from torchwise.flow.ir.budgets import Budget
from torchwise.flow.ir.definitions import Class, Function
from torchwise.flow.ir.inquiry import Ref, current, remembered
from torchwise.flow.ir.sharing import shared
from torchwise.flow.ir.source_files import Module, is_test_file
from torchwise.flow.ir.values import Call, Const, Imported, With
from torchwise.flow.resolve import activations, kinds
from torchwise.flow.resolve.names import callee_name, qualified_name
from torchwise.spec.kinds import Kind
from torchwise.spec.pytorch import devices as table
from torchwise.spec.topics import Topic, suggests


def default_may_differ(maker: Ref) -> bool:
    """`set_default_device` or `with torch.device(..)` may decide where a new tensor or layer goes."""
    sites = nesting.sites(maker)
    contexts = (site.at(each.context) for site in sites for each in site.value.blocks() if isinstance(each, With))
    if any(map(_is_device_context, contexts)):
        return True
    start = sites[-1].value
    setters = (call for name in table.DEFAULT_SETTERS for call in _calls_in_program((current().home, name)))
    return any(not (call.function is start.function and _comes_after(call, start.order)) for call in setters)


def chooses_current_gpu(module: Module) -> bool:
    return bool(_calls_in_program((module, "set_device")))


@remembered(on_cycle=False, in_any_run=True)
def is_cpu_program(cls: Class) -> bool:
    """The files that build the class, or all that can, never speak of a device, and they train it or run it alone."""
    builders = {each.value.function.module for each in activations.instances(cls)}
    if builders and all(each is not cls.module and _trains_on_cpu(each) for each in builders):
        return True
    files = [cls.module]
    for module in files:
        if speaks_of_gpu(module) or not allows(Budget.FILES, len(files)):
            return False
        for importer in _importers(module):
            if speaks_of_gpu(importer):
                return False
            files += [] if importer in files else [importer]
    if any(_spells(module, "backward") for module in files):
        return True
    starts = (root for root in cls.module.mentioning(cls.name) if root.is_module_level or root.name == "main")
    return len(files) == 1 and any(call.name == cls.name for root in starts for call in root.body.calls)


def entry_points(module: Module) -> list[Module]:
    """The files that nothing imports, and whose imports lead to this one. Empty if there are too many to tell."""
    files, found = [module], []
    for each in files:
        if not allows(Budget.PROGRAM, len(files)):
            return []
        importers = [importer for importer in _importers(each) if importer is not each]
        files += [importer for importer in importers if importer not in files]
        found += [] if importers else [each]
    return found


def files_run_by(entry: Module) -> list[Module]:
    """A file with all that it imports. Empty if that is too much to read."""
    paths = [entry.path]
    for module in filter(None, map(current().program.module, paths)):
        paths += [path for path in _imported_paths(module.code) if path not in paths]
        if not allows(Budget.PROGRAM, len(paths)):
            return []
    return list(filter(None, map(current().program.module, paths)))


def _trains_on_cpu(module: Module) -> bool:
    return not (speaks_of_gpu(module) or any(_importers(module))) and _spells(module, "backward")


def speaks_of_gpu(module: Module) -> bool:
    return any(map(module.mentioning, table.GPU_WORDS)) or _spells(module, "to")


def _is_device_context(context: Ref) -> bool:
    value = context.value
    if isinstance(value, Call):
        return callee_name(value) == "torch.device" or value.name in table.DEVICE_CONTEXTS
    return kinds.kind(context) is Kind.DEVICE or suggests(getattr(value, "name", ""), Topic.DEVICE)


def _comes_after(call: Call, order: int) -> bool:
    return call.order > order and not call.loops()


@remembered(on_cycle=(), in_any_run=True)
def _calls_in_program(question: tuple[Module, str]) -> Sequence[Call]:
    """The calls of a name that pick a GPU: in a file, in those that it imports and in those that import it."""
    home, name = question
    found: list[Call] = []
    for module in dict.fromkeys([home, *_files_mentioning(name)]):
        functions = (inner for root in module.mentioning(name) for inner in root.with_nested())
        made = [call for each in functions for call in each.body.calls if call.name == name and not _asks_for_cpu(call)]
        found += made if made and (_leads_to(module, home) or _leads_to(home, module)) else ()
    return found


def _asks_for_cpu(call: Call) -> bool:
    argument = next(iter(call.arguments), None)
    name = argument.value if isinstance(argument, Const) else qualified_name(argument) if argument else None
    return isinstance(name, str) and (name == "cpu" or (name.startswith("torch.") and "cuda" not in name))


def _leads_to(start: Module, goal: Module) -> bool:
    pending = [start] if start is goal or any(_importers(goal)) else []
    for module in pending:
        if module is goal:
            return True
        loaded = filter(None, map(current().program.module, _imported_paths(module.code)))
        pending += [each for each in loaded if each not in pending]
    return False


def _importers(module: Module) -> Iterator[Module]:
    return (each for each in _files_mentioning(module.stem) if module.path in _imported_paths(each.code))


def _files_mentioning(word: str) -> Iterator[Module]:
    program = current().program
    return filter(None, (program.module(path) for path in program.files_mentioning(word) if not is_test_file(path)))


@shared(on_cycle=())
def _imported_paths(code: Function) -> Sequence[str]:
    program, module = current().program, code.module
    scopes = dict.fromkeys([code, *module.mentioning("import")])
    values = (each for scope in scopes for each in (*scope.body.values, *scope.body.star_imports))
    imports = [each for each in values if isinstance(each, Imported)]
    names = ((name, each.level) for each in imports for name in (each.module, f"{each.module}.{each.name}".lstrip(".")))
    paths = dict.fromkeys(program.find_module(name, level, module) for name, level in names)
    return [path for path in paths if path and path.endswith(".py")]


def _spells(module: Module, method: str) -> bool:
    """Unlike a mention, this is not satisfied by prose."""
    roots = module.mentioning(method)
    return any(root.mentions(method) and f".{method}(" in unit.text for root in roots for unit in root.units)
