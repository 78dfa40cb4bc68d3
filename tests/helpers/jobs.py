"""Data whose right results are known without the product, and a function that notes its rows."""

import torch
from datasets import Dataset

from .models import tokens, uneven


def table(rows=60, lengths=None, seed=0):
    ids = tokens(uneven(rows) if lengths is None else lengths, seed)
    return Dataset.from_dict({"input_ids": ids, "row": range(len(ids))})


def sums(batch):
    return {"sum": batch["input_ids"].sum(1), "doubled": 2 * batch["input_ids"]}


def expected(data):
    ids = [list(map(int, data[row]["input_ids"])) for row in range(len(data))]
    return {"sum": list(map(sum, ids)), "doubled": [[2 * token for token in own] for own in ids]}


class Noting:
    """Raises `error` once it has run `limit` rows."""

    def __init__(self, function=sums, limit=None, error=KeyboardInterrupt):
        self.function, self.limit, self.error = function, limit, error
        self.rows, self.costs = [], []

    def __call__(self, batch):
        assert not torch.is_grad_enabled()
        if self.limit is not None and len(self.rows) >= self.limit:
            raise self.error("stopped")
        self.rows += batch["row"].tolist()
        self.costs.append(batch["input_ids"].numel())
        return self.function(batch)
