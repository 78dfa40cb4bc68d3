import atexit
import os
import shutil
import tempfile

# Measured lengths are cached there. Ranks and notebooks inherit the folder.
os.environ["HF_DATASETS_CACHE"] = tempfile.mkdtemp(prefix="hf_samplers_tests_")
atexit.register(shutil.rmtree, os.environ["HF_DATASETS_CACHE"], ignore_errors=True)
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
os.environ.setdefault("MPLBACKEND", "Agg")

import gc
import sys

import pytest
from hypothesis import HealthCheck, settings

from .helpers.workers import stop_workers

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def fresh_accelerate():
    """Accelerate keeps its state in singletons, which would carry over between tests."""
    yield
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)
        state.GradientState._reset_state()


@pytest.fixture(autouse=True)
def no_workers_left():
    yield
    stop_workers()


def pytest_collection_finish():
    gc.freeze()  # Accelerate collects garbage as each run starts, and the imports hold most objects
