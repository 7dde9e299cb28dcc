"""What `spec/` declares of Lightning, Fabric and TorchMetrics is true of a tiny run."""

import inspect
import pkgutil

import pytest
import torch
from torch.utils.data import DataLoader

from torchwise.spec.frameworks import RUNNERS, STAGES, class_made_by
from torchwise.spec.libraries.lightning import CALLBACK, FABRIC, LIBRARY, MODULE
from torchwise.spec.libraries.torchmetrics import METRIC
from torchwise.spec.releases.library_changes import CHANGES, EPOCH_END_ARGUMENTS, EPOCH_END_HOOKS, REMOVED_HOOKS

pytestmark = pytest.mark.libraries
L = pytest.importorskip("lightning")
LOADER = DataLoader(torch.ones(2, 2), batch_size=2)


class Task(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)

    def training_step(self, batch):
        return self.layer(batch).mean()

    def validation_step(self, batch):
        return None

    test_step = predict_step = validation_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1.0)


def _run(cls, stages=("fit", "test", "predict"), **options):
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer, task = L.Trainer(accelerator="cpu", max_epochs=1, num_sanity_val_steps=0, **quiet, **options), cls()
    for stage in stages:
        getattr(trainer, stage)(task, *[LOADER] * (2 if stage == "fit" else 1))
    return task


def _recording(names, seen):
    def hook(name):
        def record(self, *arguments, **_):
            seen.append((name, torch.is_grad_enabled(), self.training))
            return Task.training_step(self, arguments[0]) if name == "training_step" else None

        return record

    return {name: hook(name) for name in names}


def test_hooks_run_in_their_declared_modes_and_order():
    seen = []
    _run(type("Recorded", (Task,), _recording(LIBRARY.hooks, seen)))
    assert set(seen) == {(name, hook.has_autograd, hook.stage == "training") for name, hook in LIBRARY.hooks.items()}
    moments = [name for name, *_ in seen if not name.endswith("_step")]
    assert moments == [name for name in STAGES if not name.endswith("_step")]


def test_removed_hooks_are_refused_or_never_called():
    hooks, seen = {name: hook for (owner, name), hook in REMOVED_HOOKS.items() if owner == MODULE}, []
    _run(type("Silent", (Task,), _recording([name for name, hook in hooks.items() if not hook.is_refused], seen)))
    assert seen == []
    for name in (name for name, hook in hooks.items() if hook.is_refused):
        with pytest.raises(NotImplementedError, match=name):
            _run(type("Refused", (Task,), _recording([name], seen)))
    assert not any(hasattr(L.Callback, name) for owner, name in REMOVED_HOOKS if owner == CALLBACK)


@pytest.mark.parametrize("owner", EPOCH_END_ARGUMENTS)
def test_arguments_of_the_hooks_that_end_an_epoch(owner):
    signatures = (inspect.signature(getattr(pkgutil.resolve_name(owner), name)) for name in EPOCH_END_HOOKS)
    assert {len(each.parameters) - 1 for each in signatures} == {EPOCH_END_ARGUMENTS[owner]}


def test_removed_keywords_are_gone_and_their_successors_are_there():
    for change in (each for each in CHANGES if each.library == "lightning"):
        found = pkgutil.resolve_name(change.name.replace("lightning.", "lightning.pytorch."))
        keywords = inspect.signature(found.__init__).parameters
        assert change.keyword not in keywords and set(change.parameters) <= set(keywords), change


def test_the_trainer_divides_by_the_accumulation_steps():
    torch.manual_seed(0)
    before = Task().layer.bias.item()
    torch.manual_seed(0)
    assert before - _run(Task, ["fit"], accumulate_grad_batches=4).layer.bias.item() == pytest.approx(1 / 4)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "bf16-true"])
def test_when_fabric_refuses_a_plain_backward(precision):
    loss = L.Fabric(accelerator="cpu", precision=precision).setup(torch.nn.Linear(2, 1))(torch.ones(2)).sum()
    if precision in RUNNERS[FABRIC].refusing:
        with pytest.raises(RuntimeError, match=r"fabric\.backward"):
            loss.backward()
    else:
        loss.backward()


def test_a_metric_keeps_every_batch_and_a_clone_has_its_own():
    torchmetrics = pytest.importorskip("torchmetrics")
    metric = torchmetrics.MeanMetric()
    clone = metric.clone()
    assert [metric(1.0), metric(3.0), clone(5.0), metric.compute()] == [1, 3, 5, 2]
    declared = [name for name in torchmetrics.__all__ if class_made_by(f"torchmetrics.{name}") == METRIC]
    assert "Accuracy" in declared and all(issubclass(getattr(torchmetrics, name), torch.nn.Module) for name in declared)


def test_fit_leaves_a_part_in_eval_mode():
    class Pretrained(Task):
        def __init__(self):
            super().__init__()
            self.layer.eval()

    with pytest.warns(UserWarning, match="eval mode"):
        assert not _run(Pretrained, ["fit"]).layer.training
