"""Rows, collators and functions for bulk inference."""

import torch
import transformers as tf
from datasets import Dataset

from . import models
from .jobs import sums


def padder(side="right", **options):
    tokenizer = models.tokenizer()
    tokenizer.padding_side = side
    return tf.DataCollatorWithPadding(tokenizer, **options)


class Rows(torch.utils.data.Dataset):
    def __init__(self, data):
        self.rows = data.to_list()

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, row):
        return {**self.rows[row], "input_ids": torch.tensor(self.rows[row]["input_ids"])}


KINDS = {
    "table": lambda data: data,
    "shuffled": lambda data: data.shuffle(seed=1).select(range(5, len(data))),
    "formatted": lambda data: data.with_format("torch"),
    "transform": lambda data: data.with_transform(
        lambda rows: {**rows, "input_ids": [2 * ids for ids in rows["input_ids"]]}
    ),
    "list": Dataset.to_list,
    "torch": Rows,
}


def with_vector(size):
    return lambda batch: {**sums(batch), "vector": torch.ones(len(batch["input_ids"]), size)}
