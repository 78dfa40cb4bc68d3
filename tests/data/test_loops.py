"""Plain Accelerate loops."""

import json
import os
from itertools import islice
from unittest import mock

import numpy as np
import pytest
import torch
import transformers as tf
from accelerate import Accelerator, DeepSpeedPlugin, DistributedType, PartialState
from torch.utils.data import DataLoader

from hf_samplers import SortishBatchSampler, TokenBudgetBatchSampler, prepare_loader

from ..helpers import models as m
from ..helpers.plans import flat
from ..helpers.ranks import errors_on_ranks, in_new_processes, on_ranks


def _plain(lengths, budget, options):
    torch.manual_seed(int(os.environ.get("RANK", 0)))
    sampler = TokenBudgetBatchSampler(lengths, budget, **options)  # before the Accelerator
    loader = Accelerator(cpu=True).prepare(DataLoader(range(len(lengths)), batch_sampler=sampler))
    return len(loader), [[batch.tolist() for batch in loader] for _ in range(3)]


@pytest.mark.parametrize(
    ("lengths", "ranks"),
    [
        (m.uneven(120), 2),
        (m.uneven(101), 3),
        (m.uneven(120), 1),
        ([50] * 6 + [30] * 6 + [10] * 13, 2),
    ],
)
def test_a_plain_prepare_yields_every_row_once_in_a_new_order_each_epoch(lengths, ranks):
    runs = on_ranks(ranks, _plain, lengths, 100, {})
    epochs = [flat(flat(epochs[epoch] for _, epochs in runs)) for epoch in range(3)]
    assert all(sorted(rows) == list(range(len(lengths))) for rows in epochs)
    assert len(set(map(tuple, epochs))) == 3
    assert (
        {len(batches) for _, epochs in runs for batches in epochs}
        == {length for length, _ in runs}
        == {runs[0][0]}
    )
    assert on_ranks(ranks, _plain, lengths, 100, {}) == runs


@pytest.mark.parametrize(
    ("options", "message"),
    [({"rank": 0}, "shard them again"), ({"num_replicas": 3}, "num_replicas=3")],
)
def test_a_plain_prepare_refuses_a_sampler_made_for_other_ranks(options, message):
    assert all(message in error for error in errors_on_ranks(2, _plain, m.uneven(40), 100, options))


def test_a_registered_sampler_never_resumes_at_the_wrong_place(tmp_path):
    accelerator, sampler = Accelerator(cpu=True), TokenBudgetBatchSampler(m.uneven(40), 100)
    next(iter(sampler))
    state = sampler.state_dict()
    loader = accelerator.prepare(DataLoader(range(40), batch_sampler=sampler))
    accelerator.register_for_checkpointing(sampler)
    next(iter(loader))
    with pytest.raises(ValueError, match="prepare_loader"):
        accelerator.save_state(tmp_path)
    fresh = TokenBudgetBatchSampler(m.uneven(40), 100)
    fresh.load_state_dict(state)
    with pytest.raises(ValueError, match="prepare_loader"):
        list(accelerator.prepare(DataLoader(range(40), batch_sampler=fresh)))


DATA = m.text_rows(m.uneven(70)).remove_columns("labels")


def _loop(folder, stop, resume, workers=2, accumulation=2, collator_seed=None):
    """Masked-LM training, with an evaluation loader beside it."""
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=accumulation)
    model = m.bert(tf.BertForMaskedLM, dropout=0.1)
    collator = tf.DataCollatorForLanguageModeling(
        m.tokenizer(), mlm_probability=0.4, seed=collator_seed
    )
    loader = prepare_loader(
        accelerator,
        DATA,
        TokenBudgetBatchSampler(DATA, 100),
        collate_fn=collator,
        num_workers=workers,
    )
    other = prepare_loader(
        accelerator, DATA, SortishBatchSampler(DATA, 32, shuffle=False), collate_fn=collator
    )
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    total = 3 * len(loader) // accumulation * accelerator.num_processes
    scheduler = tf.get_linear_schedule_with_warmup(optimizer, 0, total)
    model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)
    if resume:
        accelerator.load_state(folder)
    seen = []
    while loader.epoch < 3:
        for batch in loader:
            seen.append((loader.epoch, batch.pop("row").tolist(), batch["labels"].tolist()))
            with accelerator.accumulate(model):
                accelerator.backward(loader.weigh(model(**batch).loss))
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            if accelerator.sync_gradients and (loader.epoch, loader.step) == stop:
                accelerator.save_state(folder)
                return seen, None
        assert len(list(other)) == len(other)
    return seen, (m.weights_of(model).tolist(), scheduler.get_last_lr())


