"""Real processes: sharing the rows, failing, and being killed."""

import os
import signal
import time
from datetime import timedelta

import pytest
import torch.distributed as dist
from accelerate import Accelerator

from hf_samplers import map_in_batches
from hf_samplers.bulk import cache, ranks

from ..helpers.jobs import Noting, expected, sums, table
from ..helpers.ranks import errors_on_ranks, in_new_processes, on_ranks


def run(start, folder, rows=200):
    if start == "group":
        dist.init_process_group("gloo")
    elif start != "nothing":
        Accelerator(cpu=start == "accelerate")
    function, few = Noting(), Noting()
    result = map_in_batches(table(rows), function, max_tokens=400, cache_dir=folder, save_rows=40)
    assert result.to_dict() == expected(table(rows))
    assert map_in_batches(table(1), few, max_tokens=400).to_dict() == expected(table(1))
    if not dist.is_initialized() and "RANK" in os.environ:
        dist.init_process_group("gloo")  # which is still the user's to start
    return function.rows, function.costs, few.rows


@pytest.mark.parametrize("start", ["nothing", "group", "accelerate", "accelerate as if alone"])
def test_ranks_share_the_rows_evenly(start, tmp_path):
    rows, costs, few = zip(*on_ranks(2, run, start, tmp_path), strict=True)
    assert sorted(sum(rows, [])) == list(range(200))
    assert sum(few, []) == [0]
    assert max(sum(costs, [])) <= 400
    assert max(map(sum, costs)) <= 1.15 * min(map(sum, costs))


@in_new_processes
def be_slow(folder):
    dist.init_process_group("gloo")
    dist.group.WORLD.get_group_store().set_timeout(timedelta(seconds=0.2))
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=0.2))
    ranks._HEARTBEAT_SECONDS, ranks._SILENT_SECONDS = 0.05, 1.5
    pauses = [2.0] * dist.get_rank()

    def function(batch):
        time.sleep(pauses.pop() if pauses else 0)
        return sums(batch)

    result = map_in_batches(table(), function, max_tokens=100, cache_dir=folder)
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=60))
    return result.to_dict()


def test_a_slow_rank_is_waited_for(tmp_path):
    assert on_ranks(2, be_slow, tmp_path) == [expected(table())] * 2


def logged(folder, function):
    def run(batch):
        returned = function(batch)
        with (folder / "log").open("a") as log:
            log.write(f"{' '.join(map(str, batch['row'].tolist()))} ")
        return returned

    return run


def read_log(folder):
    return list(map(int, (folder / "log").read_text().split()))


def fail(how, folder):
    rank, data, function, cache_dir = int(os.environ["RANK"]), table(200), sums, folder
    if rank == 1 and how == "function":
        function = Noting(limit=20, error=ZeroDivisionError)
    if rank == 1 and how == "folder":
        cache_dir = folder / "on another node"
    if how == "order":
        data = table(lengths=[5] * 50).shuffle(seed=rank)
    map_in_batches(data, logged(folder, function), max_tokens=100, cache_dir=cache_dir)


def test_an_error_reaches_every_rank_and_loses_nothing(tmp_path):
    errors = errors_on_ranks(2, fail, "function", tmp_path)
    assert errors == ["ZeroDivisionError: On rank 1: stopped", "ZeroDivisionError: stopped"]
    assert sorted(read_log(tmp_path) + run("nothing", tmp_path)[0]) == list(range(200))


@pytest.mark.parametrize(
    ("how", "message"),
    [("folder", "not the folder that rank 0 sees"), ("order", "disagree on the rows' content")],
)
def test_ranks_that_differ_are_refused(how, message, tmp_path):
    assert all(message in error for error in errors_on_ranks(2, fail, how, tmp_path))


@in_new_processes
def be_killed(moment, folder):
    """The last rank dies with half of a file written."""
    ranks._HEARTBEAT_SECONDS, ranks._SILENT_SECONDS = 0.05, 1.5
    fsync, calls = os.fsync, []

    def die_in_time(file):
        calls.append(file)  # for each part: its note, and then the part
        label = folder / "mapped.json"
        is_result = label.exists() and "cut" in label.read_text()
        if {"note": len(calls) == 6, "part": len(calls) == 7, "result": is_result}[moment]:
            os.ftruncate(file, os.fstat(file).st_size // 2)
            os.kill(os.getpid(), signal.SIGKILL)
        fsync(file)

    if os.environ.get("RANK") != "0":
        os.fsync = die_in_time
    map_in_batches(table(200), logged(folder, sums), max_tokens=999, cache_dir=folder, save_rows=16)


@pytest.mark.parametrize(("moment", "size"), [("note", 1), ("part", 2), ("result", 1)])
def test_a_job_killed_in_a_write_continues(moment, size, tmp_path):
    assert errors_on_ranks(1, be_killed, moment, tmp_path) == ["died: "]
    before = read_log(tmp_path)
    after = [row for own in on_ranks(size, run, "nothing", tmp_path) for row in own[0]]
    assert set(before + after) == set(range(200))
    assert len(before) > 32
    assert len(before + after) - 200 <= (0 if moment == "result" else 32)
    assert list(tmp_path.glob(cache.TEMPORARIES)) == []


def test_a_killed_rank_leaves_none_waiting(tmp_path):
    first, second = errors_on_ranks(2, be_killed, "note", tmp_path)
    assert "Rank 1 has sent no heartbeat" in first
    assert second == "died: "
    assert 200 <= len(read_log(tmp_path) + run("nothing", tmp_path)[0]) <= 200 + 32
