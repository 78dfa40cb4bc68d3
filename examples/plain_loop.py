"""A plain Accelerate loop on a JSON Lines file with `text`, which resumes where it stopped.

accelerate launch examples/plain_loop.py data.jsonl out
"""

import argparse
from pathlib import Path

import torch
from accelerate import Accelerator
from datasets import load_dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForLanguageModeling

from hf_samplers import TokenBudgetBatchSampler, prepare_loader

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data")
parser.add_argument("checkpoint", type=Path)
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--max-tokens", type=int, default=1024)
parser.add_argument("--epochs", type=int, default=1)
parser.add_argument("--save-steps", type=int, default=100)
options = parser.parse_args()

accelerator = Accelerator(gradient_accumulation_steps=4, cpu=not torch.accelerator.is_available())
tokenizer = AutoTokenizer.from_pretrained(options.model)
tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
limit = min(options.max_tokens, tokenizer.model_max_length)
with accelerator.main_process_first():
    data = load_dataset("json", data_files=options.data, split="train")
    data = data.map(
        lambda row: tokenizer(row["text"], truncation=True, max_length=limit),
        remove_columns=data.column_names,
    )

sampler = TokenBudgetBatchSampler(data, options.max_tokens)
loader = prepare_loader(
    accelerator, data, sampler, collate_fn=DataCollatorForLanguageModeling(tokenizer, mlm=False)
)
model = AutoModelForCausalLM.from_pretrained(options.model).train()
model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=5e-5))
if options.checkpoint.exists():
    accelerator.load_state(options.checkpoint)

while loader.epoch < options.epochs:
    for batch in loader:
        with accelerator.accumulate(model):
            loss = model(**batch).loss
            accelerator.backward(loader.weigh(loss))
            optimizer.step()
            optimizer.zero_grad()
        if accelerator.sync_gradients and loader.step % options.save_steps == 0:
            accelerator.print(f"epoch {loader.epoch}, step {loader.step}: loss {loss.item():.3f}")
            accelerator.save_state(options.checkpoint)
accelerator.save_state(options.checkpoint)
accelerator.end_training()