@pytest.mark.parametrize(("ranks", "workers", "collator_seed"), [(2, 2, None), (1, 0, 7)])
def test_a_chain_of_resumes_equals_one_run(ranks, workers, collator_seed, tmp_path):
    options = (workers, 2, collator_seed)
    whole = on_ranks(ranks, _loop, tmp_path, None, False, *options)
    last = len(whole[0][0]) // 6
    stops = [(1, 1), (1, 3), (1, last), None]
    pieces = [
        on_ranks(ranks, _loop, tmp_path, stop, n > 0, *options) for n, stop in enumerate(stops)
    ]
    for rank, (seen, end) in enumerate(whole):
        assert flat(piece[rank][0] for piece in pieces) == seen
        assert pieces[-1][rank][1] == end
        assert end[1] == [0]


def test_a_loop_resumes_on_other_ranks_with_each_row_once(tmp_path):
    runs = on_ranks(2, _loop, tmp_path, (1, 1), False, 0) + on_ranks(
        1, _loop, tmp_path, None, True, 0, 3
    )
    for epoch in range(3):
        assert sorted(flat(rows for seen, _ in runs for e, rows, _ in seen if e == epoch)) == list(
            range(70)
        )


def _weighed(rows, kind, unit):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    data = m.text_rows(m.uneven(rows)).remove_columns("row")
    make = m.gpt2
    if kind == "classifier":
        data, make = data.map(lambda row: {"labels": len(row["labels"]) % 3}), m.bert
    loader = prepare_loader(
        accelerator,
        data,
        TokenBudgetBatchSampler(data, 10**4),
        collate_fn=m.collate,
        loss_unit=unit,
    )
    model, oracle = accelerator.prepare(make()), make()
    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward(loader.weigh(model(**batch).loss))
    oracle(**m.collate(list(data))).loss.backward()
    return max(
        (a.grad - b.grad).abs().max().item()
        for a, b in zip(model.parameters(), oracle.parameters(), strict=True)
    )


def _shifted(batch):
    return (batch["labels"][:, 1:] != -100).sum()


@pytest.mark.parametrize(
    ("rows", "kind", "unit"),
    [
        (21, "lm", "auto"),
        (21, "lm", "tokens"),
        (21, "lm", _shifted),
        (21, "classifier", "auto"),
        (1, "lm", "auto"),
        (3, "classifier", "rows"),
    ],
)
def test_weigh_gives_the_gradient_of_one_big_batch(rows, kind, unit):
    assert max(on_ranks(2, _weighed, rows, kind, unit)) < 1e-6


def _gathered(rows):
    data = DATA.select(range(rows))
    loader = prepare_loader(
        Accelerator(cpu=True), data, TokenBudgetBatchSampler(data, 100), collate_fn=m.collate
    )
    batches = list(loader)
    by_batch = loader.gather_in_order(
        [{"ids": b["input_ids"], "name": [f"r{r}" for r in b["row"]]} for b in batches]
    )
    with pytest.raises(ValueError, match="whole pass"):
        loader.gather_in_order(torch.zeros(999))
    return (
        by_batch["ids"].tolist(),
        by_batch["name"],
        loader.gather_in_order(torch.cat([b["row"] for b in batches])).tolist(),
    )


@pytest.mark.parametrize("rows", [2, 37])
def test_gather_in_order_returns_each_row_once(rows):
    for ids, names, numbers in on_ranks(3, _gathered, rows):
        assert [[token for token in row if token > 0] for row in ids] == DATA["input_ids"][:rows]
        assert (names, numbers) == ([f"r{row}" for row in range(rows)], list(range(rows)))


def loader_for(accelerator, **options):
    return prepare_loader(
        accelerator,
        range(70),
        TokenBudgetBatchSampler(DATA, 100, **options),
        collate_fn=list,
        num_workers=1,
    )


