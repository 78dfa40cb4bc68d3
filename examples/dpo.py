"""TRL's DPO, with each pair's prompt computed once. Needs `pip install trl`.

    accelerate launch examples/dpo.py --data pairs.jsonl --output_dir out

Each line has `prompt`, `chosen` and `rejected`.
"""

from dataclasses import dataclass

from datasets import load_dataset
from trl import TrlParser

from hf_samplers.trl import DPOConfig, DPOTrainer


@dataclass
class Options:
    data: str
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"


options, args = TrlParser([Options, DPOConfig]).parse_args_and_config()
trainer = DPOTrainer(
    model=options.model,
    args=args,
    train_dataset=load_dataset("json", data_files=options.data, split="train"),
)
trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
trainer.save_model()
