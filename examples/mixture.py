"""Fine-tune a causal language model on a mixture of JSON Lines files, planned in tokens.

    accelerate launch examples/mixture.py --data long.jsonl short.jsonl --output_dir out \
        --mixture_column source --mixture_shares '{"long": 3, "short": 1}'

Each file is a source, named after the file. Its rows' text fields are joined.
"""

from dataclasses import dataclass
from pathlib import Path

from datasets import concatenate_datasets, load_dataset
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    HfArgumentParser,
)

from hf_samplers import SortishTrainer, SortishTrainingArguments


@dataclass
class Options:
    data: list[str]
    model: str = "distilbert/distilgpt2"
    max_length: int = 512


options, args = HfArgumentParser([Options, SortishTrainingArguments]).parse_args_into_dataclasses()
tokenizer = AutoTokenizer.from_pretrained(options.model)
tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token


def tokenise(row: dict, source: str) -> dict:
    text = "\n".join(value for value in row.values() if isinstance(value, str))
    ids = tokenizer(text, truncation=True, max_length=options.max_length)["input_ids"]
    return {"input_ids": ids, "labels": ids, "source": source}


def read(path: str):
    rows = load_dataset("json", data_files=path, split="train")
    source = Path(path).name.split(".")[0]
    return rows.map(tokenise, fn_kwargs={"source": source}, remove_columns=rows.column_names)


with args.main_process_first():
    data = concatenate_datasets(list(map(read, options.data)))

trainer = SortishTrainer(
    model=AutoModelForCausalLM.from_pretrained(options.model),
    args=args,
    train_dataset=data,
    data_collator=DataCollatorForSeq2Seq(tokenizer),
)
trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
trainer.save_model()
