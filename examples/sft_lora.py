"""TRL's supervised fine-tuning with LoRA. Needs `pip install trl peft`.

    accelerate launch examples/sft_lora.py --data data.jsonl --output_dir out

Each line has `text`, or `prompt` and `completion`, or `messages`.
"""

from dataclasses import dataclass

from datasets import load_dataset
from peft import LoraConfig
from transformers import HfArgumentParser

from hf_samplers.trl import SFTConfig, SFTTrainer


@dataclass
class Options:
    data: str
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    lora_dropout: float = 0.05


options, args = HfArgumentParser([Options, SFTConfig]).parse_args_into_dataclasses()
trainer = SFTTrainer(
    model=options.model,
    args=args,
    train_dataset=load_dataset("json", data_files=options.data, split="train"),
    peft_config=LoraConfig(
        task_type="CAUSAL_LM", lora_dropout=options.lora_dropout, target_modules="all-linear"
    ),
)
trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
trainer.save_model()
