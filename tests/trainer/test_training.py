"""The trainer's arguments, batches, steps and messages."""

import dataclasses
import gc
import json
import logging
import multiprocessing
import os
import re
import warnings
from collections import Counter
from unittest import mock

import numpy as np
import pytest
import torch
import transformers as tf
from datasets import Dataset, DatasetDict

from hf_samplers import SortishArgumentsMixin, SortishTrainer, SortishTrainingArguments

from ..helpers import models as m
from ..helpers.ranks import errors_on_ranks, on_ranks
from ..helpers.runs import Stock

DATA = m.text_rows(m.uneven(50))


def trainer_for(folder, data=DATA, collator=m.collate, kind=m.RecordingTrainer, **options):
    return kind(m.llama(), m.arguments(folder, **options), collator, data)


@pytest.mark.parametrize(
    ("options", "strategy"),
    [
        ({"train_sampling_strategy": "group_by_length"}, "sortish"),
        ({"train_sampling_strategy": "batch_rebalance"}, "balanced"),
    ],
)
def test_plain_training_arguments_work(options, strategy, tmp_path, caplog):
    args = m.arguments(tmp_path, tf.TrainingArguments, num_train_epochs=1, **options)
    trainer = m.RecordingTrainer(m.llama(), args, m.collate, DATA)
    with caplog.at_level(logging.INFO, "hf_samplers"):
        metrics = trainer.train().metrics
    assert sorted(m.rows_of(vars(trainer))) == list(range(50))
    _, summary, *rest = [one.message for one in caplog.records if one.name == "hf_samplers"]
    assert summary.startswith(f"{strategy}: 7 steps per epoch, 7.1 rows per step")
    assert "Saved: The head runs on the labelled positions." in rest[0]
    planned = float(re.search(r"Useful share ([\d.]+)% \(random batching:", summary)[1]) / 100
    assert planned - 1e-3 <= metrics["train_useful_share"] <= 1
    # The steps take no longer than the whole run.
    tokens = metrics["train_real_tokens_per_second"] * metrics["train_runtime"]
    assert tokens > 0.99 * sum(map(len, DATA["input_ids"]))


def test_the_options_parse_from_flags_json_and_yaml(tmp_path):
    values = {
        "max_tokens_per_batch": 512,
        "length_columns": ["a", "b"],
        "length_scales": [0.5, 1],
        "oversize": "drop",
        "sample_with_replacement": False,
        "use_cpu": True,
    }
    flags = "--max_tokens_per_batch 512 --length_columns a b --length_scales 0.5 1"
    flags += " --oversize drop --sample_with_replacement false --use_cpu"
    (tmp_path / "a.json").write_text(json.dumps(values))
    (tmp_path / "a.yaml").write_text(
        "\n".join(f"{key}: {json.dumps(value)}" for key, value in values.items())
    )
    parser = tf.HfArgumentParser(SortishTrainingArguments)
    for (args,) in (
        parser.parse_args_into_dataclasses(flags.split()),
        parser.parse_json_file(tmp_path / "a.json"),
        parser.parse_yaml_file(tmp_path / "a.yaml"),
    ):
        assert {key: getattr(args, key) for key in values} == values
    assert all(field.metadata["help"] for field in dataclasses.fields(SortishArgumentsMixin))
    assert "--tokens_per_step" in parser.format_help()


