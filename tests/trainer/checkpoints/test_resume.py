"""Resuming: exactly, on other hardware, after kills, and after running out of memory."""

import json
import os
import signal
import time
from collections import Counter
from functools import partial

import numpy as np
import pytest
import torch
import transformers as tf

from ...helpers import models as m
from ...helpers.ranks import errors_on_ranks, on_ranks
from ...helpers.runs import ALL, DATA, DROPOUT, SGD, Stock
from ...helpers.sweeps import slow

BUDGET = {"max_tokens_per_batch": 120, "num_train_epochs": 2, "learning_rate": 1e-2}


def test_two_ranks_resume_bit_for_bit_from_anywhere(tmp_path):
    options = {
        **BUDGET,
        "num_train_epochs": 3,
        "gradient_accumulation_steps": 2,
        "dataloader_num_workers": 2,
        "save_strategy": "steps",
        "save_steps": 1,
    }
    whole = on_ranks(2, m.train, tmp_path / "whole", DATA, options, None, None, DROPOUT)
    per_epoch, rows = whole[0]["step"] // 3, m.rows_of(*whole)
    assert per_epoch >= 3
    assert [sorted(rows[at : at + 60]) for at in (0, 60, 120)] == [ALL] * 3
    starts = [
        ("whole", 1),
        ("whole", per_epoch),
        ("whole", per_epoch + 2),
        ("0", 2 * per_epoch + 1),
    ]
    for number, (source, step) in enumerate(starts):
        checkpoint = str(tmp_path / source / f"checkpoint-{step}")
        resumed = on_ranks(
            2, m.train, tmp_path / str(number), DATA, options, checkpoint, None, DROPOUT
        )
        for now, before in zip(resumed, whole, strict=True):
            assert now["seen"] == [entry for entry in before["seen"] if entry[0] >= step]
            assert (now["weights"] == before["weights"]).all()
            assert now["epoch"] == 3


class Watched(torch.utils.data.Dataset):
    def __init__(self):
        self.fetched = []

    def __len__(self):
        return 60

    def get_source_len(self, row):
        return len(DATA[row]["labels"])

    def __getitem__(self, row):
        self.fetched.append(row)
        return DATA[row]


def test_resuming_loads_no_finished_row_and_a_finished_run_stays_finished(tmp_path):
    options, data = {**BUDGET, "num_train_epochs": 1}, Watched()
    first = m.train(tmp_path, DATA, options, stop=4)
    rest = m.train(tmp_path, data, {**options, "save_strategy": "epoch"}, resume=True)
    assert sorted(m.rows_of(first) + data.fetched) == ALL
    assert m.train(tmp_path, DATA, options, resume=True)["step"] == rest["step"]


def test_a_run_moves_from_2_ranks_to_3_to_1(tmp_path):
    runs = on_ranks(2, m.train, tmp_path, DATA, {**BUDGET, "max_tokens_per_batch": 80}, None, 3)
    runs += on_ranks(3, m.train, tmp_path, DATA, {**BUDGET, "max_tokens_per_batch": 50}, True, 6)
    runs += on_ranks(1, m.train, tmp_path, DATA, BUDGET, True)
    rows, last = m.rows_of(*runs), runs[-1]
    assert sorted(rows[:60]) == sorted(rows[60:]) == ALL
    assert (last["step"], last["epoch"], last["last_rate"]) == (last["max_steps"], 2, 0)
    rates = [
        rate for _, rate in sorted({k: v for run in runs for k, v in run["rates"].items()}.items())
    ]
    falls = -np.diff([*rates, 0])
    assert 0 < falls.min() <= falls.max() < 2 * falls.min()


def test_a_stretched_schedule_resumes_bit_for_bit(tmp_path):
    m.train(tmp_path, DATA, BUDGET, stop=3)
    changed, start = (
        {**BUDGET, "max_tokens_per_batch": 70, "lr_scheduler_type": "linear"},
        str(tmp_path / "checkpoint-3"),
    )
    whole = m.train(tmp_path / "a", DATA, changed, resume=start)
    m.train(tmp_path / "b", DATA, changed, resume=start, stop=8)
    assert (
        m.train(tmp_path / "b", DATA, changed, resume=True)["weights"] == whole["weights"]
    ).all()


