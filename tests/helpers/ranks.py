"""Run a function on real processes, as the ranks of a job.

The processes fork from a server that has done the slow imports, and they stay for the next call,
which gets a new process group, environment and Accelerate state. Decorate a function with
`in_new_processes` if it changes anything else for good, as patching a module does.
"""

import atexit
import multiprocessing
import os
import pickle
import signal
import socket
import time
import traceback
import warnings
from contextlib import contextmanager
from multiprocessing.connection import wait
from unittest import mock

from .workers import stop_workers

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.helpers.preloaded"])
_TIMEOUT = 100  # seconds
_DIED = ("raised", "died", "", "died")
_idle = []  # processes, each with its pipe, that wait for a call


def in_new_processes(function):
    function.needs_new_processes = True
    return function


@contextmanager
def _as_rank(rank, size, port):
    import torch
    import torch.distributed as dist
    from accelerate.state import AcceleratorState, GradientState

    from hf_samplers.base.rng import fork_rng

    job = {
        "LOCAL_WORLD_SIZE": size,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": port,
        "ACCELERATE_TORCH_DEVICE": "cpu",
    }
    if size > 1:
        job |= {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size}
    environment = mock.patch.dict(os.environ, {name: str(value) for name, value in job.items()})
    with environment, warnings.catch_warnings(), fork_rng():
        yield
    if dist.is_initialized():
        dist.destroy_process_group()
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    torch.compiler.reset()


def _outcome(call, size):
    import torch.distributed as dist

    try:
        function, args = pickle.loads(call)
        result = function(*args)
        assert size == 1 or dist.get_world_size() == size
        return pickle.dumps(("returned", result))
    except Exception as error:
        return pickle.dumps(("raised", type(error).__name__, str(error), traceback.format_exc()))


def _serve(pipe):
    multiprocessing.set_start_method("fork", force=True)
    while True:
        call, rank, size, port = pipe.recv()
        with _as_rank(rank, size, port):
            pipe.send_bytes(_outcome(call, size))
            # Leaving the group at once could cut off a rank that is still reading an exchange.
            stays = pipe.recv()
            stop_workers()
            if not stays:
                break
    os._exit(0)


def _start():
    ours, theirs = _CONTEXT.Pipe()
    process = _CONTEXT.Process(target=_serve, args=(theirs,))
    process.start()
    theirs.close()
    return process, ours


@atexit.register
def _stop_idle():
    for process, _ in _idle:
        process.kill()


def _receive(ranks):
    """Each rank's outcome."""
    outcomes, deadline = {}, time.monotonic() + _TIMEOUT
    while waiting := {rank: own for rank, own in enumerate(ranks) if rank not in outcomes}:
        signs = [sign for process, pipe in waiting.values() for sign in (pipe, process.sentinel)]
        if not wait(signs, 5):
            assert time.monotonic() < deadline, "a rank hung"
            # A rank that has raised leaves, so that those that wait for it fail too.
            for rank, outcome in outcomes.items():
                if outcome[0] == "raised":
                    ranks[rank][0].kill()
        for rank, (process, pipe) in waiting.items():
            is_alive = process.is_alive()
            try:
                if pipe.poll():
                    outcomes[rank] = pickle.loads(pipe.recv_bytes())
                elif not is_alive:
                    outcomes[rank] = _DIED
            except (EOFError, ConnectionError):
                outcomes[rank] = _DIED
    return [outcomes[rank] for rank in range(len(ranks))]


def _outcomes(size, function, args):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    call, shares = pickle.dumps((function, args)), not hasattr(function, "needs_new_processes")
    ranks = [_idle.pop(0) if shares and _idle else _start() for _ in range(size)]
    try:
        for rank, (_, pipe) in enumerate(ranks):
            pipe.send((call, rank, size, port))
        outcomes = _receive(ranks)
    except BaseException:
        for process, _ in ranks:
            process.kill()
        raise
    stay = shares and _DIED not in outcomes and all(process.is_alive() for process, _ in ranks)
    for (process, pipe), outcome in zip(ranks, outcomes, strict=True):
        if outcome != _DIED and process.is_alive():
            pipe.send(stay)
    if stay:
        _idle[:0] = ranks
    return outcomes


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
