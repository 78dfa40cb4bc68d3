"""Measured rows on disk, under a digest of everything in memory that they can depend on.

Datasets' Hasher alone won't do. It hashes an importable function or class by its name, so it
misses an edit to one, and it takes far longer over a list of tokens than measuring the list does.
"""

import functools
import inspect
import mmap
import os
import pickle
import site
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any
from zipfile import BadZipFile

import datasets
import dill
import numpy as np
import torch
from datasets.fingerprint import Hasher
from filelock import FileLock

from ..base.files import publish, temporary_beside
from ..base.kinds import is_a
from ..base.log import logger
from .rows import Shapes

_INSTALLED = (
    *site.getsitepackages(),
    site.getusersitepackages(),
    sysconfig.get_path("stdlib"),
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
)
_MEMOISED = type(functools.cache(len))
_MANY = 16  # items, from which a container is worth a try as plain data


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


def fingerprint(value: Any) -> str | None:
    """None if `value` holds something whose state can't be read, such as an open file."""
    try:
        return _digest(_Describer, value)
    except Exception:  # users' objects raise all kinds
        return None


def _digest(pickler: type[pickle.Pickler], value: Any) -> str:
    hasher = Hasher()
    pickler(SimpleNamespace(write=hasher.m.update), protocol=5).dump(value)
    return hasher.hexdigest()


class _PlainData(pickle.Pickler):
    """Takes numbers, strings and their containers only, without a Python call for each."""

    def dump(self, value: Any) -> None:
        self.fast = True  # or it would note the address of every list and string
        super().dump(value)

    def reducer_override(self, value: Any) -> Any:
        raise ValueError("not plain data")


class _Describer(pickle.Pickler):
    """Writes a pickle that is only ever hashed, with the user's code in full."""

    def persistent_id(self, value: Any) -> Any:
        kind = type(value)
        if kind in (set, frozenset):  # their order differs from one process to the next
            return sorted(value, key=repr)
        if kind in (list, tuple, dict) and len(value) >= _MANY:
            with suppress(ValueError):
                return _digest(_PlainData, value)
        return None

    def reducer_override(self, value: Any) -> Any:
        state = _state(value)
        # As an object's state, it may refer back to the object.
        return NotImplemented if state is None else (object, (), [state])


def _state(value: Any) -> Any:
    """What stands for `value`, or None where its ordinary pickle says it all."""
    if isinstance(value, FunctionType):
        return _function_state(value)
    if isinstance(value, type):
        if value.__module__ == "builtins":
            return None
        return value.__qualname__, _library(value.__module__) or (value.__bases__, _members(value))
    if isinstance(value, ModuleType):
        return value.__name__, _library(value.__name__) or _members(value)
    if isinstance(value, staticmethod | classmethod | _MEMOISED):
        return [value.__wrapped__]
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, functools.cached_property):
        return [value.func]
    if inspect.ismethod(value):
        return value.__self__, value.__func__
    return _data_state(value)


def _data_state(value: Any) -> Any:
    if isinstance(value, datasets.Dataset):
        # Its own fingerprint has the Hasher's blind spot, and may be random.
        own = {name: part for name, part in vars(value).items() if name != "_fingerprint"}
        return type(value), own, [_file_state(file["filename"]) for file in value.cache_files]
    if isinstance(value, np.ndarray):
        return _mapped_state(value)
    if isinstance(value, torch.Tensor):  # its pickle holds its address
        return [value.numpy(force=True)]
    if is_a(value, "transformers.tokenization_utils_base", "PreTrainedTokenizerBase"):
        return _tokenizer_state(value)
    return None


def _tokenizer_state(tokenizer: Any) -> Any:
    """Without what a call leaves behind: caches, and the backend's truncation and padding."""
    passing = ("cache", "deprecation_warnings", "_tokenizer")
    own = {name: part for name, part in vars(tokenizer).items() if name not in passing}
    if (backend := getattr(tokenizer, "backend_tokenizer", None)) is None:
        return type(tokenizer), own
    stages = backend.normalizer, backend.pre_tokenizer, backend.model, backend.post_processor
    return type(tokenizer), own, stages, sorted(backend.get_added_tokens_decoder().items())


def _file_state(path: Any) -> tuple[str, int, int]:
    file = os.stat(path)
    return os.path.abspath(path), file.st_size, file.st_mtime_ns


def _mapped_state(array: np.ndarray) -> Any:
    """An array that maps a file may be larger than the memory, so the file stands for it."""
    whole = array
    while isinstance(whole.base, np.ndarray):
        whole = whole.base
    if not isinstance(whole.base, mmap.mmap):
        return None
    if not isinstance(whole, np.memmap) or whole.mode != "r":
        raise ValueError("the array may differ from its file")
    start = whole.offset + array.ctypes.data - whole.ctypes.data
    return _file_state(whole.filename), start, array.shape, array.strides, array.dtype


def _function_state(function: FunctionType) -> Any:
    closure = [cell.cell_contents for cell in function.__closure__ or ()]
    # Not by __module__, which a decorator's wrapper takes from the function that it wraps.
    if library := _library(function.__globals__.get("__name__", "")):
        return library, function.__qualname__, closure
    code, known = dill.detect.code(function), function.__globals__
    names = sorted(dill.detect.nestedglobals(code))
    used = [(name, known[name]) for name in names if name in known]
    return Hasher.hash(code), used, closure, function.__defaults__, function.__kwdefaults__


def _library(name: str) -> str | None:
    """The name and version of an installed module. None for the user's own."""
    package = sys.modules.get(name.partition(".")[0])
    file = getattr(sys.modules.get(name), "__file__", None) or ""
    if name.partition(".")[0] in sys.stdlib_module_names or file.startswith(_INSTALLED):
        return f"{name} {getattr(package, '__version__', '')}"
    return None


def _members(owner: Any) -> list[tuple[str, Any]]:
    """What the user wrote in a class or a module, without what Python adds."""
    return [
        (name, member)
        for name, member in vars(owner).items()
        if isinstance(member, FunctionType)
        or not (name.startswith(("__", "_abc_")) or inspect.ismemberdescriptor(member))
    ]
