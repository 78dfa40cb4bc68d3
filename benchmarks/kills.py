"""Kill a two-rank run at random moments, resume it each time, and compare its final weights.

    python benchmarks/kills.py --kills 30

A checkpoint is saved after every step, so many kills land inside a save. It needs no data.
"""

import argparse
import json
import multiprocessing
import os
import random
import socket
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from datasets import Dataset
from training import collate
from transformers import GPT2Config, GPT2LMHeadModel, PrinterCallback, TrainerCallback

from hf_samplers import SortishTrainer, SortishTrainingArguments

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["__main__", "torch._dynamo"])


class SaysWhenSaved(TrainerCallback):
    def __init__(self, event):
        self.event = event

    def on_save(self, args, state, control, **kwargs):
        if state.is_world_process_zero:
            self.event.value = 1


def train(rank: int, port: int, folder: Path, epochs: int, saved) -> None:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT=str(port),
        ACCELERATE_TORCH_DEVICE="cpu",
        OMP_NUM_THREADS="1",
    )
    sys.stderr = (folder / f"rank{rank}.log").open("a")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    rng = np.random.RandomState(0)
    data = Dataset.from_dict(
        {"input_ids": [rng.randint(100, size=n) for n in rng.randint(4, 80, 200)]}
    )
    model = GPT2LMHeadModel(
        GPT2Config(vocab_size=100, n_embd=32, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
    )
    args = SortishTrainingArguments(
        str(folder),
        max_tokens_per_batch=200,
        gradient_accumulation_steps=2,
        num_train_epochs=epochs,
        learning_rate=1e-3,
        save_steps=1,
        save_total_limit=1,
        use_cpu=True,
        disable_tqdm=True,
    )
    assert args.world_size == 2
    trainer = SortishTrainer(model, args, collate, data, callbacks=[SaysWhenSaved(saved)])
    trainer.remove_callback(PrinterCallback)
    trainer.train(resume_from_checkpoint=any(folder.glob("checkpoint-*")))
    if rank == 0:
        torch.save((trainer.state.global_step, model.state_dict()), folder / "final.pt")
    trainer.accelerator.wait_for_everyone()


def launch(folder: Path, epochs: int, kill_after: float | None) -> None:
    """Run to the end, or SIGKILL both ranks `kill_after` seconds after this launch's first save."""
    folder.mkdir(exist_ok=True)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    saved = CONTEXT.RawValue("b", 0)
    ranks = [
        CONTEXT.Process(target=train, args=(rank, port, folder, epochs, saved)) for rank in range(2)
    ]
    for rank in ranks:
        rank.start()
    while all(rank.is_alive() for rank in ranks) and not saved.value:
        time.sleep(0.005)
    if kill_after is not None:
        time.sleep(kill_after)
        if not all(rank.is_alive() for rank in ranks):
            sys.exit(
                f"The run ended before it was killed:\n{(folder / 'rank0.log').read_text()[-2000:]}"
            )
        for rank in random.sample(ranks, 2):
            rank.kill()
    for rank in ranks:
        rank.join()


def is_cut(checkpoint: Path) -> bool:
    try:
        return not json.loads((checkpoint / "trainer_state.json").read_text())
    except (OSError, ValueError):
        return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--epochs", type=int, default=25, help="enough to outlast the kills")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as root:
        whole, killed, inside_a_save = Path(root, "whole"), Path(root, "killed"), 0
        launch(whole, options.epochs, None)
        for _ in range(options.kills):
            launch(killed, options.epochs, random.uniform(0, 0.4))
            inside_a_save += any(map(is_cut, killed.glob("checkpoint-*")))
        launch(killed, options.epochs, None)
        (steps, expected), (_, found) = (torch.load(run / "final.pt") for run in (whole, killed))
    difference = max((expected[name] - found[name]).abs().max().item() for name in expected)
    print(f"{steps} steps, {options.kills} kills; {inside_a_save} left a checkpoint incomplete.")
    print(f"Largest difference from the uninterrupted run's weights: {difference}")
    sys.exit(difference != 0)


if __name__ == "__main__":
    main()
