"""Runs the claims of `spec/training_stack.py` against torch, and against the libraries where they are installed."""

import pytest

from torchwise.spec import training_stack as spec

torch = pytest.importorskip("torch")
nn = torch.nn
pytestmark = pytest.mark.filterwarnings("ignore")


def _keeps_trained_tensors(model, change):
    before = list(model.parameters())
    changed = change(model)
    trained = [
        each for each in (changed if isinstance(changed, nn.Module) else model).parameters() if each.requires_grad
    ]
    return all(any(each is old for old in before) for each in trained)


def test_the_schedulers_are_all_of_torchs():
    schedules = torch.optim.lr_scheduler
    assert set(schedules.__all__) - {"LRScheduler"} == spec.SCHEDULER_NAMES - spec.WARM_UP_NAMES


@pytest.mark.parametrize(
    ("change", "keeps"),
    [
        (torch.nn.utils.weight_norm, False),
        (lambda model: model.load_state_dict(nn.Linear(2, 2).state_dict(), assign=True), False),
        (lambda model: model.load_state_dict(nn.Linear(2, 2).state_dict()), True),
        (torch.nn.utils.spectral_norm, True),
        (nn.DataParallel, True),
        (lambda model: model.double(), True),
    ],
)
def test_what_replaces_the_weights(change, keeps):
    assert _keeps_trained_tensors(nn.Linear(2, 2), change) is keeps


@pytest.mark.parametrize(
    ("wrap", "name"), [(nn.DataParallel, "torch.nn.DataParallel"), (torch.compile, "torch.compile")]
)
def test_wrappers_prefix_their_keys(wrap, name):
    assert next(iter(wrap(nn.Linear(2, 2)).state_dict())) == f"{spec.WRAPPER_PREFIXES[name]}.weight"


def test_a_scaler_refuses_half_weights():
    model, scaler = nn.Linear(2, 2).half(), torch.amp.GradScaler("cpu")
    scaler.scale(model(torch.ones(2).half()).float().sum()).backward()
    with pytest.raises(ValueError, match="FP16 gradients"):
        scaler.step(torch.optim.SGD(model.parameters(), lr=0.1))


@pytest.mark.libraries
@pytest.mark.parametrize("name", sorted(spec.WARM_UP_NAMES))
def test_warm_ups_start_at_zero(name):
    make = getattr(pytest.importorskip("transformers.optimization"), name)
    optimizer = torch.optim.SGD(nn.Linear(2, 2).parameters(), lr=0.1)
    further = {
        "get_scheduler": {"name": "linear", "num_training_steps": 9},
        "get_constant_schedule_with_warmup": {},
        "get_inverse_sqrt_schedule": {},
        "get_wsd_schedule": {"num_decay_steps": 2, "num_training_steps": 9},
        "get_cosine_with_min_lr_schedule_with_warmup": {"min_lr": 0.01, "num_training_steps": 9},
    }
    make(optimizer=optimizer, num_warmup_steps=3, **further.get(name, {"num_training_steps": 9}))
    assert optimizer.param_groups[0]["lr"] == 0


@pytest.mark.libraries
def test_adapters_are_new_weights_and_load_frozen(tmp_path):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=1, target_modules=["0"])
    assert not _keeps_trained_tensors(nn.Sequential(nn.Linear(2, 2)), lambda model: peft.get_peft_model(model, config))
    peft.get_peft_model(nn.Sequential(nn.Linear(2, 2)), config).save_pretrained(tmp_path)
    for options in ({}, {spec.TRAINABLE_KEYWORD: True}):
        loaded = peft.PeftModel.from_pretrained(nn.Sequential(nn.Linear(2, 2)), tmp_path, **options)
        assert any(each.requires_grad for each in loaded.train().parameters()) is bool(options)
