"""Whether rows that share a prefix's dropout masks learn as well as those that don't.

    python benchmarks/dropout.py TEXT_FOLDER [--steps 150] [--seeds 3]

The small Llama of `jobs.py` gets LoRA with a dropout of 0.1 on all linear layers, and learns
Banking77's intents under an instruction, at 1 × 8 rows a step. Its embeddings and its head start
at random, so they train too.
"""

import argparse
import logging
import tempfile
import warnings
from dataclasses import replace

import jobs
import numpy as np
import peft
import torch
from skipping import build
from tables import print_table, processor


def held_out_loss(folder: str, steps: int, seed: int, is_ours: bool) -> float:
    torch.manual_seed(0)
    job = jobs.instruction(folder, steps // 2 + 16)
    whole = {"modules_to_save": ["embed_tokens", "lm_head"], "task_type": "CAUSAL_LM"}
    lora = peft.LoraConfig(r=16, lora_dropout=0.1, target_modules="all-linear", **whole)
    options = {"gradient_accumulation_steps": 8, "learning_rate": 5e-3, "seed": seed}
    model, held_out = peft.get_peft_model(job.model, lora), job.data.take(256)
    job = replace(job, model=model, data=job.data.skip(256), batch_size=1, options=options)
    with tempfile.TemporaryDirectory() as output:
        build(job, is_ours, steps, output).train()
        return build(job, True, steps, output).evaluate(held_out)["eval_loss"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    lines = []
    for name in ("Trainer", "SortishTrainer"):
        runs = (
            held_out_loss(options.folder, options.steps, seed, name != "Trainer")
            for seed in range(options.seeds)
        )
        losses = list(runs)
        lines.append([name, ", ".join(f"{loss:.4f}" for loss in losses), f"{np.mean(losses):.4f}"])
    print(f"{processor()}; {options.steps} steps\n")
    print_table(["trainer", "held-out loss for each seed", "mean"], lines)


if __name__ == "__main__":
    main()
