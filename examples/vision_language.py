"""Fine-tune a vision-language model, with one budget for its text and its images.

    accelerate launch examples/vision_language.py --data folder --output_dir out \
        --max_tokens_per_batch 16384

The folder holds images and a `metadata.jsonl` with `file_name` and `text`. A batch's text is padded
to its longest row, while its images' patches add up. Needs Pillow.
"""

from dataclasses import dataclass, replace

from datasets import load_dataset
from transformers import AutoModelForImageTextToText, AutoProcessor, HfArgumentParser

from hf_samplers import SortishTrainer, SortishTrainingArguments


@dataclass
class Options:
    data: str
    model: str = "HuggingFaceTB/SmolVLM-256M-Instruct"
    longest_edge: int = 1024


options, args = HfArgumentParser([Options, SortishTrainingArguments]).parse_args_into_dataclasses()
processor = AutoProcessor.from_pretrained(
    options.model, size={"longest_edge": options.longest_edge}
)
model = AutoModelForImageTextToText.from_pretrained(options.model, dtype="float32")
vision = model.config.vision_config


def collate(rows: list[dict]) -> dict:
    batch = processor(
        text=[f"{processor.image_token}{row['text']}" for row in rows],
        images=[[row["image"]] for row in rows],
        padding=True,
        padding_side="right",
        return_tensors="pt",
    )
    is_text = batch["attention_mask"].bool() & (batch["input_ids"] != model.config.image_token_id)
    return {**batch, "labels": batch["input_ids"].where(is_text, -100)}


def measure(row: dict) -> dict:
    batch = collate([row])
    patches = batch["pixel_values"].shape[1] * (vision.image_size // vision.patch_size) ** 2
    return {"tokens": batch["input_ids"].shape[1], "patches": patches}


with args.main_process_first():
    data = load_dataset("imagefolder", data_dir=options.data, split="train").map(measure)

args = replace(
    args,
    length_columns=["tokens", "patches"],
    batch_cost=["padded", "sum"],
    remove_unused_columns=False,
)
trainer = SortishTrainer(model=model, args=args, train_dataset=data, data_collator=collate)
trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
trainer.save_model()
