"""Makes gloo answer to the name "nccl". It reduces the stand-in's tensors through the host."""

import torch.distributed as dist


def install():
    start, reduce = dist.init_process_group, dist.all_reduce

    def all_reduce(tensor, *args, **kwargs):
        on_host = tensor.cpu()
        reduce(on_host, *args, **kwargs)
        tensor.copy_(on_host)

    dist.init_process_group = lambda backend, **kwargs: start("gloo" if backend == "nccl" else backend, **kwargs)
    dist.all_reduce = all_reduce