def test_the_position_is_what_the_loop_received_even_inside_a_step(tmp_path):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    loader = loader_for(accelerator)
    whole = list(loader)
    assert (loader.epoch, loader.step) == (1, 0)
    loader.set_epoch(0)
    batches = iter(loader)
    assert list(islice(batches, 3)) == whole[:3]
    with pytest.warns(UserWarning, match="middle of a step"):
        accelerator.save_state(tmp_path)
    resumed = loader_for(accelerator)
    resumed.load_state_dict(json.loads((tmp_path / "sampler_state.json").read_text()))
    assert (resumed.step, len(resumed)) == (1, len(whole))
    assert next(iter(resumed)) == whole[3]
    assert list(resumed) == whole[3:], "a look at one batch must not lose the position"


def test_what_prepare_loader_refuses(tmp_path):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    accelerator.save_state(tmp_path)
    for options in ({"num_replicas": 2}, {"accumulation_steps": 1}):
        with pytest.raises(ValueError, match=f"given {next(iter(options))}="):
            loader_for(accelerator, **options)
    with pytest.raises(ValueError, match="70 lengths.*9 rows"):
        prepare_loader(accelerator, range(9), TokenBudgetBatchSampler(DATA, 100))
    with pytest.raises(TypeError, match="one of our batch samplers"):
        prepare_loader(accelerator, range(9), [[0, 1]])
    loader_for(accelerator)
    with pytest.raises(ValueError, match="no sampler_state.json"):
        accelerator.load_state(tmp_path)


def test_loading_leaves_the_global_generators_alone():
    loader = prepare_loader(
        Accelerator(cpu=True),
        range(70),
        TokenBudgetBatchSampler(DATA, 100),
        collate_fn=lambda _: (torch.rand(1), np.random.rand()),
    )
    before = torch.get_rng_state(), np.random.get_state()[2]
    draws = [draw for _ in range(2) for _, draw in loader]
    assert len(set(draws)) == len(draws)
    assert torch.equal(torch.get_rng_state(), before[0])
    assert np.random.get_state()[2] == before[1]


def _own_epochs():
    accelerator = Accelerator(cpu=True)
    loader = prepare_loader(accelerator, range(70), TokenBudgetBatchSampler(DATA, 100))
    loader.set_epoch(accelerator.process_index)
    list(loader)


def test_ranks_in_different_epochs_all_fail():
    assert all("different epochs, [0, 1]" in error for error in errors_on_ranks(2, _own_epochs))


def _undecodable():
    def rows():
        if os.environ["RANK"] == "1":
            b"\xff".decode()
        yield from DATA

    stream = type("Rows", (torch.utils.data.IterableDataset,), {"__iter__": lambda self: rows()})
    list(prepare_loader(Accelerator(cpu=True), stream(), max_tokens=100, collate_fn=list))


def test_an_error_reaches_the_other_ranks_with_its_type():
    first, second = errors_on_ranks(2, _undecodable)
    assert first == second
    assert first.startswith("UnicodeDecodeError: 'utf-8' codec")


def test_row_ids_are_those_of_the_current_batch():
    loader = loader_for(Accelerator(cpu=True))
    assert all(loader.row_ids == batch for batch in loader)
    with pytest.raises(ValueError, match="inside the loop"):
        assert loader.row_ids


def _beside_a_partial_state():
    with mock.patch.dict(os.environ, clear=True):
        PartialState(cpu=True)
    torch.distributed.init_process_group("gloo")
    return flat(TokenBudgetBatchSampler(DATA, 100, rank=torch.distributed.get_rank()))


def test_a_sampler_with_a_rank_trusts_the_process_group_over_an_older_state():
    assert sorted(flat(on_ranks(2, _beside_a_partial_state))) == list(range(70))


@in_new_processes
def _with_deepspeed():
    os.environ["DS_ACCELERATOR"] = "cpu"
    accelerator = Accelerator(cpu=True)
    accelerator.state.distributed_type = DistributedType.DEEPSPEED
    plugin = DeepSpeedPlugin(
        hf_ds_config={"gradient_accumulation_steps": 3, "zero_optimization": {}}
    )
    accelerator.state.deepspeed_plugins = plugin
    return loader_for(accelerator).settings.accumulation_steps


def test_the_accumulation_of_a_deepspeed_config_is_taken():
    assert on_ranks(1, _with_deepspeed) == [3]
