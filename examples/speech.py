"""Fine-tune a CTC model under a budget in seconds. Needs `pip install soundfile`.

    accelerate launch examples/speech.py --data clips.jsonl --output_dir out \
        --max_tokens_per_batch 60 --gradient_accumulation_steps 4

Each line has `path` (mono audio at the model's rate), `text` and `duration` in seconds. Batches
are planned from the durations, and a file is opened only when its batch runs.
"""

from dataclasses import dataclass

import soundfile
from datasets import load_dataset
from transformers import AutoModelForCTC, AutoProcessor, HfArgumentParser

from hf_samplers import SortishTrainer, SortishTrainingArguments


@dataclass
class Options:
    data: str
    model: str = "facebook/wav2vec2-base-960h"


def collate(rows: list[dict]) -> dict:
    sounds, rates = zip(*(soundfile.read(row["path"]) for row in rows), strict=True)
    (rate,) = set(rates)
    batch = processor.feature_extractor(
        list(sounds), sampling_rate=rate, padding=True, return_tensors="pt"
    )
    text = processor.tokenizer(
        [row["text"].upper() for row in rows], padding=True, return_tensors="pt"
    )
    return {**batch, "labels": text["input_ids"].masked_fill(text["attention_mask"] == 0, -100)}


options, args = HfArgumentParser([Options, SortishTrainingArguments]).parse_args_into_dataclasses()
args.length_columns, args.remove_unused_columns = ["duration"], False
processor = AutoProcessor.from_pretrained(options.model)
# This checkpoint has no weights for masking in time, so that stays off.
model = AutoModelForCTC.from_pretrained(
    options.model, ctc_loss_reduction="mean", mask_time_prob=0.0
)
model.freeze_feature_encoder()
data = load_dataset("json", data_files=options.data, split="train").train_test_split(
    0.1, seed=args.seed
)

trainer = SortishTrainer(model=model, args=args, train_dataset=data["train"], data_collator=collate)
trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
trainer.log_metrics("eval", trainer.evaluate(data["test"]))
