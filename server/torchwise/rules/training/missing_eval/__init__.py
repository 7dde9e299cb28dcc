from __future__ import annotations

from collections.abc import Iterator

from torchwise.flow.control import nesting
from torchwise.flow.control.object_state import Setting
from torchwise.flow.ir.allowance import attempt
from torchwise.flow.ir.definitions import Function
from torchwise.flow.ir.inquiry import Ref, current, fact, remembered
from torchwise.flow.ir.values import Call
from torchwise.flow.models import modes
from torchwise.flow.models.modes import Mode
from torchwise.flow.resolve import roles
from torchwise.flow.training import model_runs
from torchwise.flow.training.model_runs import Run
from torchwise.rules.rule import Finding, Related, Severity, quote, rule
from torchwise.rules.training.missing_eval import oversight, purpose, repair

#: A unit that evaluates a model turns autograd off, or takes numbers out of the result.
_WORDS = {"no_grad", "inference_mode", "set_grad_enabled", "volatile", "load_state_dict", "item", "numpy", "cpu"}
_WORDS |= {"data", "detach", "tolist", "argmax", "max", "topk", "softmax", "sigmoid", "generate", "predict"}
_WORDS |= {"cross_entropy", "nll_loss", "mse_loss", "train"}
_SWITCHES = ("no_grad", "inference_mode")


@rule(
    Severity.WARNING, needs={*_WORDS, "return", "forward"}, fixes=["eval", "eval-and-restore"], yields_to=["wrong-call"]
)
def missing_eval(call: Call) -> Iterator[Finding]:
    """A model with dropout or batch norm is evaluated in train mode.

    ## Why it matters
    A new Module is in train mode, and loading weights or entering `no_grad` does not change that. Dropout then zeroes
    random activations, so the same input gives a different result each time. Batch norm uses the statistics of the
    batch, and mixes the evaluation data into its running statistics, which end up in the checkpoint.

    It is a hint where the output is never read, and where the function calls `train()` itself for a model that
    is not seen to learn, as an architecture search does.

    ## Example
    ```python
    model = nn.Sequential(nn.Linear(8, 8), nn.Dropout(), nn.Linear(8, 2))
    model.load_state_dict(torch.load("weights.pt"))
    with torch.no_grad():
        print(model(x).argmax(1))
    ```

    ## Instead
    ```python
    model = nn.Sequential(nn.Linear(8, 8), nn.Dropout(), nn.Linear(8, 2))
    model.load_state_dict(torch.load("weights.pt"))
    model.eval()
    with torch.no_grad():
        print(model(x).argmax(1))
    ```

    ## Fix
    Inserts `eval()`. If training can follow with no `train()` in between, it adds that call too.

    ## When to ignore
    For Monte Carlo dropout or test-time adaptation. Calling `train()` for the evaluation says that you mean it, and
    silences the rule, unless the results are then scored as in an ordinary validation.
    """
    fault = _fault(call) if model_runs.may_run_model(call) and _may_evaluate(call.function) else None
    if fault is None or any(_fault(each) for each in model_runs.stretch(call) if each.order < call.order):
        return
    run, setting = fault
    model = quote(model_runs.model_of(call))
    layers = f"its {run.layer.what}" if run.layer.origin else f"any {run.layer.what} in it"
    yield Finding(
        call,
        f"{model} is evaluated in train mode, so {layers} acts as in training; call `eval()`",
        related=[
            Related(
                setting.at, "A new Module starts in train mode" if setting.is_creation else "Train mode is set here"
            ),
            Related(run.layer.origin, f"It has {run.layer.what}"),
        ],
        fixes=[attempt(lambda each: repair.switch_to_eval(call, each), run, None)],
        severity=Severity.HINT if oversight.is_asked_for(run, setting) or purpose.is_never_read(call) else None,
    )


@remembered(on_cycle=False, in_any_run=True)
def _may_evaluate(function: Function) -> bool:
    """By its own words, or as a helper that a file names which turns autograd off."""
    if function.is_module_level or any(map(function.mentions, _WORDS)):
        return True
    if any(map(function.module.mentioning, _SWITCHES)):
        return True
    mentioning = current().program.files_mentioning
    naming = set(mentioning(function.name)) if not roles.module_class(function) else set()
    return any(not naming.isdisjoint(mentioning(word)) for word in _SWITCHES)


@fact(on_cycle=None)
def _fault(call: Ref) -> tuple[Run, Setting[Mode]] | None:
    if model_runs.is_outer_call(call.value) and not purpose.is_plainly_training(call):
        for run in filter(purpose.evaluates, model_runs.runs(call)):
            if (setting := _train_mode(run)) and oversight.is_oversight(run, setting):
                return run, setting
    return None


def _train_mode(run: Run) -> Setting[Mode] | None:
    """What leaves the model in train mode, if nothing that we see leaves it in another."""
    reached = modes.last_settings(run.module)
    # A path that gets its model in another way, such as `torch.load`, excuses no other path.
    settings = [each for each in reached.settings if each.state is Mode.TRAIN or not each.is_creation]
    if not settings:
        return None if reached.settings else oversight.left_by_other_method(run)
    if any(each.state is not Mode.TRAIN for each in settings):
        return None
    setting = min(settings, key=lambda each: each.is_creation)
    is_in_model = roles.module_class(setting.at.value.function) is not None
    if setting.is_creation:  # a part of a larger model gets that one's mode, unless we see the whole one made
        is_part = roles.module_class(nesting.sites(setting.at)[-1].value.function) is not None
        is_doubtful = reached.is_open or reached.is_unseen or is_part or run.layer.origin is None
        return None if is_doubtful or roles.module_class(run.site.value.function) else setting
    # Whoever calls a model's method chooses the mode, and is told there.
    return setting if is_in_model or not roles.module_class(run.site.value.function) else None
