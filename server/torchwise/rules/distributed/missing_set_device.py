from __future__ import annotations

from collections.abc import Iterator, Sequence

from torchwise.fixes import statements
from torchwise.fixes.fix import Fix, unsafe
from torchwise.fixes.imports import spell
from torchwise.flow.control import conditions, timeline
from torchwise.flow.devices import device_of
from torchwise.flow.devices.device import Where
from torchwise.flow.ir.allowance import first
from torchwise.flow.ir.budgets import Budget
from torchwise.flow.ir.inquiry import Ref, current
from torchwise.flow.ir.source_files import Module
from torchwise.flow.ir.values import Call, Const, Item, Name, Store, Value
from torchwise.flow.resolve import constants, roles, sources
from torchwise.flow.resolve.names import callee_name
from torchwise.rules.rule import Finding, Related, Severity, quote, rule
from torchwise.spec import frameworks as spec
from torchwise.spec.libraries.torch_distributed import CLUSTER_VARIABLES, GPU_BACKEND, START, VISIBILITY_VARIABLE

_SET_DEVICE = "torch.cuda.set_device"
_TAKERS = frozenset({"DistributedDataParallel", "FullyShardedDataParallel", "all_reduce", "broadcast", "reduce"})
_FIRST_GPU = ("cuda", "cuda:0", 0)


@rule(Severity.WARNING, on=_TAKERS, fixes=["set-device"])
def missing_set_device(call: Call) -> Iterator[Finding]:
    """Every rank of an NCCL run puts its model or its tensors on the first GPU.

    ## Why it matters
    `.cuda()` and `"cuda"` mean the current device, which is GPU 0 in every process until `torch.cuda.set_device`
    chooses another. NCCL refuses two ranks on one GPU with "Duplicate GPU detected", or hangs, and the other GPUs idle.

    ## Example
    ```python
    torch.distributed.init_process_group("nccl")
    model = nn.parallel.DistributedDataParallel(nn.Linear(8, 1).cuda())
    ```

    ## Instead
    ```python
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    torch.distributed.init_process_group("nccl")
    model = nn.parallel.DistributedDataParallel(nn.Linear(8, 1).cuda())
    ```

    ## Fix
    Calls `set_device` before the process group starts: with `LOCAL_RANK`, which `torchrun` sets, or with the rank that
    the program passes itself. There is none where the code names GPU 0, or places the model before that.

    ## When to ignore
    When each process is started with one visible GPU, or there is one process to a machine.
    """
    move = _on_first_gpu(call)
    if move is None or roles.is_test(call.function):
        return
    files = list(dict.fromkeys([call.function.module, move.value.function.module]))
    starts = [each for each in _calls_near(files, START) if _uses_gpus(each)]
    start = next((each for each in starts if not conditions.exclude_each_other(each, call)), None)
    if start is None or _may_choose_gpu([*files, start.function.module], move):
        return
    earlier = (each for each in call.function.body.calls if each.order < call.order and each.name in _TAKERS)
    if not any(map(_on_first_gpu, earlier)):
        yield Finding(
            move if move.value.function.module is call.function.module else call,
            f"{quote(move)} means the first GPU on every rank, and NCCL needs one for each; "
            "choose it by the local rank, with `torch.cuda.set_device` first",
            related=[Related(start, "The ranks use NCCL"), Related(call, "They meet here")],
            fixes=[_set_device(start, move)],
        )


def _on_first_gpu(call: Call) -> Ref | None:
    """What put the model or tensor that a distributed call takes on GPU 0, or on the current GPU."""
    name, given = callee_name(call), call.argument(0, "module") or call.keywords.get("tensor")
    if given is None or "device_id" in call.keywords or not (spec.syncs_gradients(name) or spec.collective(name)):
        return None
    device = device_of(given)
    if device.where is not Where.NAMED or device.subject is None or device.origin is None:
        return None
    names = [each for each in _device_names(device.subject) if each != "cpu"]
    return device.origin if names and all(each in _FIRST_GPU for each in names) else None


