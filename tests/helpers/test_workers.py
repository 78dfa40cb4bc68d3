"""The suite's own clean-up, whose faults would show only now and then, and in another test."""

import multiprocessing
import time
from multiprocessing.util import register_after_fork

from torch.utils.data import DataLoader

from .workers import stop_workers


def test_a_worker_that_is_still_starting_ends_by_itself():
    loader = DataLoader(range(4), num_workers=1, multiprocessing_context="fork")
    register_after_fork(loader, lambda _: time.sleep(0.3))
    others = set(multiprocessing.active_children())
    batches = iter(loader)
    (worker,) = set(multiprocessing.active_children()) - others
    stop_workers()
    assert worker.exitcode == 0
    del batches