@pytest.mark.parametrize("strategy", ["token_budget", slow("balanced")])
def test_2_by_2_resumed_as_1_by_4_ends_with_the_same_weights(strategy, tmp_path):
    options = {
        **SGD,
        "num_train_epochs": 2,
        "batching_strategy": strategy,
        "max_tokens_per_batch": 120,
        "per_device_train_batch_size": 2,
    }
    saving = {"gradient_accumulation_steps": 2, "save_strategy": "steps", "save_steps": 2}
    whole, _ = on_ranks(2, m.train, tmp_path, DATA, {**options, **saving})
    resumed = m.train(
        tmp_path / "new",
        DATA,
        {**options, "gradient_accumulation_steps": 4},
        resume=str(tmp_path / "checkpoint-2"),
    )
    np.testing.assert_allclose(resumed["weights"], whole["weights"], atol=1e-5)


def test_batch_1_by_4_resumed_at_4_by_1_takes_8_steps(tmp_path, caplog):
    data, one_epoch = DATA.select(range(32)), {"num_train_epochs": 1}
    first = m.train(
        tmp_path,
        data,
        {**one_epoch, "per_device_train_batch_size": 1, "gradient_accumulation_steps": 4},
        stop=3,
    )
    rest = m.train(tmp_path, data, {**one_epoch, "per_device_train_batch_size": 4}, resume=True)
    assert rest["step"] == 8
    assert sorted(m.rows_of(first, rest)) == list(range(32))
    assert "batch_size 1 → 4, accumulation_steps 4 → 1" in caplog.text


def test_a_run_set_by_max_steps_ends_there_under_another_strategy(tmp_path):
    first = m.train(tmp_path, DATA, {**BUDGET, "max_steps": 20}, stop=5)
    rest = m.train(
        tmp_path,
        DATA,
        {"max_steps": 20, "batching_strategy": "balanced", "per_device_train_batch_size": 16},
        resume=True,
    )
    assert (rest["step"], rest["last_rate"]) == (20, 0)
    assert sorted(m.rows_of(first, rest)[:60]) == ALL


@pytest.mark.parametrize("other", [DATA.select(range(50)), DATA.shuffle(seed=0)])
def test_other_data_is_refused_unless_the_epoch_starts_afresh(other, tmp_path):
    m.train(tmp_path, DATA, BUDGET, stop=4)
    with pytest.raises(ValueError, match="ignore_data_skip"):
        m.train(tmp_path, other, BUDGET, resume=True)
    run = m.train(tmp_path, other, {**BUDGET, "ignore_data_skip": True}, resume=True)
    assert Counter(m.rows_of(run)) == dict.fromkeys(other["row"], 2)
    assert run["last_rate"] == 0


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda text: text[:100], "cut or damaged"),
        (lambda text: text.replace('"batches": 4', '"batches": 5'), "edited"),
        (lambda text: json.dumps({**json.loads(text), "format": 99}), "Upgrade"),
    ],
)
def test_a_spoilt_state_file_gives_a_clear_error(spoil, message, tmp_path):
    m.train(tmp_path, DATA, BUDGET, stop=4)
    path = tmp_path / "checkpoint-4" / "sampler_state.json"
    path.write_text(spoil(path.read_text()))
    with pytest.raises(ValueError, match=message):
        m.train(tmp_path, DATA, BUDGET, resume=True)


@pytest.mark.parametrize(
    "name",
    ["optimizer.pt", *map(slow, ["trainer_state.json", "model.safetensors", "rng_state.pth"])],
)
def test_an_incomplete_checkpoint_is_passed_over_or_named(name, tmp_path):
    options = {**BUDGET, "save_strategy": "steps", "save_steps": 2, "save_total_limit": 2}
    whole = m.train(tmp_path / "whole", DATA, options, model=DROPOUT)
    m.train(tmp_path, DATA, options, stop=6, model=DROPOUT)
    path = tmp_path / "checkpoint-6" / name
    path.write_bytes(path.read_bytes()[:50])
    with pytest.raises(ValueError, match=f"checkpoint-6 is incomplete .{name}"):
        m.train(tmp_path, DATA, options, resume=str(path.parent), model=DROPOUT)
    with pytest.warns(UserWarning, match="checkpoint-6 is incomplete.*checkpoint-4"):
        resumed = m.train(tmp_path, DATA, options, resume=True, model=DROPOUT)
    assert (resumed["weights"] == whole["weights"]).all()


