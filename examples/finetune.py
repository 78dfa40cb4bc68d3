"""Fine-tune a causal language model on a JSON Lines file or a saved data set.

    accelerate launch examples/finetune.py --data data.jsonl --model distilbert/distilgpt2 \
        --output_dir out

Run it again after an interruption, and it goes on from the last checkpoint.
"""

from dataclasses import dataclass, field
from pathlib import Path

from datasets import DatasetDict, load_dataset, load_from_disk
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    HfArgumentParser,
)

from hf_samplers import SortishTrainer, SortishTrainingArguments


@dataclass
class Options:
    data: str = field(metadata={"help": "A JSON Lines file, or a folder from save_to_disk."})
    model: str = "distilbert/distilgpt2"
    text_columns: list[str] | None = field(
        default=None, metadata={"help": "Joined by a line break. Unset: all text columns."}
    )
    max_length: int | None = field(
        default=None, metadata={"help": "In tokens. Unset: the tokenizer's limit."}
    )
    max_rows: int | None = field(default=None, metadata={"help": "Use a random part of the data."})


def main() -> None:
    options, args = HfArgumentParser(
        [Options, SortishTrainingArguments]
    ).parse_args_into_dataclasses()
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token

    def tokenise(row: dict) -> dict:
        columns = options.text_columns or [name for name in row if isinstance(row[name], str)]
        text = "\n".join(row[name] or "" for name in columns) + tokenizer.eos_token
        # No padding here: the collator pads each batch to its own longest row.
        ids = tokenizer(text, truncation=True, max_length=options.max_length)["input_ids"]
        return {"input_ids": ids, "labels": ids}

    with args.main_process_first():
        is_saved = Path(options.data).is_dir()
        data = (
            load_from_disk(options.data)
            if is_saved
            else load_dataset("json", data_files=options.data)
        )
        data = (data["train"] if isinstance(data, DatasetDict) else data).shuffle(seed=args.seed)
        data = data.take(min(len(data), options.max_rows or len(data)))
        if "input_ids" not in data.column_names:
            data = data.map(tokenise, remove_columns=data.column_names)
        elif "labels" not in data.column_names:
            data = data.map(lambda row: {"labels": row["input_ids"]})
        data = data.train_test_split(0.05, seed=args.seed)

    trainer = SortishTrainer(
        model=AutoModelForCausalLM.from_pretrained(options.model),
        args=args,
        train_dataset=data["train"],
        eval_dataset=data["test"],
        data_collator=DataCollatorForSeq2Seq(tokenizer),
        processing_class=tokenizer,
    )
    has_checkpoint = any(Path(args.output_dir).glob("checkpoint-*"))
    trainer.train(resume_from_checkpoint=args.resume_from_checkpoint or has_checkpoint)
    trainer.log_metrics("eval", trainer.evaluate())
    trainer.save_model()


if __name__ == "__main__":
    main()
