"""Trainer against SortishTrainer on two CPU ranks, then a run that is killed and resumed.

    python examples/demo.py

A small Llama learns the bytes of the functions in Python's standard library. Nothing is downloaded.
"""

import ast
import json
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

ROWS, HELD_OUT, LONGEST, BATCH_SIZE, ACCUMULATION, RANKS = 800, 100, 768, 4, 2, 2
SAVE_EVERY, KILL_AT = 10, 25


def functions() -> list[list[int]]:
    found = []
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        lines = path.read_bytes().splitlines()
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.FunctionDef):
                found.append(b"\n".join(lines[node.lineno - 1 : node.end_lineno])[:LONGEST])
    return [list(text) for text in random.Random(0).sample(found, ROWS + HELD_OUT)]


def on_each_rank(folder: Path, runs: list[str]) -> None:
    import torch
    from datasets import Dataset
    from transformers import (
        LlamaConfig,
        LlamaForCausalLM,
        PrinterCallback,
        Trainer,
        TrainerCallback,
    )

    from hf_samplers import SortishTrainer, SortishTrainingArguments, make_report

    rows = json.loads((folder / "rows.json").read_text())
    train, held_out = (
        Dataset.from_dict({"input_ids": part}) for part in (rows[:ROWS], rows[ROWS:])
    )
    # The budget that takes as many steps as the stock Trainer, so that the losses compare.
    budget = make_report(
        train, batch_size=BATCH_SIZE, num_replicas=RANKS, accumulation_steps=ACCUMULATION
    ).budget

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
        model, masks = LlamaForCausalLM(LlamaConfig(vocab_size=256, **sizes)), []
        hook = model.register_forward_pre_hook(
            lambda _, args, inputs, masks=masks: masks.append(inputs["attention_mask"]),
            with_kwargs=True,
        )
        args = SortishTrainingArguments(
            str(folder / ("killed" if run == "resumed" else run)),
            max_tokens_per_batch=budget,  # Trainer ignores this, and SortishTrainer the next
            per_device_train_batch_size=BATCH_SIZE,
            gradient_accumulation_steps=ACCUMULATION,
            num_train_epochs=1,
            learning_rate=3e-3,
            save_steps=SAVE_EVERY,
            use_cpu=True,
            disable_tqdm=True,
            ddp_find_unused_parameters=False,
        )
        assert args.world_size == RANKS
        kind = Trainer if run == "Trainer" else SortishTrainer
        trainer = kind(model, args, collate, train, callbacks=[Kill()] * (run == "killed"))
        trainer.remove_callback(PrinterCallback)
        start = time.perf_counter()
        steps = trainer.train(resume_from_checkpoint=run == "resumed").global_step
        seconds = time.perf_counter() - start
        hook.remove()
        counts = torch.tensor([[mask.sum(), mask.numel()] for mask in masks])
        real, paid = trainer.accelerator.gather(
            counts.view(1, -1, ACCUMULATION, 2).sum(dim=2)
        ).unbind(dim=2)
        judge = SortishTrainer(model, args, collate)
        judge.remove_callback(PrinterCallback)
        loss = judge.evaluate(held_out)["eval_loss"]
        if trainer.is_world_process_zero():
            useful = (real.sum() / (RANKS * paid.max(dim=0).values.sum())).item()
            result = {"steps": steps, "seconds": seconds, "useful": useful, "loss": loss}
            weights = torch.cat([weight.flatten() for weight in model.parameters()]).tolist()
            (folder / f"{run}.json").write_text(json.dumps({**result, "weights": weights}))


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
        launch(folder, "Trainer", "SortishTrainer", "killed", killed=True)
        print(f"\n{'':16}{'steps':>6}{'seconds':>9}{'useful share':>14}{'held-out loss':>15}")
        for run in ("Trainer", "SortishTrainer"):
            r = json.loads((folder / f"{run}.json").read_text())
            print(f"{run:16}{r['steps']:6}{r['seconds']:9.1f}{r['useful']:14.1%}{r['loss']:15.3f}")
        print(
            f"\nA third run was killed at step {KILL_AT}. Resuming from its last checkpoint ...",
            flush=True,
        )
        launch(folder, "resumed")
        whole, resumed = (
            json.loads((folder / f"{run}.json").read_text())["weights"]
            for run in ("SortishTrainer", "resumed")
        )
    difference = max(abs(a - b) for a, b in zip(whole, resumed, strict=True))
    print(f"Largest difference from the uninterrupted run's weights: {difference}")
    sys.exit(difference != 0)


if __name__ == "__main__":
    on_each_rank(Path(sys.argv[1]), sys.argv[2:]) if len(sys.argv) > 1 else main()