def _device_names(device: Ref) -> Iterator[object]:
    """None for one that is computed."""
    for source in sources.sources(device):
        value = source.value
        if isinstance(value, Call) and (value.name == "cuda" or callee_name(value) == "torch.device"):
            given = value.argument(1, "index") if value.name == "device" else None
            given = given or value.argument(0, "device")
            yield from _device_names(source.at(given)) if given else ["cuda"]
        elif callee_name(value) == "torch.cuda.current_device":
            yield "cuda"
        else:
            yield value.value if isinstance(value, Const) else None


def _uses_gpus(start: Call) -> bool:
    size, backend = start.argument(3, "world_size"), start.argument(0, "backend")
    if size and getattr(constants.constant(size), "value", None) == 1:
        return False
    if backend is None:
        return not start.has_unpacking
    defaults = (each.keywords.get("default") for each in constants.option_declarations(backend))
    options = [*(each.value for each in sources.sources(backend)), *defaults]
    spelled = (each.value if isinstance(each, Const) else getattr(each, "name", "") for each in options)
    return any(GPU_BACKEND in str(each).lower() for each in spelled)


def _may_choose_gpu(files: Sequence[Module], move: Ref) -> bool:
    others = (*(word for word in spec.GPU_CHOOSERS if word != "set_device"), *CLUSTER_VARIABLES)
    if any(_files_near(files, word) for word in others):
        return True
    if any(map(_hides_gpus, _values_near(files, VISIBILITY_VARIABLE))):
        return True
    if any(isinstance(each, Call) and callee_name(each) == "torch.cuda.device" for each in _values_in(files, "device")):
        return True
    setters = (
        each for each in _values_near(files, "set_device") if isinstance(each, Call) and each.name == "set_device"
    )
    return any(not _is_in_vain(each, move) for each in setters)


def _is_in_vain(setter: Call, move: Ref) -> bool:
    is_fixed = bool(setter.args) and isinstance(setter.args[0], Const)
    return is_fixed or timeline.is_before(move, Ref(setter, move.frame))


def _hides_gpus(value: Value) -> bool:
    """It sets the variable, to something else than one fixed list for all ranks."""
    if not (isinstance(value, Const) and value.value == VISIBILITY_VARIABLE):
        return False
    store = value.parent.parent if isinstance(value.parent, Item) else None
    return not (isinstance(store, Store) and constants.constant(store.value))


def _calls_near(files: Sequence[Module], dotted: str) -> list[Call]:
    values = _values_near(files, dotted.rpartition(".")[2])
    return [each for each in values if isinstance(each, Call) and callee_name(each) == dotted]


def _values_near(files: Sequence[Module], word: str) -> Iterator[Value]:
    return _values_in(_files_near(files, word), word)


def _values_in(files: Sequence[Module], word: str) -> Iterator[Value]:
    roots = (root for module in dict.fromkeys(files) for root in module.mentioning(word))
    return (value for root in roots for inner in root.with_nested() for value in inner.body.values)


def _files_near(files: Sequence[Module], word: str) -> list[Module]:
    """Those that hold a word among the files, the ones that they may import, and the ones that may import them."""
    program = current().program
    importers = {path for module in files for path in program.files_mentioning(module.stem)}
    others = filter(None, map(program.module, first(Budget.FILES, program.files_mentioning(word))))
    related = (each for each in others if each.path in importers or any(_may_import(one, each) for one in files))
    return [each for each in dict.fromkeys([*files, *related]) if each.mentioning(word)]


def _may_import(importer: Module, module: Module) -> bool:
    folder = module.path.replace("\\", "/").split("/")[-2]
    return bool(importer.mentioning(module.stem) or importer.mentioning(folder))


def _set_device(start: Call, move: Ref) -> Fix | None:
    device = device_of(move).subject
    names = set(_device_names(device)) if device else {None}
    if names - {"cuda", "cpu"} or "cpu" in names or timeline.is_before(move, Ref(start, move.frame)):
        return None
    setter, rank = spell(_SET_DEVICE, start), start.argument(4, "rank")
    helper = spell("torch.cuda.device_count" if rank else "os.environ", start)
    if start.has_unpacking or (rank and not isinstance(rank, Name)):
        return None
    index = f"{rank.text} % {helper.text}()" if rank else f'int({helper.text}["LOCAL_RANK"])'
    insertion = statements.insert_above(start.statement, f"{setter.text}({index})")
    return unsafe("set-device", "Choose this rank's GPU first", setter.changes, helper.changes, insertion)
