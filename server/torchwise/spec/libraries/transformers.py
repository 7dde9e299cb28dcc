"""Hugging Face transformers, and the trainers of TRL."""

from torchwise.spec.library import DROPOUT, Collective, Hook, Library

TRAINER = "transformers.Trainer"
#: The keywords of a language model's call, which are also the keys of its batches.
INPUTS, LABELS = "input_ids", "labels"

#: Methods of a tokenizer, and the method of a model that must follow them.
ADDING_TOKENS, RESIZING = ("add_tokens", "add_special_tokens"), "resize_token_embeddings"
#: Tokens that the vocabularies which use them have already.
USUAL_TOKENS = frozenset({"<|endoftext|>", "<s>", "</s>", "<unk>", "[CLS]", "[SEP]", "[UNK]", "[MASK]"})

_IN = r"transformers\.(?:[a-z_0-9]+\.)*"
_MADE = r"(?:\.from_(?:pretrained|config))?"
_HEADS = (
    r"(?:Model|LMHeadModel|For(?:CausalLM|MaskedLM|ConditionalGeneration|PreTraining|QuestionAnswering|MultipleChoice"
    r"|CTC|(?:Sequence|Token|Image|Audio)Classification|ObjectDetection|SemanticSegmentation))"
)
_WITH_DROPOUT = "Bert|Roberta|XLMRoberta|DistilBert|Electra|Deberta|DebertaV2|GPT2|T5|Bart"
#: Decoders of translation and speech models, which compare each position with its own label.
_NOT_SHIFTING = (
    "Bart|BigBirdPegasus|Blenderbot|CpmAnt|Marian|MBart|Musicgen|Mvp|Pegasus|PLBart|ProphetNet|TrOCR|Whisper"
)

LIBRARY = Library(
    respellings={r"transformers\.(?:trainer|training_args|optimization)\.(?=[A-Z])": "transformers."},
    modules=[
        rf"{_IN}\w*PreTrainedModel",
        r"transformers\.AutoModel\w*\.from_(?:pretrained|config)",
        rf"{_IN}(?!TF|Flax|Auto)[A-Z]\w*{_HEADS}{_MADE}",
    ],
    optimizers=[r"transformers\.(?:\w+\.)?(?:AdamW|Adafactor)"],
    schedulers=[r"transformers\.(?:\w+\.)?get_\w*schedule\w*"],
    plain_objects=[r"transformers\.\w*(?:Tokenizer|Processor)\w*(?:\.from_pretrained)?"],
    layers=[r"transformers\.models\.(?:\w+\.)+[A-Z]\w*(?:Layer|Block\w*|Attention|MLP)"],
    classes={r"transformers\.(?:Seq2Seq)?Trainer|trl\.\w*Trainer": TRAINER},
    members={f"{TRAINER}.accelerator": "accelerate.Accelerator"},
    mode_layers={rf"{_IN}(?:{_WITH_DROPOUT}){_HEADS}": DROPOUT},
    start_in_eval_mode=[r"transformers\.[\w.]+\.from_pretrained"],
    load_with_dropout=[r"transformers\.[\w.]+\.from_pretrained"],
    without_dropout=[
        r"(?i:.*(?:llama|mi[sx]tral|qwen|gemma|olmo|deepseek|smol|pythia|bloom|llava|idefics|clip|dinov2|\bvit).*)"
    ],
    shift_labels=[
        rf"{_IN}(?!TF|Flax|{_NOT_SHIFTING}|\w+Assistant)(?:\w+ForCausalLM|(?:GPT2|OpenAIGPT|CTRL|Bert)LMHeadModel){_MADE}"
    ],
    collectives={r"transformers\.Trainer\.(?:train|evaluate|predict)": Collective()},
    main_rank_names=["is_world_process_zero", "is_local_process_zero"],
    gpu_choosers=["TrainingArguments"],
    framework_classes=[r"transformers\.(?:\w+\.)*\w*Trainer", r"trl\.\w*Trainer"],
    hooks={"compute_loss": Hook(has_autograd=True, is_step=False)},
    distributions={"transformers": ["transformers"]},
)
