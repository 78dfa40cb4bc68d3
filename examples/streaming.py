"""Train on a stream of local Parquet or JSON Lines shards with a `text` column.

    accelerate launch examples/streaming.py --shards "data/*.parquet" --output_dir out \
        --max_steps 1000 --max_tokens_per_batch 2048 --gradient_accumulation_steps 4

Run it again after an interruption, and it goes on with the very next rows.
"""

from dataclasses import dataclass
from pathlib import Path

from datasets import load_dataset
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    HfArgumentParser,
)

from hf_samplers import SortishTrainer, SortishTrainingArguments


@dataclass
class Options:
    shards: str
    model: str = "distilbert/distilgpt2"
    max_length: int = 1024


options, args = HfArgumentParser([Options, SortishTrainingArguments]).parse_args_into_dataclasses()
tokenizer = AutoTokenizer.from_pretrained(options.model)
tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
kind = "parquet" if options.shards.endswith(".parquet") else "json"
# There is no shuffle(): its buffer is in no checkpoint, so a resume would replay the stream.
# Each window is shuffled as it is planned, and each pass takes the shards in a new order.
stream = load_dataset(kind, data_files=options.shards, split="train", streaming=True)
stream = stream.map(
    lambda rows: tokenizer(rows["text"], truncation=True, max_length=options.max_length),
    batched=True,
)

trainer = SortishTrainer(
    model=AutoModelForCausalLM.from_pretrained(options.model),
    args=args,
    train_dataset=stream,
    data_collator=DataCollatorForLanguageModeling(tokenizer, mlm=False),
    processing_class=tokenizer,
)
trainer.train(resume_from_checkpoint=any(Path(args.output_dir).glob("checkpoint-*")))
trainer.save_model()
