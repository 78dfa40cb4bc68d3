"""Use the global random generators without changing what the code around draws."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only


@dataclass(frozen=True)
class GlobalGenerators:
    """The state of Python's, NumPy's and torch's generators, and of one device's."""

    python: Any
    numpy: Any
    cpu: torch.Tensor
    device: torch.device | None
    on_device: torch.Tensor | None

    @classmethod
    def capture(cls, device: torch.device | None = None) -> "GlobalGenerators":
        on_device = None
        if device is not None and device.type != "cpu":
            on_device = torch.get_device_module(device).get_rng_state(device)
        return cls(
            random.getstate(),
            np.random.get_state(legacy=False),
            torch.get_rng_state(),
            device,
            on_device,
        )

    def save(self, path: Path) -> None:
        """Those of the host, in a form that loads without running code."""
        numpy = tree_map_only(np.ndarray, np.ndarray.tolist, self.numpy)
        torch.save((self.python, numpy, self.cpu), path)

    @classmethod
    def load(cls, path: Path) -> "GlobalGenerators":
        python, numpy, cpu = torch.load(path, weights_only=True)
        return cls(python, numpy, cpu, None, None)

    def have_drawn(self) -> bool:
        """Whether torch's generators have moved since."""
        now = self.capture(self.device)
        pairs = (self.cpu, now.cpu), (self.on_device, now.on_device)
        return any(old is not None and new is not None and not old.equal(new) for old, new in pairs)

    def restore(self) -> None:
        random.setstate(self.python)
        np.random.set_state(self.numpy)
        torch.set_rng_state(self.cpu)
        if self.on_device is not None:
            torch.get_device_module(self.device).set_rng_state(self.on_device, self.device)


def seed_generators(seed: int, device: torch.device | None = None) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if device is not None and device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


@contextmanager
def fork_rng(seed: int | None = None, device: torch.device | None = None) -> Iterator[None]:
    """Whatever the block draws, the code around it never notices. `seed` fixes what it draws."""
    before = GlobalGenerators.capture(device)
    try:
        if seed is not None:
            seed_generators(seed, device)
        yield
    finally:
        before.restore()


def stock_order(rows: int, seed: int) -> np.ndarray:
    """The order that Trainer's and timm's samplers draw from this seed."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randperm(rows, generator=generator, dtype=torch.int32, device="cpu").numpy()


def draw_seed(generator: torch.Generator | None = None) -> int:
    """One seed from `generator`, or from torch's global one."""
    return int(torch.randint(2**62, (), generator=generator, device="cpu"))
