"""Measured rows on disk, in Datasets' cache folder."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from zipfile import BadZipFile

import datasets
import numpy as np
from datasets.fingerprint import Hasher
from filelock import FileLock

from ..base.files import publish, temporary_beside
from ..base.log import logger
from .rows import Shapes


@dataclass(frozen=True)
class Entry:
    path: Path | None  # None where nothing can be cached
    names: list[str]

    def read(self) -> Shapes | None:
        if self.path is not None:
            # A file that is missing or damaged is made again.
            with suppress(OSError, ValueError, EOFError, BadZipFile), np.load(self.path) as file:
                return dict(zip(self.names, file.values(), strict=True))
        return None

    def write(self, shapes: Shapes) -> None:
        if self.path is None:
            return
        temporary = temporary_beside(self.path)
        try:
            with temporary.open("wb") as file:
                np.savez(file, *shapes.values())
            publish(temporary, self.path)
        except OSError as error:
            with suppress(OSError):
                temporary.unlink()
            logger.warning("The lengths are not cached: %s", error)


@contextmanager
def locked_entry(key: str | None, names: list[str]) -> Iterator[Entry]:
    """Held by one process at a time, so that one measures while the others wait to read."""
    path = None
    with ExitStack() as held:
        if key is not None and datasets.is_caching_enabled():
            folder = Path(datasets.config.HF_DATASETS_CACHE, "hf_samplers")
            file = folder / f"{Hasher.hash([key, names])}.npz"
            try:
                folder.mkdir(parents=True, exist_ok=True)
                held.enter_context(FileLock(file.with_suffix(".lock")))
                path = file
            except (OSError, NotImplementedError) as error:  # read-only, or without locks
                logger.warning("The lengths are not cached: %s", error)
        yield Entry(path, names)
