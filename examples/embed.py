"""Embed the texts of a JSON Lines file. If it stops, the same command continues.

torchrun --nproc-per-node 2 examples/embed.py --data data.jsonl --output_dir out
"""

import os
from dataclasses import dataclass

from datasets import concatenate_datasets, load_dataset
from torch.nn.functional import normalize
from transformers import AutoModel, AutoTokenizer, DataCollatorWithPadding, HfArgumentParser

from hf_samplers import map_in_batches


@dataclass
class Options:
    data: str
    output_dir: str
    column: str = "text"
    model: str = "sentence-transformers/all-MiniLM-L6-v2"
    max_length: int = 256
    max_tokens: int = 2048


(options,) = HfArgumentParser(Options).parse_args_into_dataclasses()
tokenizer = AutoTokenizer.from_pretrained(options.model)
model = AutoModel.from_pretrained(options.model).eval()
texts = load_dataset("json", data_files=options.data, split="train")
tokens = texts.map(
    lambda rows: tokenizer(rows[options.column], truncation=True, max_length=options.max_length),
    batched=True,
    remove_columns=texts.column_names,
)


def embed(batch):
    mask = batch["attention_mask"]
    states = model.to(mask.device)(**batch).last_hidden_state
    return {"embedding": normalize((states * mask[..., None]).sum(dim=1))}


embeddings = map_in_batches(
    tokens,
    embed,
    max_tokens=options.max_tokens,
    collate_fn=DataCollatorWithPadding(tokenizer),
    cache_dir=os.path.join(options.output_dir, "cache"),
)
if os.environ.get("RANK", "0") == "0":
    result = concatenate_datasets([texts, embeddings], axis=1)
    result.save_to_disk(os.path.join(options.output_dir, "embedded"))
    print(result)
