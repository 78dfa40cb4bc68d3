"""Fine-tune T5 on a JSON Lines file with `source` and `target`, and translate held-out rows.

    accelerate launch examples/translation.py --data pairs.jsonl --output_dir out \
        --max_tokens_per_batch 2048 --gradient_accumulation_steps 4

The budget covers the padded source and the padded target together.
"""

from dataclasses import dataclass

from datasets import load_dataset
from transformers import (
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    HfArgumentParser,
)

from hf_samplers import SortishSeq2SeqTrainer, SortishSeq2SeqTrainingArguments


@dataclass
class Options:
    data: str
    model: str = "google-t5/t5-small"
    prefix: str = "translate English to French: "


options, args = HfArgumentParser(
    [Options, SortishSeq2SeqTrainingArguments]
).parse_args_into_dataclasses()
args.predict_with_generate = True
tokenizer = AutoTokenizer.from_pretrained(options.model)
model = AutoModelForSeq2SeqLM.from_pretrained(options.model)
with args.main_process_first():
    data = load_dataset("json", data_files=options.data, split="train")
    data = data.map(
        lambda row: tokenizer(
            options.prefix + row["source"], text_target=row["target"], truncation=True
        )
    )
    data = data.train_test_split(0.1, seed=args.seed)

trainer = SortishSeq2SeqTrainer(
    model=model,
    args=args,
    train_dataset=data["train"],
    data_collator=DataCollatorForSeq2Seq(tokenizer, model),
    processing_class=tokenizer,
)
trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
output = trainer.predict(data["test"], max_length=args.generation_max_length or 128)
trainer.log_metrics("test", output.metrics)
if trainer.is_world_process_zero():
    for source, ids in zip(data["test"]["source"][:3], output.predictions, strict=False):
        print(source, "→", tokenizer.decode(ids[ids >= 0], skip_special_tokens=True))
