"""What is known about the distributed job around us, without importing Accelerate."""

import os
import sys
from dataclasses import dataclass, replace
from typing import Any

import torch.distributed as dist

from ..base.ranks import in_process_group
from ..base.validation import check_int
from ..planning.settings import MAX_BATCHES_PER_STEP, Settings


def _accelerate_state(name: str) -> dict[str, Any]:
    module = sys.modules.get("accelerate.state")
    # Building the state object to ask it would set up a job where there is none.
    return getattr(module, name)._shared_state if module else {}  # noqa: SLF001


def under_accelerate() -> bool:
    """A state that was made before someone else started the process group knows nothing of it."""
    state = _accelerate_state("PartialState")
    is_stale = in_process_group() and state.get("num_processes") != dist.get_world_size()
    return bool(state) and not is_stale


def processes_per_replica(parallelism: Any, deepspeed: Any = None) -> int:
    """How many neighbouring processes share each batch, by Accelerate's config and its plugin."""
    config = getattr(deepspeed, "deepspeed_config", {})
    if (size := config.get("tensor_parallel", {}).get("autotp_size", 0)) > 1:
        return int(size)
    return int(parallelism.tp_size * parallelism.cp_size) if parallelism else 1


def data_parallel_size() -> int:
    """How many ranks take different batches."""
    if under_accelerate():
        state = _accelerate_state("AcceleratorState")
        plugins = state.get("deepspeed_plugins")
        if isinstance(plugins, dict):
            plugins = next((one for one in plugins.values() if one.selected), None)
        processes: int = _accelerate_state("PartialState")["num_processes"]
        return processes // processes_per_replica(state.get("parallelism_config"), plugins)
    # Before the process group exists, only the launcher's environment tells.
    return dist.get_world_size() if in_process_group() else int(os.environ.get("WORLD_SIZE", 1))


def check_rank(rank: Any, num_replicas: int | None) -> int:
    number = check_int("rank", rank, least=0)
    if num_replicas is not None and number >= check_int("num_replicas", num_replicas):
        raise ValueError(
            f"rank={number} is not among num_replicas={num_replicas} ranks. "
            "Pass num_replicas, or start the process group first."
        )
    return number


def size_and_rank(num_replicas: int | None, rank: int | None) -> tuple[int, int]:
    """The size and the rank as given, else from the process group, else 1 and 0."""
    if num_replicas is None:
        num_replicas = dist.get_world_size() if in_process_group() else 1
    if rank is None:
        rank = dist.get_rank() if in_process_group() else 0
    size = check_int("num_replicas", num_replicas, most=MAX_BATCHES_PER_STEP)
    return size, check_rank(rank, size)


@dataclass(frozen=True)
class Placement:
    """A sampler's rank, and the sizes of its job. What the user left unset is None."""

    num_replicas: int | None
    rank: int | None
    accumulation_steps: int | None

    def __post_init__(self) -> None:
        if self.rank is not None:
            object.__setattr__(self, "rank", check_rank(self.rank, self.num_replicas))

    def applied_to(self, settings: Settings) -> Settings:
        given = {name: size for name, size in vars(self).items() if size is not None}
        given.pop("rank", None)
        return replace(settings, **given)

    def check(self, actual: "Placement") -> None:
        for name, given in vars(self).items():
            if given is not None and getattr(actual, name) not in (None, given):
                raise ValueError(
                    f"The sampler was given {name}={given}, but in this job it is "
                    f"{getattr(actual, name)}. Leave {name} unset, and it is supplied."
                )
