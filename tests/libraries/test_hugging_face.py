"""What `spec/` declares of transformers, PEFT and diffusers is true of tiny models that are built from a config."""

import inspect
import pkgutil

import pytest
import torch

from torchwise.spec import frameworks
from torchwise.spec.kinds import Kind, kind_made_by
from torchwise.spec.names import makes_module
from torchwise.spec.pytorch import modes
from torchwise.spec.releases.library_changes import CHANGES

pytestmark = pytest.mark.libraries
transformers = pytest.importorskip("transformers")

SIZES = {"vocab_size": 16, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
WIDE = {**SIZES, "intermediate_size": 8, "num_key_value_heads": 2, "head_dim": 4, "pad_token_id": 0}
BART = {"vocab_size": 16, "d_model": 8, "decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 8}
TOKENS = torch.tensor([[3, 9, 4, 7, 5]])
DECODERS = {
    "GPT2LMHeadModel": SIZES,
    "LlamaForCausalLM": WIDE,
    "Qwen2ForCausalLM": WIDE,
    "MistralForCausalLM": WIDE,
    "BartForCausalLM": BART,
    "PegasusForCausalLM": BART,
}


def _build(name, options):
    cls = getattr(transformers, name)
    return cls(cls.config_class(**options))


def _depends_on_mode(model):
    first, second = (model.train()(TOKENS)[0] for _ in range(2))
    return not torch.equal(first, second)


@pytest.mark.parametrize("name", DECODERS)
def test_which_models_shift_their_labels(name):
    output = _build(name, DECODERS[name]).eval()(TOKENS, labels=TOKENS)
    shifted = torch.nn.functional.cross_entropy(output.logits[0, :-1], TOKENS[0, 1:])
    assert output.loss.requires_grad
    assert torch.allclose(output.loss, shifted) is frameworks.shifts_labels(f"transformers.{name}")


@pytest.mark.parametrize(
    ("name", "options"),
    [("BertModel", WIDE), ("RobertaForMaskedLM", WIDE), *(each for each in DECODERS.items() if "Peg" not in each[0])],
)
def test_which_models_have_dropout(name, options):
    model, dotted = _build(name, options), f"transformers.{name}"
    assert model.training and makes_module(dotted) and modes.starts_in_train_mode(dotted) is _depends_on_mode(model)
    assert frameworks.lacks_dropout(dotted) is not _depends_on_mode(model)


def test_whatever_is_declared_a_model_is_one():
    names = [name for name in dir(transformers) if name.startswith(("Bert", "Llama", "T5", "CLIP"))]
    declared = [name for name in names if makes_module(f"transformers.{name}")]
    assert len(declared) > 15
    assert [name for name in declared if not issubclass(getattr(transformers, name), torch.nn.Module)] == []


def test_a_pretrained_model_starts_in_eval_mode(tmp_path):
    _build("BertModel", WIDE).save_pretrained(tmp_path)
    assert modes.starts_in_eval_mode("transformers.AutoModel.from_pretrained")
    assert not any(each.training for each in transformers.AutoModel.from_pretrained(tmp_path).modules())


def test_a_tokenizers_batch_moves_in_place():
    batch = transformers.BatchEncoding({"input_ids": TOKENS})
    before = batch["input_ids"]
    assert batch.to("meta") is batch and batch["input_ids"].is_meta and not before.is_meta


def test_removed_names_and_keywords_are_gone_and_their_successors_are_there():
    for change in (each for each in CHANGES if each.library == "transformers"):
        found = getattr(transformers, change.last_name, None)
        keywords = inspect.signature(found.__init__).parameters if change.keyword else ()
        assert change.keyword not in keywords if change.keyword else found is None, change
        assert set(change.parameters) <= set(keywords), change


def test_adapters_go_into_the_base_and_a_dropped_merge_leaves_none(tmp_path):
    peft = pytest.importorskip("peft")
    base = _build("GPT2LMHeadModel", SIZES).eval()
    before = base(TOKENS).logits
    tuned = peft.get_peft_model(base, peft.LoraConfig(r=2, init_lora_weights=False, fan_in_fan_out=True))
    assert frameworks.injects_adapter("peft.get_peft_model") and not base.transformer.drop.training
    assert torch.equal(base(TOKENS).logits, tuned(TOKENS).logits) and not torch.equal(base(TOKENS).logits, before)
    with tuned.disable_adapter():
        assert torch.equal(base(TOKENS).logits, before)
    mixin = pytest.importorskip("diffusers.loaders").PeftAdapterMixin
    assert all(hasattr(tuned, name) or hasattr(mixin, name) for name in frameworks.REMOVER_NAMES)
    assert tuned.merge_and_unload() is base and not peft.get_peft_model_state_dict(tuned)


def test_diffusers(tmp_path):
    diffusers = pytest.importorskip("diffusers")
    declared = [name for name in dir(diffusers) if makes_module(f"diffusers.{name}")]
    assert {"UNet2DConditionModel", "AutoencoderKL", "FluxTransformer2DModel"} <= set(declared)
    assert [name for name in declared if not issubclass(getattr(diffusers, name), torch.nn.Module)] == []
    diffusers.AutoencoderKL(block_out_channels=(4,), norm_num_groups=2).save_pretrained(tmp_path)
    assert not diffusers.AutoencoderKL.from_pretrained(tmp_path).training
    assert kind_made_by("diffusers.DDPMScheduler") is Kind.OTHER
    assert not isinstance(diffusers.DDPMScheduler(), torch.optim.lr_scheduler.LRScheduler)


@pytest.mark.parametrize("name", ["transformers.get_scheduler", "diffusers.optimization.get_scheduler"])
def test_schedulers(name):
    pytest.importorskip(name.partition(".")[0])
    optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)])
    made = pkgutil.resolve_name(name)("linear", optimizer, num_warmup_steps=1, num_training_steps=2)
    assert kind_made_by(name) is Kind.SCHEDULER and isinstance(made, torch.optim.lr_scheduler.LRScheduler)
