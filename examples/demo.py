"""Trainer against SortishTrainer on two CPU ranks, then a run that is killed and resumed.

    python examples/demo.py

A small Llama learns the bytes of the functions in Python's standard library. Nothing is downloaded.
"""

import ast
import json
import math
import os
import random
import signal
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

ROWS, LONGEST, BATCH_SIZE, RANKS = 800, 768, 8, 2
SAVE_EVERY, KILL_AT = 10, 25
TRAINERS = ("Trainer", "SortishTrainer")


def functions() -> list[list[int]]:
    found = []
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        lines = path.read_bytes().splitlines()
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.FunctionDef):
                found.append(b"\n".join(lines[node.lineno - 1 : node.end_lineno])[:LONGEST])
    return [list(text) for text in random.Random(0).sample(found, ROWS)]


def on_each_rank(folder: Path, runs: list[str]) -> None:
    import torch
    from datasets import Dataset
    from transformers import (
        LlamaConfig,
        LlamaForCausalLM,
        PrinterCallback,
        Trainer,
        TrainerCallback,
        TrainingArguments,
    )

    from hf_samplers import SortishTrainer

    train = Dataset.from_dict({"input_ids": json.loads((folder / "rows.json").read_text())})

    def collate(batch: list[dict]) -> dict:
        ids = [torch.tensor(row["input_ids"]) for row in batch]
        labels = torch.nn.utils.rnn.pad_sequence(ids, batch_first=True, padding_value=-100)
        return {
            "input_ids": labels.clamp(min=0),
            "attention_mask": labels.ge(0).long(),
            "labels": labels,
        }

    class Kill(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            if state.global_step == KILL_AT:
                os.kill(os.getpid(), signal.SIGKILL)

    for run in runs:
        torch.manual_seed(0)
        sizes = {
            "hidden_size": 64,
            "intermediate_size": 128,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
        }
        model = LlamaForCausalLM(LlamaConfig(vocab_size=256, **sizes))
        first = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
        args = TrainingArguments(
            str(folder / ("killed" if run == "resumed" else run)),
            per_device_train_batch_size=BATCH_SIZE,
            num_train_epochs=1,
            learning_rate=1e-3,
            save_steps=SAVE_EVERY,
            logging_steps=1,  # Trainer's mean takes in the other ranks' losses only when it logs
            use_cpu=True,
            disable_tqdm=True,
            ddp_find_unused_parameters=False,
        )
        assert args.world_size == RANKS
        kind = Trainer if run == "Trainer" else SortishTrainer
        trainer = kind(model, args, collate, train)
        if run == "killed":
            trainer.add_callback(Kill)
        trainer.remove_callback(PrinterCallback)
        start = time.perf_counter()
        output = trainer.train(resume_from_checkpoint=run == "resumed")
        seconds = time.perf_counter() - start
        if trainer.is_world_process_zero():
            update = torch.nn.utils.parameters_to_vector(model.parameters()) - first
            result = {"steps": output.global_step, "seconds": seconds, "loss": output.training_loss}
            (folder / f"{run}.json").write_text(json.dumps({**result, "update": update.tolist()}))


def launch(folder: Path, *runs: str, killed: bool = False) -> None:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [
        sys.executable,
        "-m",
        "accelerate.commands.launch",
        "--multi_gpu",
        f"--num_processes={RANKS}",
    ]
    command += [
        "--main_process_ip=127.0.0.1",
        f"--main_process_port={port}",
        __file__,
        str(folder),
        *runs,
    ]
    on_cpu = {"OMP_NUM_THREADS": "1", "ACCELERATE_TORCH_DEVICE": "cpu"}
    result = subprocess.run(command, env=os.environ | on_cpu, capture_output=True, text=True)
    if bool(result.returncode) != killed or (killed and "SIGKILL" not in result.stderr):
        sys.exit(result.stdout + result.stderr)


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "rows.json").write_text(json.dumps(functions()))
        print(
            f"Training on {ROWS} functions with {RANKS} CPU ranks, once with each trainer ...",
            flush=True,
        )
        launch(folder, *TRAINERS, "killed", killed=True)
        stock, ours = (json.loads((folder / f"{run}.json").read_text()) for run in TRAINERS)
        print(f"\n{'':16}{'steps':>6}{'seconds':>9}{'mean loss':>11}")
        for run, own in zip(TRAINERS, (stock, ours), strict=True):
            print(f"{run:16}{own['steps']:6}{own['seconds']:9.1f}{own['loss']:11.4f}")
        apart = math.dist(stock["update"], ours["update"]) / math.hypot(*stock["update"])
        print(f"\nSpeed-up: {stock['seconds'] / ours['seconds']:.1f}×")
        print(f"Difference of the weights, relative to the whole update: {apart:.0e}")
        print(
            f"\nA third run was killed at step {KILL_AT}. Resuming from its last checkpoint ...",
            flush=True,
        )
        launch(folder, "resumed")
        resumed = json.loads((folder / "resumed.json").read_text())
    difference = max(abs(a - b) for a, b in zip(ours["update"], resumed["update"], strict=True))
    print(f"Largest difference from the uninterrupted run's weights: {difference}")
    sys.exit(difference != 0 or apart > 1e-3)


if __name__ == "__main__":
    on_each_rank(Path(sys.argv[1]), sys.argv[2:]) if len(sys.argv) > 1 else main()
