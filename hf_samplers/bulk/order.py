"""Put saved rows back in order, with only a few megabytes of them in memory at a time.

Rows are split into files by ranges of their numbers, and those again, until a range is small
enough to sort. Every file is read from start to end, and none is mapped.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pyarrow as pa

from .outputs import ROW

_BLOCK_BYTES = 4 * 2**20
_MOST_FILES = 64  # open at once


def read_batches(path: Path) -> Iterator[pa.RecordBatch]:
    with pa.OSFile(str(path)) as file:
        yield from pa.ipc.open_stream(file)


def in_order(
    batches: Iterable[pa.RecordBatch], size: int, rows: range, new_path: Callable[[], Path]
) -> Iterator[pa.Table]:
    """`batches` hold about `size` bytes, and each of `rows` at least once."""
    if size <= _BLOCK_BYTES or len(rows) == 1:
        table = _sorted(list(batches))
        if len(table) != len(rows):
            raise RuntimeError(
                "Saved rows are missing from cache_dir. Call map_in_batches again to run them."
            )
        yield table
        return
    # Ranges differ in size, so aim below a block.
    count = min(math.ceil(1.25 * size / _BLOCK_BYTES), _MOST_FILES, len(rows))
    bounds = rows.start + np.arange(count + 1) * len(rows) // count
    paths = [new_path() for _ in range(count)]
    _distribute(batches, bounds, paths)
    for path, start, stop in zip(paths, bounds[:-1], bounds[1:], strict=True):
        yield from in_order(read_batches(path), path.stat().st_size, range(start, stop), new_path)
        path.unlink()


def _sorted(batches: list[pa.RecordBatch]) -> pa.Table:
    """Without repeats, which a rank that outlived its job may have saved."""
    table = pa.Table.from_batches(batches)
    return table.take(np.unique(table.column(ROW).to_numpy(), return_index=True)[1])


def _blocks(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.Table]:
    held, size = [], 0
    for batch in batches:
        held.append(batch)
        size += batch.nbytes + 1024  # and the objects around its buffers
        if size >= _BLOCK_BYTES:
            yield _sorted(held)
            held, size = [], 0
    if held:
        yield _sorted(held)


def _distribute(batches: Iterable[pa.RecordBatch], bounds: np.ndarray, paths: list[Path]) -> None:
    with ExitStack() as files:
        writers: list[pa.RecordBatchStreamWriter] = []
        for block in _blocks(batches):
            writers = writers or [
                files.enter_context(pa.ipc.new_stream(str(path), block.schema)) for path in paths
            ]
            cuts = np.searchsorted(block.column(ROW).to_numpy(), bounds)
            for writer, start, stop in zip(writers, cuts[:-1], cuts[1:], strict=True):
                if stop > start:
                    writer.write_table(block.slice(start, stop - start))
