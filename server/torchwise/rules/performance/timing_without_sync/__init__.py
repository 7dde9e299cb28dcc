from __future__ import annotations

from collections.abc import Iterator

from torchwise.fixes import statements
from torchwise.fixes.fix import Fix, unsafe
from torchwise.fixes.imports import spell
from torchwise.flow.control import nesting
from torchwise.flow.devices import Gpu, device_of
from torchwise.flow.ir.inquiry import Ref
from torchwise.flow.ir.values import Call, Name, Op
from torchwise.flow.resolve import kinds
from torchwise.flow.training import events
from torchwise.rules.performance.timing_without_sync import spans
from torchwise.rules.performance.timing_without_sync.spans import Span
from torchwise.rules.rule import Finding, Related, Severity, quote, rule
from torchwise.spec.pytorch.host import CLOCKS


@rule(Severity.WARNING, needs={name.rpartition(".")[2] for name in CLOCKS}, fixes=["synchronize"])
def timing_without_sync(difference: Op) -> Iterator[Finding]:
    """The clock is read while the GPU may still be at work.

    ## Why it matters
    A call on a GPU queues its kernels and returns at once. Unless something waits for them, the clock measures the
    queueing, and the real time is charged to whichever later line first needs the result.

    ## Example
    ```python
    model = nn.Linear(512, 512).cuda()
    batch = torch.randn(64, 512, device="cuda")
    start = time.perf_counter()
    output = model(batch)
    print(time.perf_counter() - start)
    ```

    ## Instead
    ```python
    model = nn.Linear(512, 512).cuda()
    batch = torch.randn(64, 512, device="cuda")
    torch.cuda.synchronize()
    start = time.perf_counter()
    output = model(batch)
    torch.cuda.synchronize()
    print(time.perf_counter() - start)
    ```

    ## Fix
    It waits before both readings, so that earlier work is not counted either. It is unsafe because the measured time
    changes. If the work is not on the current GPU, pass its device to `synchronize`.

    ## When to ignore
    When you mean to measure the time that the CPU spends launching kernels.
    """
    span = spans.measured_span(difference)
    work = spans.unfinished_work(span) if span else None
    if span is None or work is None or _is_repeated(difference, span) or _is_whole_step(span):
        return
    if difference.function.module.mentioning("CUDA_LAUNCH_BLOCKING") or _is_progress_line(difference):
        return
    yield Finding(
        difference,
        f"{quote(difference)} measures only the launch of {quote(work)}, since nothing waits for the GPU to finish",
        related=[Related(work, "queued on the GPU here"), Related(span.end, "the clock is read here")],
        fixes=[_synchronize(span, work)],
    )


def _is_repeated(difference: Op, span: Span) -> bool:
    earlier = difference.function.body.values[span.end.order : difference.order]
    return any(isinstance(each, Op) and spans.measured_span(each) == span for each in earlier)


def _is_progress_line(difference: Op) -> bool:
    """In a training loop, it is formatted beside a tensor such as the loss."""
    beside = difference.parent.children() if difference.parent else ()
    is_beside_tensor = any(isinstance(each, Name) and kinds.is_tensor(each) for each in beside)
    return is_beside_tensor and any(map(events.trains, difference.loops()[:1]))


def _is_whole_step(span: Span) -> bool:
    """It covers all of a training step from the batch's move on, so each turn is charged for the one before it."""
    names = {each.name for each in span.values if isinstance(each, Call)}
    return {"backward", "step"} <= names and not names.isdisjoint({"to", "cuda", "next"})


def _synchronize(span: Span, work: Ref) -> Fix | None:
    site = nesting.sites(work)[-1].value
    if site.statement is span.end.statement or span.end.function.module.mentioning("mps"):
        return None
    cuda = spell("torch.cuda", span.start)
    wait = f"{cuda.text}.synchronize()"
    if not _needs_gpu(work):
        wait = f"if {cuda.text}.is_available():\n{statements.indent_step(span.end.statement)}{wait}"
    readings = [span.end] if _follows_wait(span.start) else [span.start, span.end]
    insertions = (statements.insert_above(each.statement, wait) for each in readings)
    return unsafe("synchronize", "Wait for the GPU before reading the clock", *insertions, cuda.changes)


def _needs_gpu(work: Ref) -> bool:
    """The program cannot run without one, so the wait needs no guard."""
    devices = [device_of(work.at(each)) for each in work.value.children()]
    return any(each.gpu is Gpu.CERTAIN and each.origin and not each.origin.value.guards() for each in devices)


def _follows_wait(reading: Call) -> bool:
    earlier = [call for call in reading.function.body.calls if call.order < reading.order]
    return bool(earlier) and earlier[-1].name == "synchronize"
