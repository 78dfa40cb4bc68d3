"""Random streams that are the same on every machine and NumPy version."""

import numpy as np

# One stream per purpose, so that none shifts another.
DRAW, ARRANGE, PILOT, COLLATE, STREAM, MIXTURE = range(6)


def generator(seed: int, *path: int) -> np.random.RandomState:
    """`RandomState` is the one generator whose methods NumPy promises not to change."""
    return np.random.RandomState(np.random.PCG64(np.random.SeedSequence(seed, spawn_key=path)))


def derive(seed: int, *path: int) -> int:
    """A 32-bit seed for someone else's generator."""
    return int(np.random.SeedSequence(seed, spawn_key=path).generate_state(1)[0])