def test_the_announced_steps_are_taken_and_the_schedule_ends_at_zero(tmp_path):
    options = {
        "max_tokens_per_batch": 100,
        "gradient_accumulation_steps": 3,
        "num_train_epochs": 3,
        "warmup_steps": 0.2,
    }
    per_epoch = dict.fromkeys(("logging_strategy", "save_strategy"), "epoch")
    run = m.train(tmp_path, DATA, {**options, **per_epoch})
    steps = run["max_steps"]
    assert Counter(step for step, _ in run["seen"]) == dict.fromkeys(range(steps), 3)
    assert run["last_rate"] == 0
    assert max(run["rates"], key=run["rates"].get) == np.ceil(0.2 * steps)
    ends = [steps // 3 * epoch for epoch in (1, 2, 3)]
    assert [(log["step"], log["epoch"]) for log in run["logs"] if "useful_share" in log] == list(
        zip(ends, (1, 2, 3), strict=True)
    )
    assert {path.name for path in tmp_path.iterdir()} == {f"checkpoint-{step}" for step in ends}


def test_a_fraction_of_an_epoch(tmp_path):
    run = m.train(tmp_path, DATA, {"per_device_train_batch_size": 5, "num_train_epochs": 1.5})
    assert (run["step"], run["max_steps"], run["epoch"]) == (15, 15, 1.5)


def test_the_budget_holds_on_the_collators_tensors(tmp_path):
    data = Dataset.from_dict({"input_ids": m.tokens(m.uneven(1000, 10, 1000))})
    collator = tf.DataCollatorWithPadding(m.tokenizer(), pad_to_multiple_of=128)
    batches = list(
        trainer_for(tmp_path, data, collator, max_tokens_per_batch=4000).get_train_dataloader()
    )
    assert max(batch["input_ids"].numel() for batch in batches) <= 4000
    assert sum(len(batch["input_ids"]) for batch in batches) == 1000


def test_a_budget_in_seconds(tmp_path):
    seconds = np.random.RandomState(0).uniform(0.5, 4, 30).round(2)
    data = Dataset.from_dict(
        {
            "input_values": [[0.1] * round(100 * s) for s in seconds],
            "labels": [[5, 6]] * 30,
            "duration": seconds,
        }
    )
    args = m.arguments(
        tmp_path, max_tokens_per_batch=9.5, length_column_name="duration", max_steps=2
    )
    trainer = SortishTrainer(m.ctc("mean"), args, m.collate, data)
    assert (
        700 < max(batch["input_values"].numel() for batch in trainer.get_train_dataloader()) <= 950
    )
    assert trainer.train().global_step == 2


def test_a_length_function_and_workers(tmp_path):
    workers = {
        "dataloader_num_workers": 2,
        "dataloader_persistent_workers": True,
        "dataloader_prefetch_factor": 3,
    }
    args, calls = m.arguments(tmp_path, num_train_epochs=2, max_tokens_per_batch=200, **workers), []
    trainer = m.RecordingTrainer(
        m.llama(),
        args,
        m.collate,
        list(DATA),
        length_function=lambda row: calls.append(1) or len(row["labels"]),
    )
    assert trainer.get_train_dataloader().prefetch_factor == 3
    trainer.train()
    rows = m.rows_of(vars(trainer))
    assert sorted(rows[:50]) == sorted(rows[50:]) == list(range(50))
    assert rows[:50] != rows[50:]
    assert len(calls) == 50


def test_persistent_workers_stop_by_themselves_when_the_trainer_is_collected(tmp_path):
    others = set(multiprocessing.active_children())
    options = {"dataloader_num_workers": 1, "dataloader_persistent_workers": True}
    trainer = trainer_for(tmp_path, max_steps=1, **options)
    trainer.train()
    (worker,) = set(multiprocessing.active_children()) - others
    with mock.patch.object(worker, "terminate", wraps=worker.terminate) as terminate:
        del trainer
        gc.collect()
    assert not worker.is_alive()
    assert not terminate.called


def test_draws_are_training_arguments(tmp_path):
    data = DATA.add_column("weight", [1.0] * 20 + [0.0] * 30)
    options = {
        "weight_column": "weight",
        "rows_per_epoch": 10,
        "sample_with_replacement": False,
        "row_repeats": 2,
    }
    counts = Counter(m.rows_of(m.train(tmp_path, data, {**options, "num_train_epochs": 1})))
    assert list(counts.values()) == [2] * 10
    assert max(counts) < 20


def test_high_drift_is_met_with_settings_that_cure_it(tmp_path):
    data = m.text_rows(m.uneven(200))
    with pytest.warns(UserWarning, match="max_tokens_per_batch=100, gradient_accumulation_steps=4"):
        trainer_for(tmp_path, data, max_tokens_per_batch=400, max_steps=1).train()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Drift")
        trainer_for(
            tmp_path, data, max_tokens_per_batch=100, gradient_accumulation_steps=4, max_steps=1
        ).train()


def _pads_to_64(rows):
    return {
        k: torch.nn.functional.pad(v, (0, 64 - v.shape[1])) if v.ndim == 2 else v
        for k, v in m.collate(rows).items()
    }


@pytest.mark.filterwarnings("ignore:The column")
@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (DATA.select([]), {}, "empty"),
        (DatasetDict(train=DATA), {}, "one split"),
        (DATA, {"length_columns": ["size"]}, r"'size'.*\['input_ids', 'labels', 'row'\]"),
        (DATA, {"length_column_name": "size"}, "'size'"),
        (DATA, {"weight_column": "size"}, "weight_column='size'.*'input_ids'"),
        (DATA.add_column("length", [None] + [50] * 49), {}, "Row 0 has length null"),
        (m.text_rows([3, 0, 4]), {}, "length 0.*row 1"),
        (DATA, {"max_tokens_per_batch": 38}, "rows exceed the budget of 38.*length 40"),
        (DATA, {"batching_strategy": "token_budget"}, "max_tokens_per_batch"),
        (DATA, {"max_batch_size": 2}, "below the batch size"),
        (DATA, {"tokens_per_step": 100}, "max_tokens_per_batch"),
        (
            DATA,
            {"tokens_per_step": 400, "max_tokens_per_batch": 100, "gradient_accumulation_steps": 2},
            "only one",
        ),
        (DATA, {"loss_unit": "words"}, "loss_unit"),
        (
            DATA,
            {"batching_strategy": "balanced", "max_tokens_per_batch": 150},
            "gradient_accumulation_steps=4",
        ),
        (DATA, {"accelerator_config": {"split_batches": True}, "sort_window": 9}, "split_batches"),
        (
            DATA,
            {"accelerator_config": {"dispatch_batches": True}, "sort_window": 9},
            "dispatch_batches",
        ),
        (DATA, {"dataloader_in_order": False, "sort_window": 9}, "dataloader_in_order"),
        (
            DATA.add_column("length", [len(x) // 2 for x in DATA["labels"]]),
            {"max_tokens_per_batch": 100, "length_columns": ["length"]},
            r"shape \(\d+, \d+\).*predicted \(\d+, \d+\).*stale",
        ),
        (
            DATA,
            {"max_tokens_per_batch": 100, "collator": _pads_to_64},
            r"shape \(\d+, 64\).*predicted",
        ),
    ],
)
def test_bad_input_raises_before_the_first_step(data, options, message, tmp_path):
    trainer = None
    with pytest.raises((ValueError, TypeError), match=message):
        grouping = (
            {} if "tokens_per_step" in options else {"train_sampling_strategy": "group_by_length"}
        )
        trainer = trainer_for(tmp_path, data, **grouping, **options)
        trainer.train()
    assert trainer is None or not trainer.seen


def test_without_a_budget_a_larger_batch_only_warns(tmp_path):
    with pytest.warns(UserWarning, match=r"shape \(8, 64\).*predicted \(8, 40\)"):
        trainer_for(
            tmp_path, collator=_pads_to_64, max_steps=1, batching_strategy="sortish"
        ).train()


def test_a_sum_of_lengths_with_a_collator_that_pads_warns(tmp_path):
    trainer = trainer_for(
        tmp_path, max_tokens_per_batch=128, batch_cost="sum", max_steps=1, skip_padding="off"
    )
    with pytest.warns(UserWarning, match="collator pads input_ids.*real tokens"):
        trainer.train()


@pytest.mark.parametrize("option", [{"row_repeats": 2}, {"rows_per_epoch": 10}])
def test_draws_from_a_stream_are_refused_by_their_argument_names(option, tmp_path):
    stream = m.text_rows(m.uneven(20)).to_iterable_dataset()
    with pytest.raises(ValueError, match=f"^{next(iter(option))} needs all rows"):
        trainer_for(tmp_path, stream, max_steps=1, **option).train()


def test_an_encoder_decoders_classes_are_no_lengths(tmp_path):
    data = Dataset.from_dict({"input_ids": [[5] * 10] * 8, "labels": [0, 1, 2, 30] * 2})
    model = tf.T5ForSequenceClassification(m.t5().config)
    trainer = SortishTrainer(model, m.arguments(tmp_path, max_tokens_per_batch=80), m.collate, data)
    assert [len(batch["labels"]) for batch in trainer.get_train_dataloader()] == [8]


def test_a_new_transform_is_measured_anew(tmp_path):
    data = m.text_rows([20] * 8)
    trainer = trainer_for(tmp_path, data, max_tokens_per_batch=40)
    for length, batches in [(5, 1), (20, 4)]:
        data.set_transform(lambda rows, n=length: {"input_ids": [r[:n] for r in rows["input_ids"]]})
        assert len(trainer.get_train_dataloader()) == batches


def test_data_parallel_and_a_sampler_of_ones_own_are_refused(tmp_path):
    trainer = trainer_for(tmp_path, max_tokens_per_batch=100)
    trainer.args._n_gpu = 2
    with pytest.raises(ValueError, match="DataParallel.*accelerate launch"):
        trainer.train()
    own = type("Own", (SortishTrainer,), {"_get_train_sampler": lambda self, dataset=None: None})
    with pytest.raises(ValueError, match="sampler of its own.*weight_column"):
        trainer_for(tmp_path, kind=own, max_tokens_per_batch=100).train()


def _disagree(folder, what):
    rank = int(os.environ["RANK"])
    floats = Dataset.from_dict({"input_ids": [[5] * 6] * 32, "labels": np.arange(32) / 7})
    paths = [{"input_ids": [5] * 6, "file": f"clips/{row}.wav"} for row in range(32)]
    data = {
        "fingerprint": DATA.shuffle(seed=rank),
        "number of rows": DATA.select(range(40 + rank)),
        "content": m.text_rows([6] * 32).shuffle(seed=rank),
        "content of floats": floats.shuffle(seed=rank),
        "content of paths": paths[:: -1 if rank else 1],
        "exceed": m.text_rows([5, 6 + 200 * rank]),
    }
    m.train(
        folder,
        data.get(what, DATA),
        {
            "max_tokens_per_batch": 100 + rank * (what == "max_tokens"),
            "seed": rank * (what == "seed"),
        },
    )


@pytest.mark.parametrize(
    "what",
    [
        "fingerprint",
        "number of rows",
        "seed",
        "max_tokens",
        "content",
        "content of floats",
        "content of paths",
        "exceed",
    ],
)
def test_ranks_that_disagree_all_fail_and_name_it(what, tmp_path):
    for error in errors_on_ranks(2, _disagree, tmp_path, what):
        assert error.startswith("ValueError")
        assert what.removesuffix(" of floats").removesuffix(" of paths") in error


@pytest.mark.parametrize("strategy", ["token_budget", "balanced"])
@pytest.mark.parametrize(("rows", "ranks"), [(1, 2), (3, 4)])
def test_fewer_rows_than_ranks_train_or_fail_everywhere(rows, ranks, strategy, tmp_path):
    data = DATA.select(range(rows))
    options = {"batching_strategy": strategy, "max_tokens_per_batch": 100, "num_train_epochs": 2}
    assert sorted(m.rows_of(*on_ranks(ranks, m.train, tmp_path, data, options))) == sorted(
        [*range(rows)] * 2
    )
    for error in errors_on_ranks(
        ranks, m.train, tmp_path, data, {**options, "dataloader_drop_last": True}
    ):
        assert "drop_last leaves nothing" in error


def test_balanced_ends_with_the_stock_trainers_weights(tmp_path):
    options = {
        "per_device_train_batch_size": 3,
        "gradient_accumulation_steps": 2,
        "num_train_epochs": 2,
        "optim": "sgd",
        "learning_rate": 0.5,
    }
    data = DATA.select(range(48))
    stock = on_ranks(2, m.train, tmp_path, data, options, None, None, m.llama, Stock)
    ours = on_ranks(2, m.train, tmp_path, data, {**options, "batching_strategy": "balanced"})
    assert m.rows_of(*ours) != m.rows_of(*stock)
    np.testing.assert_allclose(ours[0]["weights"], stock[0]["weights"], atol=1e-5)


def on_one_rank_and_on_two(budget, tmp_path):
    options = {
        "max_tokens_per_batch": budget,
        "tokens_per_step": 400,
        "num_train_epochs": 1,
        "optim": "sgd",
        "learning_rate": 0.5,
    }
    (alone,), pair = (on_ranks(ranks, m.train, tmp_path, DATA, options) for ranks in (1, 2))
    lengths = np.array([len(row) for row in DATA["labels"]])
    for runs in ([alone], pair):
        loads = Counter()
        for step, rows in (entry for run in runs for entry in run["seen"]):
            loads[step] += len(rows) * lengths[rows].max()
        assert 280 < max(loads.values()) <= 400
    return alone, pair[0]


def test_tokens_per_step_trains_alike_on_any_number_of_ranks(tmp_path):
    alone, pair = on_one_rank_and_on_two(100, tmp_path)
    assert alone["step"] == pair["step"]
    np.testing.assert_allclose(alone["weights"], pair["weights"], atol=1e-5)


def test_tokens_per_step_lowers_a_budget_that_does_not_divide_it(tmp_path):
    alone, pair = on_one_rank_and_on_two(150, tmp_path)
    assert abs(alone["step"] - pair["step"]) <= 1


def test_processes_that_do_not_know_of_each_other_are_refused(tmp_path, monkeypatch):
    trainer = trainer_for(tmp_path)
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ValueError, match="as if it were alone.*use_cpu=True"):
        trainer.train()
