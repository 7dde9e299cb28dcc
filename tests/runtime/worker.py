"""One warm process with torch imported. It forks for each program, and reads and writes lines of JSON."""

import importlib
import json
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import traceback

import numpy as np
import torch

from tests.runtime import instruments
from tests.runtime.standin import nccl

_DEADLINE_SECONDS = 120


def main():
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    torch.set_num_threads(1)
    gpu = _real_gpu()
    if gpu:
        os.environ["NVIDIA_TF32_OVERRIDE"] = "0"  # results are compared to float32's precision
        os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # an import that asks for CUDA must not start it
        used_device = _used_cuda
    else:
        from tests.runtime.standin.cuda import install, used_device

        install()
    importlib.import_module("torch._dynamo")  # every optimizer imports it, which takes a second

    print(json.dumps({"gpu": gpu, "torch": torch.__version__}), file=answers, flush=True)
    for line in sys.stdin:
        request = json.loads(line)
        environments = _environments(request.pop("ranks"))
        with tempfile.TemporaryDirectory() as folder:
            children = [_start(request, folder, each, used_device, has_gpu=bool(gpu)) for each in environments]
            print(json.dumps(_joined([_outcome(*each) for each in children])), file=answers, flush=True)


def _environments(ranks):
    """What `torchrun` would set for each process. The ranks meet on a free port of the loopback interface."""
    if ranks == 1:
        return [{}]
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1]), "WORLD_SIZE": str(ranks)}
    shared["GLOO_SOCKET_IFNAME"] = socket.if_nameindex()[0][1]
    return [shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(ranks)]


def _start(request, folder, environment, used_device, *, has_gpu):
    report = tempfile.TemporaryFile("w+")  # noqa: SIM115
    if child := os.fork():
        return child, report
    os.chdir(folder)
    os.environ.update(environment)
    signal.alarm(_DEADLINE_SECONDS)
    if environment and not has_gpu:
        nccl.install()
    print(json.dumps(_run(**request) | {"used_device": used_device()}), file=report, flush=True)
    os._exit(0)


def _outcome(child, report):
    with report:
        if status := os.waitpid(child, 0)[1]:
            return {"crash": f"the process ended with status {status}"}
        report.seek(0)
        return json.load(report)


def _joined(outcomes):
    """A failure or a fault on one rank is that of the run. `same` holds that of every rank."""
    failed = [each for each in outcomes if "crash" in each or "error" in each]
    if failed or len(outcomes) == 1:
        return (failed or outcomes)[0]
    flags = {name: any(each[name] for each in outcomes) for name in ("fault", "used_device") if name in outcomes[0]}
    return flags | {"same": [each.get("same") for each in outcomes]}


def _real_gpu():
    """Asked in another process, since a process that has started CUDA cannot fork."""
    if not torch.version.cuda:
        return None
    question = "import torch; print(torch.cuda.get_device_name() if torch.cuda.is_available() else '')"
    return (
        subprocess.run([sys.executable, "-c", question], capture_output=True, text=True, check=True).stdout.strip()
        or None
    )


def _used_cuda():
    return torch.cuda.is_initialized() and torch.cuda.max_memory_allocated() > 0


def _run(program, observer, on_device):
    if on_device:
        torch.set_default_device(torch.device("cuda"))
    for seed in (torch.manual_seed, np.random.seed, random.seed):
        seed(0)
    module = sys.modules["__main__"] = type(sys)("__main__")
    namespace = vars(module)
    sys.argv = ["program.py"]
    try:
        with instruments.watching(observer) as seen:
            exec(compile(program, "program.py", "exec"), namespace)
    except BaseException as error:
        return {"error": f"{type(error).__name__}: {error}", "trace": traceback.format_exc()}
    try:
        namespace |= {"seen": seen, "on_gpu": instruments.on_gpu, "graph_nodes": instruments.graph_nodes}
        exec(compile(observer, "observe.py", "exec"), namespace)
        observed = {name: _plain(namespace[name]) for name in ("same", "measure") if name in namespace}
        return observed | ({"fault": bool(namespace["fault"])} if "fault" in namespace else {})
    except Exception:
        return {"crash": traceback.format_exc()}


def _plain(value):
    """Values alone, without devices, dtypes or the difference between a number and a 0-dim tensor."""
    if isinstance(value, torch.nn.Module):
        return _plain(list(value.state_dict().values()))
    if isinstance(value, torch.Tensor):
        return _plain(value.detach().cpu().tolist())
    if isinstance(value, np.ndarray | np.generic):
        return _plain(value.tolist())
    if isinstance(value, complex):
        return [value.real, value.imag]
    if isinstance(value, dict):
        return [[str(key), _plain(item)] for key, item in value.items()]
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if value is None or isinstance(value, int | float | str):
        return value
    raise TypeError(f"`same` cannot hold a {type(value).__name__}")


if __name__ == "__main__":
    main()
