"""Train an embedding model on pairs, with in-batch negatives. Needs sentence-transformers.

    accelerate launch examples/embedding_model.py --data pairs.jsonl --output_dir out

Each line has two text fields, such as `question` and `answer`. The batches are those of
sentence-transformers' own trainer, and each tower runs without its padding.
"""

from dataclasses import dataclass

from datasets import load_dataset
from sentence_transformers import (
    SentenceTransformer,
    SentenceTransformerTrainer,
    SentenceTransformerTrainingArguments,
)
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss
from transformers import HfArgumentParser, TrainingArguments

from hf_samplers import SortishArgumentsMixin, SortishTrainerMixin


class MyArguments(SortishArgumentsMixin, SentenceTransformerTrainingArguments):
    pass


class MyTrainer(SortishTrainerMixin, SentenceTransformerTrainer):
    pass


@dataclass
class Options:
    data: str
    output_dir: str
    model: str = "sentence-transformers/all-MiniLM-L6-v2"
    batch_size: int = 16
    max_steps: int = TrainingArguments.max_steps


(options,) = HfArgumentParser(Options).parse_args_into_dataclasses()
model = SentenceTransformer(options.model)
args = MyArguments(
    options.output_dir,
    per_device_train_batch_size=options.batch_size,
    max_steps=options.max_steps,
    batch_sampler="no_duplicates",  # a row's duplicate would be a false negative
)
trainer = MyTrainer(
    model=model,
    args=args,
    train_dataset=load_dataset("json", data_files=options.data, split="train"),
    loss=MultipleNegativesRankingLoss(model),
)
trainer.train()
trainer.save_model()
