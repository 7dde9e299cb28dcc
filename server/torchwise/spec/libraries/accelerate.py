"""Hugging Face Accelerate."""

from torchwise.spec.library import Collective, Gather, Library, Runner, Sharder

_ACCELERATOR = "accelerate.Accelerator"
_OWN = r"accelerate\.Accelerator\."
_UTILS = r"accelerate\.utils\.(?:operations\.)?"

LIBRARY = Library(
    respellings={r"accelerate\.(?:accelerator|state)\.": "accelerate."},
    plain_objects=[r"accelerate\.(?:Accelerator|PartialState)"],
    classes={r"accelerate\.Accelerator": _ACCELERATOR, r"accelerate\.PartialState": "accelerate.PartialState"},
    usual_names={"accelerator": _ACCELERATOR},
    results_to_keep={
        rf"{_OWN}(?:prepare|prepare_model|prepare_optimizer|prepare_data_loader|prepare_scheduler)": (
            "the originals take no part in distribution, loss scaling or accumulation"
        )
    },
    collectives={
        rf"{_OWN}(?:gather|gather_for_metrics|reduce|pad_across_processes|check_trigger)": Collective(),
        r"accelerate\.(?:Accelerator|PartialState)\.(?:wait_for_everyone|main_process_first)": Collective(),
        rf"{_UTILS}(?:gather|gather_object|reduce|pad_across_processes|broadcast|broadcast_object_list)": Collective(),
    },
    gathers={rf"{_OWN}(?:gather|gather_for_metrics)": Gather(), rf"{_UTILS}(?:gather)": Gather()},
    syncing_wrappers=[rf"{_OWN}(?:prepare|prepare_model)"],
    loader_sharders={rf"{_OWN}(?:prepare|prepare_data_loader)": Sharder(respects_sampler=False)},
    one_rank_decorators=[rf"{_OWN}(?:on_main_process|on_local_main_process)"],
    rank_names=["process_index", "local_process_index"],
    world_size_names=["num_processes"],
    main_rank_names=["is_main_process", "is_local_main_process"],
    distributed_names=["use_distributed"],
    gpu_choosers=["Accelerator", "PartialState"],
    preparing_methods=[
        *("prepare", "prepare_model", "prepare_optimizer", "prepare_data_loader", "prepare_scheduler"),
        "unwrap_model",
    ],
    clipping_methods=["clip_grad_norm_", "clip_grad_value_"],
    bystander_methods=[
        *("accumulate", "no_sync", "autocast", "unwrap_model", "unscale_gradients"),
        *("save_model", "save_state", "get_state_dict", "register_for_checkpointing"),
    ],
    neutral_contexts=["autocast", "accumulate", "no_sync", "main_process_first"],
    backward_runners=["Accelerator"],
    runners={
        _ACCELERATOR: Runner(
            "mixed_precision",
            scaling=["fp16"],
            accumulation_keyword="gradient_accumulation_steps",
            accumulation_plugin=("gradient_accumulation_plugin", "num_steps"),
            unscaling="unscale_gradients",
            clips_like_torch=["clip_grad_norm_", "clip_grad_value_"],
        )
    },
    framework_packages=["accelerate"],
)
