"""The shapes that reach the model under max_shapes."""

from functools import partial

import numpy as np
import pytest
import torch
import transformers as tf
from accelerate import Accelerator
from datasets import Dataset

from hf_samplers import SortishTrainer, TokenBudgetBatchSampler, prepare_loader

from ...helpers import models as m
from ...helpers.ranks import on_ranks

DATA = m.text_rows(m.uneven(91))
OPTIONS = {"max_tokens_per_batch": 160, "max_shapes": 4, "num_train_epochs": 2}


def _train(folder):
    model, shapes = m.llama(), set()
    model.model.embed_tokens.register_forward_pre_hook(
        lambda module, args: shapes.add(tuple(args[0].shape)) if module.training else None
    )
    trainer = m.RecordingTrainer(model, m.arguments(folder, **OPTIONS), m.collate, DATA)
    trainer.train()
    return {"seen": trainer.seen}, shapes, trainer.get_train_dataloader().batch_sampler.shapes


def test_two_ranks_and_two_epochs_see_only_the_listed_shapes(tmp_path):
    runs, seen, listed = zip(*on_ranks(2, _train, tmp_path), strict=True)
    assert listed[0] == listed[1]
    assert seen[0] | seen[1] == set(listed[0])
    assert len(listed[0]) <= 4
    assert all(rows * width <= 160 for rows, width in listed[0])
    assert sorted(m.rows_of(*runs)) == sorted([*range(91)] * 2)


def test_a_step_is_still_that_of_one_big_batch_and_a_resume_is_exact(tmp_path):
    model = partial(m.gpt2, 0.2)
    whole = m.train(tmp_path / "whole", DATA, OPTIONS, model=model)
    m.train(tmp_path, DATA, OPTIONS, stop=5, model=model)
    assert (
        m.train(tmp_path, DATA, OPTIONS, True, model=model)["weights"] == whole["weights"]
    ).all()
    first = m.train(tmp_path, DATA, {**OPTIONS, **m.ONE_SGD_STEP, "gradient_accumulation_steps": 3})
    oracle = m.llama()
    oracle(**m.collate(list(DATA.select(m.rows_of(first)).remove_columns("row")))).loss.backward()
    torch.optim.SGD(oracle.parameters(), 1.0).step()
    np.testing.assert_allclose(first["weights"], m.weights_of(oracle), atol=1e-5)


def test_a_compiler_compiles_once_for_each_shape(tmp_path):
    graphs = []

    class Bag(torch.nn.Embedding):
        def forward(self, input_ids, attention_mask, labels):
            sums = (super().forward(input_ids) * attention_mask[..., None]).sum(dim=1)
            return {"loss": sums.square().mean()}

    torch.compiler.reset()
    model = Bag(m.VOCABULARY, 2)
    model.compile(backend=lambda graph, _: graphs.append(graph) or graph, dynamic=False)
    args = m.arguments(tmp_path, **{**OPTIONS, "max_shapes": 12})
    trainer = SortishTrainer(model, args, m.collate, DATA)
    trainer.train()
    assert 8 < len(graphs) == len(trainer.get_train_dataloader().batch_sampler.shapes) <= 12


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_plain_loader_pads_both_columns_as_the_collator_does(side):
    data = Dataset.from_dict(
        {"input_ids": DATA["labels"], "labels": m.tokens(m.uneven(91, seed=1))}
    )
    tokenizer = m.tokenizer()
    tokenizer.padding_side, tokenizer.pad_token = side, "[EOS]"
    lengths = [[len(row["input_ids"]), len(row["labels"])] for row in data]
    sampler = TokenBudgetBatchSampler(lengths, 400, max_shapes=5)
    collator = tf.DataCollatorForSeq2Seq(tokenizer)
    loader = prepare_loader(Accelerator(cpu=True), data, sampler, collate_fn=collator)
    for batch in loader:
        rows, (source, target) = list(data.select(loader.row_ids)), sampler.width_of(loader.row_ids)
        assert (len(rows), (source, target)) in sampler.shapes
        inputs = [{"input_ids": row["input_ids"]} for row in rows]
        expected = tokenizer.pad(inputs, padding="max_length", max_length=source)
        assert {name: batch[name].tolist() for name in expected} == dict(expected)
        pads = [([-100] * (target - len(row["labels"])), row["labels"]) for row in rows]
        assert batch["labels"].tolist() == [a + b if side == "left" else b + a for a, b in pads]
