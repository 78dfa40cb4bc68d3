"""TRL's GRPO, with each group's prompt computed once. Needs `pip install trl`.

    accelerate launch examples/grpo.py --data prompts.jsonl --output_dir out

Each line has a `prompt`. The reward here favours short answers; put your own in its place.
"""

from dataclasses import dataclass

from datasets import load_dataset
from trl import TrlParser

from hf_samplers.trl import GRPOConfig, GRPOTrainer


@dataclass
class Options:
    data: str
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"


def brevity(completions: list[str], **_) -> list[float]:
    return [-float(len(text)) for text in completions]


options, args = TrlParser([Options, GRPOConfig]).parse_args_and_config()
trainer = GRPOTrainer(
    model=options.model,
    reward_funcs=brevity,
    args=args,
    train_dataset=load_dataset("json", data_files=options.data, split="train"),
)
trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
trainer.save_model()