@pytest.mark.parametrize("stop", [3, 5, 7])
def test_a_stock_checkpoint_goes_on_with_the_rows_not_reached(stop, tmp_path):
    options = {
        "per_device_train_batch_size": 3,
        "gradient_accumulation_steps": 2,
        "num_train_epochs": 2,
        "data_seed": 5,
    }
    stock = on_ranks(2, m.train, tmp_path, DATA, options, None, stop, m.llama, Stock)
    ours = m.train(tmp_path, DATA, {**BUDGET, "learning_rate": 5e-5}, resume=True)
    rows = m.rows_of(*stock, ours)
    assert sorted(rows[:60]) == sorted(rows[60:]) == ALL
    assert (ours["rates"][stop], ours["last_rate"]) == (pytest.approx(5e-5 * (1 - stop / 10)), 0)


@pytest.mark.parametrize(
    ("first", "stop", "epochs"),
    [
        ({"num_train_epochs": 1}, 5, 3),
        ({"num_train_epochs": 1.5}, 8, 2),
        ({"num_train_epochs": 4}, 2, 2),
        ({"max_steps": 7}, 7, 3),
    ],
)
def test_a_stock_checkpoint_goes_on_for_other_epochs_at_the_stock_rates(
    first, stop, epochs, tmp_path
):
    sizes = {"per_device_train_batch_size": 7, "gradient_accumulation_steps": 2}
    m.train(tmp_path, DATA, sizes | first, None, stop, m.llama, Stock)
    then, start = sizes | {"num_train_epochs": epochs}, str(tmp_path / f"checkpoint-{stop}")
    stock = m.train(tmp_path / "stock", DATA, then, start, None, m.llama, Stock)
    ours = m.train(tmp_path / "ours", DATA, then, start)
    assert ours["rates"] == pytest.approx(stock["rates"]) and max(ours["rates"].values()) > 0


@pytest.mark.parametrize(
    ("strategy", "rows", "why"),
    [("group_by_length", 60, "group_by_length"), ("random", 40, "40 rows")],
)
def test_a_stock_order_that_cannot_be_rebuilt_says_so(strategy, rows, why, tmp_path):
    m.train(tmp_path, DATA, {"train_sampling_strategy": strategy}, stop=3, kind=Stock)
    with pytest.raises(ValueError, match=f"can't be rebuilt.*{why}.*ignore_data_skip"):
        m.train(tmp_path, DATA.select(range(rows)), BUDGET, resume=True)


class Terminated(m.RecordingTrainer):
    """Rank 1 alone gets SIGTERM, in the middle of a step."""

    def compute_loss(self, *args, **kwargs):
        if (self.state.global_step, self.substep, self.args.process_index) == (2, 1, 1):
            (manager,) = [
                c.jit_manager for c in self.callback_handler.callbacks if hasattr(c, "jit_manager")
            ]
            manager.kill_wait = 0
            os.kill(os.getpid(), signal.SIGTERM)
            while not manager.is_checkpoint_requested:
                time.sleep(0.01)
        return super().compute_loss(*args, **kwargs)


def test_the_checkpoint_on_sigterm_resumes_exactly(tmp_path):
    options = {
        **BUDGET,
        "gradient_accumulation_steps": 2,
        "enable_jit_checkpoint": True,
        "save_on_each_node": True,
    }
    whole = on_ranks(2, m.train, tmp_path / "whole", DATA, options, None, None, DROPOUT)
    first = on_ranks(2, m.train, tmp_path, DATA, options, None, None, DROPOUT, Terminated)
    rest = on_ranks(2, m.train, tmp_path, DATA, options, True, None, DROPOUT)
    assert first[0]["step"] == 3
    assert (rest[0]["weights"] == whole[0]["weights"]).all()


class SavesMidStep(m.RecordingTrainer):
    def training_step(self, model, *args, **kwargs):
        if (self.state.global_step, self.substep) == (2, 1):
            self._save_checkpoint(model, None)
        return super().training_step(model, *args, **kwargs)


def test_a_checkpoint_from_the_middle_of_a_step_runs_that_step_again(tmp_path):
    options = {**BUDGET, "gradient_accumulation_steps": 2}
    whole = m.train(tmp_path, DATA, options, model=DROPOUT, kind=SavesMidStep)
    assert (
        m.train(tmp_path, DATA, options, resume=True, model=DROPOUT)["weights"] == whole["weights"]
    ).all()


