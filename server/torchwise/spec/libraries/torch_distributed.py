"""torch.distributed, with its wrappers DDP and FSDP."""

from torchwise.spec.library import Collective, Gather, Library

START = "torch.distributed.init_process_group"
GPU_BACKEND = "nccl"
#: The variables through which launchers tell a process who it is.
RANK_VARIABLES = frozenset({"RANK", "LOCAL_RANK", "SLURM_PROCID", "SLURM_LOCALID", "OMPI_COMM_WORLD_RANK"})
WORLD_SIZE_VARIABLES = frozenset({"WORLD_SIZE", "SLURM_NTASKS"})
#: With these a launcher, or the process itself, may leave each rank one visible GPU.
VISIBILITY_VARIABLE, CLUSTER_VARIABLES = "CUDA_VISIBLE_DEVICES", ("SLURM_PROCID", "SLURM_LOCALID")

_DIST = r"torch\.distributed\."
_DDP = r"torch\.nn\.parallel\.DistributedDataParallel"
_FSDP = rf"{_DIST}fsdp\.FullyShardedDataParallel"

LIBRARY = Library(
    respellings={
        rf"{_DIST}distributed_c10d\.": "torch.distributed.",
        rf"{_DIST}fsdp\.fully_sharded_data_parallel\.": "torch.distributed.fsdp.",
        rf"{_DIST}_composable\.fsdp\.": "torch.distributed.fsdp.",
    },
    classes={
        _FSDP: "torch.distributed.fsdp.FullyShardedDataParallel",
        rf"{_DIST}optim\.ZeroRedundancyOptimizer": "torch.distributed.optim.ZeroRedundancyOptimizer",
    },
    collectives={
        rf"{_DIST}(?:barrier|monitored_barrier)": Collective(group=0),
        rf"{_DIST}(?:all_reduce|broadcast|broadcast_object_list|all_to_all)": Collective(group=2),
        rf"{_DIST}(?:all_gather|all_gather_object|all_gather_into_tensor)": Collective(group=2),
        rf"{_DIST}(?:reduce|gather|gather_object|scatter|scatter_object_list)": Collective(group=3),
        rf"{_DIST}(?:reduce_scatter|reduce_scatter_tensor)": Collective(group=3),
        rf"{_DIST}all_to_all_single": Collective(group=4),
        rf"{_DIST}checkpoint\.(?:save|async_save|load)": Collective(unless="no_dist"),
        rf"{_DIST}checkpoint\.state_dict\.(?:get_model_state_dict|get_optimizer_state_dict|get_state_dict)": (
            Collective(only_with="options", needs_shards=True)
        ),
        rf"{_FSDP}\.(?:state_dict|clip_grad_norm_|summon_full_params|optim_state_dict|full_optim_state_dict)": (
            Collective()
        ),
        rf"{_DIST}optim\.ZeroRedundancyOptimizer\.consolidate_state_dict": Collective(),
        r"\.full_tensor": Collective(),
    },
    gathers={rf"{_DIST}(?:all_gather|all_gather_into_tensor)": Gather(fills=True)},
    syncing_wrappers=[_DDP, _FSDP],
    model_sharders=[_FSDP, rf"{_DIST}fsdp\.fully_shard"],
    dataset_sharders=[r"datasets\.distributed\.split_dataset_by_node"],
    rank_names=["get_rank", "get_node_local_rank", "rank", "local_rank", "global_rank"],
    world_size_names=["get_world_size", "world_size"],
    main_rank_names=["is_master", "is_main", "is_primary", "master_process"],
    distributed_names=["is_initialized", "is_available", "distributed", "is_distributed"],
    gpu_choosers=["set_device", "set_device_index", "set_default_device", "init_device_mesh", "deepspeed"],
)
