"""What predicting costs beside the stock Trainer: memory with one long row, and time on two ranks.

    python benchmarks/evaluation.py --rows 50000

The model is one embedding, so that the figures are those of collecting its outputs. Each
measurement has fresh processes (Linux only).
"""

import argparse
import multiprocessing
import os
import socket
import tempfile
import time

import numpy as np
import torch
from datasets import Dataset
from planning import kilobytes
from tables import print_table, processor
from torch.nn.utils.rnn import pad_sequence
from transformers import Trainer

from hf_samplers import SortishTrainer, SortishTrainingArguments

METHODS = {
    "Trainer": (Trainer, {}),
    "default": (SortishTrainer, {}),
    "sortish": (SortishTrainer, {"batching_strategy": "sortish"}),
}


class Lookup(torch.nn.Embedding):
    def forward(self, input_ids: torch.Tensor) -> dict:
        return {"logits": super().forward(input_ids)}


def collate(rows: list[dict]) -> dict:
    return {"input_ids": pad_sequence([torch.tensor(row["input_ids"]) for row in rows], True)}


def predict(method: str, data: Dataset, width: int, place: dict, results) -> None:
    os.environ.update(place)
    torch.set_num_threads(1)
    kind, options = METHODS[method]
    with tempfile.TemporaryDirectory() as folder:
        common = {"eval_do_concat_batches": False, "use_cpu": True, "disable_tqdm": True}
        args = SortishTrainingArguments(folder, **common, dataloader_pin_memory=False, **options)
        trainer = kind(Lookup(2, width), args, collate)
        trainer.predict(data.take(64))  # the first call pays for imports
        with open("/proc/self/clear_refs", "w") as file:
            file.write("5")  # resets the peak
        before, start = kilobytes("VmRSS"), time.process_time()
        trainer.predict(data)
        results.put((time.process_time() - start, (kilobytes("VmHWM") - before) / 1024))


def measure(method: str, data: Dataset, width: int, ranks: int) -> np.ndarray:
    """The seconds of processor time and the added MiB, each the mean over the ranks."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
    job |= {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks)}
    context = multiprocessing.get_context("fork")
    results, processes = context.SimpleQueue(), []
    for rank in range(ranks):
        place = {**job, "RANK": str(rank), "LOCAL_RANK": str(rank)} if ranks > 1 else {}
        processes.append(
            context.Process(target=predict, args=(method, data, width, place, results))
        )
        processes[-1].start()
    for process in processes:
        process.join()
        assert not results.empty(), "a process failed"
    return np.mean([results.get() for _ in processes], axis=0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=50_000)
    options = parser.parse_args()
    lines = []
    for rows in (options.rows // 10, options.rows):
        lengths = np.random.RandomState(0).randint(8, 33, rows)
        one_long = Dataset.from_dict({"input_ids": [[1] * n for n in [*lengths, 4096]]})
        short = one_long.take(rows // 5)
        memory = [measure(method, one_long, 6, ranks=1)[1] for method in METHODS]
        seconds = [measure(method, short, 1024, ranks=2)[0] for method in METHODS]
        lines.append([f"MiB, {rows:,} short rows and one of 4,096", *(f"{x:.0f}" for x in memory)])
        lines.append([f"seconds, {len(short):,} rows on two ranks", *(f"{x:.2f}" for x in seconds)])
    print(processor(), "\n")
    print_table(["", *METHODS], lines)


if __name__ == "__main__":
    main()