class Cramped(tf.LlamaForCausalLM):
    def forward(self, input_ids, attention_mask=None, labels=None):
        if input_ids.numel() > 100:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
        return super().forward(input_ids, attention_mask, labels=labels)


CRAMPED = partial(m.llama, Cramped)


@pytest.mark.parametrize(
    "sizes",
    [
        {"max_tokens_per_batch": 400},
        slow({"loss_unit": "tokens"}),  # or the model's own class would get Trainer's retry
        slow({"batching_strategy": "balanced", "per_device_train_batch_size": 4}),
    ],
)
def test_auto_find_batch_size_goes_on_and_resumes(sizes, tmp_path):
    options = {
        **sizes,
        "num_train_epochs": 2,
        "auto_find_batch_size": True,
        "save_strategy": "steps",
        "save_steps": 3,
    }
    with pytest.warns(UserWarning, match="Out of memory. Going on with"):
        whole = m.train(tmp_path, DATA, options, model=CRAMPED)
    assert (whole["step"], whole["last_rate"]) == (whole["max_steps"], 0)
    # A failed step's first batches reached a gradient that was thrown away.
    accumulation = Counter(step for step, _ in whole["seen"])[whole["step"] - 1]
    assert accumulation > 1
    resumed = m.train(
        tmp_path / "new", DATA, options, resume=str(tmp_path / "checkpoint-3"), model=CRAMPED
    )
    assert (resumed["weights"] == whole["weights"]).all()
    assert sorted(m.rows_of(whole)[-60:]) == ALL


class Tally(m.RecordingTrainer):
    """Runs out of memory once, late, and forgets the rows of the step that failed."""

    failed = False

    def compute_loss(self, *args, **kwargs):
        if (self.state.global_step, self.substep, self.failed) == (2, 1, False):
            self.failed, self.seen[:] = True, [entry for entry in self.seen if entry[0] < 2]
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return super().compute_loss(*args, **kwargs)


def test_running_out_of_memory_mid_epoch_loses_and_doubles_no_row(tmp_path):
    options = {**BUDGET, "gradient_accumulation_steps": 2, "auto_find_batch_size": True}
    with pytest.warns(UserWarning, match="max_tokens_per_batch=60, gradient_accumulation_steps=4"):
        rows = m.rows_of(m.train(tmp_path, DATA, options, kind=Tally))
    assert sorted(rows[:60]) == sorted(rows[60:]) == ALL


class Fails(tf.TrainerCallback):
    def __init__(self, event):
        setattr(self, event, self.once)
        self.failed = False

    def once(self, args, state, control, **kwargs):
        if state.global_step == 3 and not self.failed:
            self.failed = True
            raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")


@pytest.mark.parametrize("event", [slow("on_step_begin"), "on_optimizer_step", slow("on_step_end")])
def test_running_out_of_memory_elsewhere_never_starts_the_run_over(event, tmp_path):
    args = m.arguments(tmp_path, **BUDGET, auto_find_batch_size=True)
    trainer = m.RecordingTrainer(m.llama(), args, m.collate, DATA, callbacks=[Fails(event)])
    if event == "on_step_begin":
        trainer.train()
        assert sorted(m.rows_of({"seen": trainer.seen})) == sorted(ALL * 2)
    else:
        with pytest.raises(torch.OutOfMemoryError, match="auto_find_batch_size can't help"):
            trainer.train()


def test_without_a_saved_scheduler_the_rate_starts_anew_and_resumes_from_there(tmp_path):
    m.train(tmp_path, DATA, {**BUDGET, "save_only_model": True}, stop=9)
    larger = {**BUDGET, "max_tokens_per_batch": 200, "save_strategy": "steps", "save_steps": 11}
    with pytest.warns(UserWarning, match="holds no optimizer"):
        rates = list(m.train(tmp_path, DATA, larger, resume=True)["rates"].values())
    assert rates[0] == BUDGET["learning_rate"]
    assert rates[-1] > 0
    np.testing.assert_allclose(np.diff(rates), rates[1] - rates[0])
    again = m.train(tmp_path / "new", DATA, larger, resume=str(tmp_path / "checkpoint-11"))
    assert list(again["rates"].values()) == rates[2:]


