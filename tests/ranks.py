"""Run a function on real processes. They fork from a server that has done the slow imports."""

import multiprocessing
import os
import pickle
import socket
import tempfile
import time
import traceback
from pathlib import Path

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.preloaded"])


def _run(function, args, rank, size, port, folder):
    multiprocessing.set_start_method("fork", force=True)
    os.environ.update(
        RANK=str(rank),
        LOCAL_RANK=str(rank),
        WORLD_SIZE=str(size),
        LOCAL_WORLD_SIZE=str(size),
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT=str(port),
        ACCELERATE_TORCH_DEVICE="cpu",
    )
    if size == 1:
        for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):
            del os.environ[name]
    import torch.distributed as dist

    try:
        result = function(*args)
        assert size == 1 or dist.get_world_size() == size
        outcome = ("returned", result)
    except Exception as error:
        outcome = ("raised", type(error).__name__, str(error), traceback.format_exc())
    Path(folder, str(rank)).write_bytes(pickle.dumps(outcome))
    if outcome[0] == "returned" and dist.is_initialized():
        dist.barrier()
    # Leaving at once could cut off a rank that is still reading the last exchange.
    deadline = time.monotonic() + 5
    while len(os.listdir(folder)) < size and time.monotonic() < deadline:
        time.sleep(0.01)
    for worker in multiprocessing.active_children():
        worker.kill()
    os._exit(0)


def _outcomes(size, function, args, timeout=240):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:
        ranks = [
            _CONTEXT.Process(target=_run, args=(function, args, rank, size, port, folder))
            for rank in range(size)
        ]
        deadline = time.monotonic() + timeout
        for process in ranks:
            process.start()
        for process in ranks:
            process.join(max(0, deadline - time.monotonic()))
        hung = [process for process in ranks if process.is_alive()]
        for process in hung:
            process.kill()
        assert not hung, "a rank hung"
        files = [Path(folder, str(rank)) for rank in range(size)]
        return [
            pickle.loads(f.read_bytes()) if f.exists() else ("raised", "died", "", "died")
            for f in files
        ]


def on_ranks(size, function, *args):
    """Each rank's result."""
    outcomes = _outcomes(size, function, args)
    failures = [outcome[3] for outcome in outcomes if outcome[0] == "raised"]
    assert not failures, "\n".join(failures)
    return [outcome[1] for outcome in outcomes]


def errors_on_ranks(size, function, *args):
    """Each rank's error, as 'Type: message'. Every rank must raise one."""
    outcomes = _outcomes(size, function, args)
    assert all(outcome[0] == "raised" for outcome in outcomes), outcomes
    return [f"{outcome[1]}: {outcome[2]}" for outcome in outcomes]
