"""Fine-tune a text classifier on a JSON Lines file with `text` and `label`.

accelerate launch examples/classification.py --data data.jsonl --output_dir out
"""

from dataclasses import dataclass

from datasets import load_dataset
from transformers import AutoModelForSequenceClassification, AutoTokenizer, HfArgumentParser

from hf_samplers import SortishTrainer, SortishTrainingArguments


@dataclass
class Options:
    data: str
    model: str = "distilbert/distilbert-base-uncased"


options, args = HfArgumentParser([Options, SortishTrainingArguments]).parse_args_into_dataclasses()
tokenizer = AutoTokenizer.from_pretrained(options.model)
with args.main_process_first():
    data = load_dataset("json", data_files=options.data, split="train").class_encode_column("label")
    data = data.map(lambda rows: tokenizer(rows["text"], truncation=True), batched=True)
    data = data.train_test_split(0.1, seed=args.seed)
labels = data["train"].features["label"].names

trainer = SortishTrainer(
    model=AutoModelForSequenceClassification.from_pretrained(
        options.model, id2label=dict(enumerate(labels))
    ),
    args=args,
    train_dataset=data["train"],
    processing_class=tokenizer,
    compute_metrics=lambda p: {"accuracy": (p.predictions.argmax(axis=1) == p.label_ids).mean()},
)
trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
output = trainer.predict(data["test"])  # one prediction per row, in the data set's order
trainer.log_metrics("test", output.metrics)
if trainer.is_world_process_zero():
    print(data["test"][0]["text"], "→", labels[output.predictions[0].argmax()])
