"""Hybrids and multimodal wrappers run ahead, and train under TRL, with the stock weights."""

from functools import partial

import pytest
import transformers as tf

from hf_samplers import SortishArgumentsMixin

from ...helpers import cases as c
from ...helpers import models as m
from ...helpers import pairs as p
from ...helpers import recent
from ...helpers.recipes import ONE_ROW, prompted, stock_classes, trl_trainer
from ...helpers.sweeps import slow

pytestmark = pytest.mark.filterwarnings("ignore")
# Trainer takes a mean of the batches' means for these wrappers, and we would correct that.
GENTLE = ONE_ROW | {"learning_rate": 1e-3, "max_steps": 3, "loss_unit": "none"}


def feed_forward(model):
    return next(
        one for name, one in model.get_decoder().named_modules() if name.endswith("up_proj")
    )


@pytest.mark.parametrize("checkpointing", [False, slow(True)])
@pytest.mark.parametrize("kind", ["qwen3_5", "gemma4", slow("gemma3"), slow("qwen3_vl")])
def test_batches_of_one_row_share_their_prompt(kind, checkpointing):
    options = GENTLE | {"gradient_checkpointing": checkpointing, "max_tokens_per_pass": 300}
    share = p.shares(partial(recent.build, kind), prompted(), layer=feed_forward, **options)
    assert share[1:].max() < 0.2


@pytest.mark.parametrize(
    ("model", "data"),
    [
        (partial(c.build, "albert", "SequenceClassification", num_labels=3), p.CLASSES),
        (partial(c.build, "t5", "Seq2SeqLM"), p.TEXT),
        (partial(c.build, "bloom"), p.TEXT),
    ],
)
def test_models_that_keep_their_rows_run_fewer_passes(model, data):
    options = GENTLE | {"max_tokens_per_pass": 400}
    stock, trainer = (
        p.build(kind, model, data, **options) for kind in (tf.Trainer, p.with_mixin(tf.Trainer))
    )
    passes = m.count_positions(m.first_linear(trainer.model))
    p.assert_same(p.run(trainer), p.run(stock))
    assert len(passes) <= 8 + 2 * 2


def test_a_step_may_mix_batches_with_and_without_images():
    def collate(rows):
        if rows[0]["number"] % 4 == 3:
            return recent.with_images("llava", (0, 0), lengths=(3, 9))
        return m.collate([{name: rows[0][name] for name in ("input_ids", "labels")}])

    data = [row | {"number": number} for number, row in enumerate(prompted())]
    options = GENTLE | {"train_sampling_strategy": "sequential", "max_tokens_per_pass": 300}
    model = partial(recent.build, "llava")
    assert p.shares(model, data, collate, layer=feed_forward, **options)[1:].max() < 0.5


def test_rows_with_patches_of_images_are_weighted_as_one_big_batch():
    def collate(rows):
        return recent.with_images("qwen3_vl", [0] * len(rows), [row["length"] for row in rows])

    def run(kind, **options):
        model, data = partial(recent.build, "qwen3_vl"), [{"length": n} for n in (3, 20, 9, 5)]
        options |= {"max_steps": 1, "learning_rate": 1e-3}
        return p.run(p.build(kind, model, data, collate, **options), feed_forward)

    ours = run(
        p.with_mixin(tf.Trainer), per_device_train_batch_size=1, gradient_accumulation_steps=4
    )
    big = run(tf.Trainer, per_device_train_batch_size=4, gradient_accumulation_steps=1)
    p.assert_same(ours, big)


@pytest.mark.parametrize("name", ["SFT", "DPO", slow("GRPO")])
@pytest.mark.parametrize("kind", ["qwen3_5", slow("gemma4")])
def test_trls_trainers(kind, name, tmp_path):
    stock, config = stock_classes(name)
    config = type("Config", (SortishArgumentsMixin, config), {})
    options = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4, "max_steps": 3}
    options |= {"loss_unit": "none", "max_tokens_per_pass": 4000, "learning_rate": 1e-3}
    model = partial(recent.build, kind)
    runs = [
        p.run(trl_trainer(own, config, name, tmp_path, model=model, **options), feed_forward)
        for own in (stock, p.with_mixin(stock))
    ]
    p.assert_same(runs[1], runs[0])
    assert runs[1].positions[1:].sum() < 0.7 * runs[0].positions[1:].sum()
