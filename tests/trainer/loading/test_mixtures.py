"""Mixtures by tokens, and a cost for each length column, as training arguments."""

import logging

import numpy as np
import pytest
import torch
import transformers as tf
from datasets import Dataset

from hf_samplers import SortishTrainer, SortishTrainingArguments

from ...helpers import models as m

LENGTHS = np.array(m.uneven(200, 3, 12) + m.uneven(30, 20, 40))
DATA = m.text_rows(LENGTHS).add_column("source", ["chat"] * 200 + ["code"] * 30)
MIXTURE = {
    "mixture_column": "source",
    "mixture_shares": {"chat": 1, "code": 3},
    "num_train_epochs": 2,
}


@pytest.mark.parametrize(
    "sizes", [{"per_device_train_batch_size": 40}, {"max_tokens_per_batch": 800}]
)
def test_each_epoch_meets_the_shares_and_a_resume_is_exact(sizes, tmp_path, caplog):
    options = {**MIXTURE, **sizes, "save_strategy": "steps", "save_steps": 4}
    with caplog.at_level(logging.INFO, "hf_samplers"):
        whole = m.train(tmp_path, DATA, options)
    for rows in np.reshape(m.rows_of(whole), (2, 230)):
        assert LENGTHS[rows[rows >= 200]].sum() / LENGTHS[rows].sum() == pytest.approx(
            0.75, abs=0.01
        )
    assert (
        f"'code' 75.0% of the tokens (each row {(rows >= 200).sum() / 30:.2f} times" in caplog.text
    )
    rest = m.train(tmp_path / "new", DATA, options, str(tmp_path / "checkpoint-4"))
    assert (rest["weights"] == whole["weights"]).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mixture_shares": {"chat": 1, "cod": 3}}, "'cod'"),
        ({"mixture_column": "origin"}, "'origin'"),
        ({"mixture_column": None}, "needs mixture_column"),
    ],
)
def test_a_missing_or_misspelt_source_raises(options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        m.train(tmp_path, DATA, {**MIXTURE, **options})


def test_shares_and_costs_parse_from_the_command_line():
    flags = ["--use_cpu", "--mixture_column", "a", "--mixture_shares", '{"x": 2}', "--batch_cost"]
    parse = tf.HfArgumentParser(SortishTrainingArguments).parse_args_into_dataclasses
    (one,), (two,) = parse([*flags, "sum"]), parse([*flags, "padded", "sum"])
    assert (one.mixture_shares, one.batch_cost, two.batch_cost) == (
        {"x": 2},
        "sum",
        ["padded", "sum"],
    )


class Captioner(torch.nn.Linear):
    def forward(self, input_ids, pixel_values, labels):
        if self.training:
            self.costs.append(input_ids.numel() + len(pixel_values))
        return {"loss": super().forward(input_ids[:, :1].float()).mean()}


def test_text_is_padded_while_patches_add_up(tmp_path):
    def collate(rows):
        text = m.collate([{"input_ids": row["input_ids"]} for row in rows])["input_ids"]
        patches = torch.cat([torch.tensor(row["pixel_values"]) for row in rows])
        return {"input_ids": text, "pixel_values": patches, "labels": text[:, 0]}

    patches = [[[0.5] * 3] * count for count in m.uneven(60, 1, 90, seed=1)]
    data = Dataset.from_dict({"input_ids": m.tokens(m.uneven(60)), "pixel_values": patches})
    steps, peaks = [], []
    for cost in (["padded", "sum"], "padded"):
        model, columns = Captioner(1, 1), ["input_ids", "pixel_values"]
        model.costs = []
        options = {"max_tokens_per_batch": 500, "num_train_epochs": 1, "batch_cost": cost}
        args = m.arguments(tmp_path, length_columns=columns, **options)
        steps.append(SortishTrainer(model, args, collate, data).train().global_step)
        peaks.append(max(model.costs))
    assert steps[0] < steps[1] and peaks[0] > 400 and max(peaks) <= 500
