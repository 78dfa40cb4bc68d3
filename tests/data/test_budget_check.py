"""A batch is refused if what the collator returned exceeds the budget, and only then."""

import warnings

import pytest
import torch
from accelerate import Accelerator

from hf_samplers import TokenBudgetBatchSampler, prepare_loader

from ..helpers import models as m

BUDGET = 400


def in_windows(rows):
    """More rows, of about as many tokens in all."""
    pieces = [row["input_ids"][at : at + 12] for row in rows for at in range(0, 60, 12)]
    return m.collate([{"input_ids": piece} for piece in pieces if piece])


def twice(rows):
    return m.collate(rows * 2)


def with_five_more(rows):
    return m.collate([{"input_ids": row["input_ids"] + [3] * 5} for row in rows])


def without_the_first(rows):
    return with_five_more(rows[1:] or rows)


def packed_with_five_more(rows):
    return {"input_ids": torch.tensor([[t for row in rows for t in row["input_ids"] + [3] * 5]])}


def true_cost(batch, options):
    ids = batch["input_ids"]
    sizes = [ids.shape[1]] * len(ids)
    if options.get("cost") == "sum" and "attention_mask" in batch:
        sizes = batch["attention_mask"].sum(1).tolist()
    return sum(size + size**2 / options.get("quadratic_length", float("inf")) for size in sizes)


def is_refused(lengths, collator, options, skips_padding=False):
    """Whether the one batch of these rows is refused."""
    rows = [{"input_ids": ids} for ids in m.tokens(lengths)]
    sampler = TokenBudgetBatchSampler(rows, BUDGET, shuffle=False, **options)
    loader = prepare_loader(Accelerator(cpu=True), rows, sampler, collate_fn=collator)
    loader.shapes.skips_padding = skips_padding
    assert len(loader) == 1
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            list(loader)
        except ValueError as error:
            assert "exceeds the budget of 400" in str(error)
            return True
    return False


@pytest.mark.parametrize("collator", [in_windows, twice, with_five_more, without_the_first])
@pytest.mark.parametrize(
    ("options", "skips_padding"),
    [
        ({}, False),
        ({"quadratic_length": 200}, False),
        ({"cost": "sum"}, False),
        ({"cost": "sum"}, True),
        ({"cost": "sum", "quadratic_length": 200}, True),
    ],
)
def test_a_batch_is_refused_exactly_if_it_is_over(collator, options, skips_padding):
    outcomes = set()
    for longest in range(4, 59, 9):
        for count in range(1, 60):
            lengths = [longest] + [longest - 1] * (count - 1)
            rows = [{"input_ids": ids} for ids in m.tokens(lengths)]
            planned = true_cost(m.collate(rows), {**options, "cost": "padded"})
            if planned > BUDGET or (planned < 0.85 * BUDGET and count > 1):
                continue
            is_over = true_cost(collator(rows), options) > BUDGET
            assert is_refused(lengths, collator, options, skips_padding) == is_over, lengths
            outcomes.add(is_over)
    assert False in outcomes
    assert True in outcomes or (collator is in_windows and options)


@pytest.mark.parametrize(("length", "is_over"), [(35, False), (36, True)])
def test_a_packed_batch_costs_its_tokens(length, is_over):
    assert is_refused([length] * 10, packed_with_five_more, {"cost": "sum"}) == is_over


@pytest.mark.parametrize("options", [{}, {"cost": "sum"}])
@pytest.mark.parametrize(("copies", "is_over"), [(2, False), (3, True)])
def test_a_scale_that_allows_for_added_rows_does_not_count_them_twice(copies, is_over, options):
    options = {**options, "length_scales": [2]}
    refused = is_refused([20] * 10, lambda rows: m.collate(rows * copies), options, True)
    assert refused == is_over


@pytest.mark.filterwarnings("ignore:Every row has length")
@pytest.mark.parametrize(("target", "is_over"), [(10, False), (11, True)])
def test_a_column_that_is_narrower_than_planned_makes_up_for_a_wider_one(target, is_over, tmp_path):
    def collator(rows):
        sizes = {"input_ids": 30, "labels": target}
        return {name: torch.ones(len(rows), size, dtype=torch.long) for name, size in sizes.items()}

    data = [{"input_ids": [3] * 20, "labels": [3] * 20}] * 10
    args = m.arguments(tmp_path, max_tokens_per_batch=BUDGET)
    loader = m.SortishTrainer(m.t5(), args, collator, data).get_train_dataloader()
    if is_over:
        with pytest.raises(ValueError, match="exceeds the budget of 400: it costs 410"):
            list(loader)
    else:
        with pytest.warns(UserWarning, match=r"shape \(10, 30\).*predicted \(10, 20\)"):
            list(loader)