def test_on_several_ranks_the_error_names_the_batch_and_the_way_on(tmp_path):
    options = {"max_tokens_per_batch": 400, "auto_find_batch_size": True}
    for error in errors_on_ranks(2, m.train, tmp_path, DATA, options, None, None, CRAMPED):
        assert " rows × " in error
        assert (
            "Lowering max_tokens_per_batch and resuming from the last checkpoint is safe" in error
        )


class Peeking(m.RecordingTrainer):
    def log(self, *args, **kwargs):
        next(iter(self.callback_handler.train_dataloader))
        if self.is_world_process_zero():
            next(iter(self.get_train_dataloader()))
        super().log(*args, **kwargs)


def test_looking_at_a_batch_during_training_moves_nothing(tmp_path):
    options = {**BUDGET, "logging_steps": 1}
    plain = on_ranks(2, m.train, tmp_path, DATA, options)
    peeking = on_ranks(2, m.train, tmp_path, DATA, options, None, None, m.llama, Peeking)
    assert m.rows_of(*peeking) == m.rows_of(*plain)


@pytest.mark.filterwarnings("ignore:The checkpoint holds no")
@pytest.mark.parametrize(
    "pattern", ["*r_[sr][tu][an]*.json", *map(slow, ["optimizer.pt", "training_args.bin", "rng*"])]
)
def test_a_checkpoint_resumes_with_files_deleted(pattern, tmp_path):
    whole = m.train(tmp_path, DATA, {**BUDGET, "save_strategy": "steps", "save_steps": 5})
    folder = tmp_path / "checkpoint-5"
    for path in folder.glob(pattern):
        path.unlink() if path.name != "trainer_state.json" else None
    assert len(list(folder.iterdir())) < len(list((tmp_path / "checkpoint-10").iterdir()))
    rest = m.train(tmp_path / "new", DATA, BUDGET, resume=str(folder))
    assert rest["seen"] == whole["seen"][5:]


def test_a_checkpoint_resumes_with_its_weights_converted(tmp_path):
    whole = m.train(tmp_path, DATA, BUDGET, stop=5)
    folder = tmp_path / "checkpoint-5"
    tf.LlamaForCausalLM.from_pretrained(folder).half().save_pretrained(folder)
    assert sorted(m.rows_of(whole, m.train(tmp_path, DATA, BUDGET, resume=True))) == sorted(ALL * 2)


def test_a_kill_while_a_checkpoint_is_saved_again_leaves_it_whole(tmp_path):
    class Killed(m.RecordingTrainer):
        saves = 0

        def _save_optimizer_and_scheduler(self, folder):
            self.saves += 1
            if self.saves == 2:
                raise KeyboardInterrupt
            super()._save_optimizer_and_scheduler(folder)

    options = {**BUDGET, "save_strategy": "epoch", "save_total_limit": 1}
    with pytest.raises(KeyboardInterrupt):
        m.train(tmp_path, DATA, options, stop=3, kind=Killed)
    assert min(m.train(tmp_path, DATA, options, resume=True)["rates"]) == 3


def test_ray_tunes_checkpoint_holds_the_position(tmp_path):
    args = m.arguments(tmp_path / "run", **BUDGET)
    trainer = m.RecordingTrainer(m.llama(), args, m.collate, DATA, callbacks=[m.StopAt(4)])
    trainer.train()
    trainer._tune_save_checkpoint(str(tmp_path))
    rest = m.train(tmp_path, DATA, BUDGET, resume=True)
    assert sorted(m.rows_of(vars(trainer), rest)) == sorted(ALL * 2)


@pytest.mark.parametrize("stop", [4, 6])
def test_an_epoch_that_ends_early_leaves_the_rates_pace_alone(stop, tmp_path):
    class Early(tf.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            control.should_epoch_stop = state.global_step == 4

    def run(folder, resume=None):
        args = m.arguments(folder, **BUDGET, save_strategy="steps", save_steps=2)
        trainer = m.RecordingTrainer(m.llama(), args, m.collate, DATA, callbacks=[Early])
        trainer.train(resume)
        return trainer.rates

    whole = run(tmp_path)
    rest = run(tmp_path / "new", str(tmp_path / f"checkpoint-{stop}"))
    assert rest == {step: rate for step, rate in whole.items() if step >= stop}
