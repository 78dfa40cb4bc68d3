"""Stop the workers that a test's loaders leave behind."""

import gc
import multiprocessing


def stop_workers():
    """Through their loaders, since torch raises in whatever runs next if a signal ends a worker.

    Left to the garbage collector, each worker of a failed loader would cost five seconds.
    """
    if not any(process.daemon for process in multiprocessing.active_children()):
        return
    for value in gc.get_objects():
        if "_shutdown_workers" in vars(type(value)):
            value._shutdown_workers()
