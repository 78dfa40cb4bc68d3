"""The log says what is saved, and each piece of its advice saves more when it is followed."""

import logging
import re
from functools import partial

import numpy as np
import peft
import pytest
import torch
import transformers as tf
from datasets import Dataset
from torch.nn import functional as F

import hf_samplers
from hf_samplers import SortishTrainer, skip_padding
from hf_samplers.padding.reasons import Reason

from ...helpers import cases as c
from ...helpers import models as m
from ...helpers import pairs as p
from ...helpers import recent
from ...helpers.library import Keeping
from ...helpers.recipes import (
    ONE_ROW,
    Reading,
    instructed,
    prompted,
    stock_classes,
    trl_trainer,
    with_lora,
)

pytestmark = pytest.mark.filterwarnings("ignore")


def logged(caplog, trainer, layer=m.first_linear):
    """The lines of a run, and the positions that it computed."""
    caplog.clear()
    with caplog.at_level(logging.INFO, "hf_samplers"):
        positions = p.run(trainer, layer).positions
    return [one.message for one in caplog.records if one.name == "hf_samplers"], positions


def test_one_block_at_the_start_and_one_line_at_the_end(caplog):
    options = {"data": prompted(), **ONE_ROW}
    stock = p.run(p.build(tf.Trainer, **options)).positions.sum()
    trainer = p.build(SortishTrainer, **options)
    trainer.args.__class__ = tf.TrainingArguments
    lines, ours = logged(caplog, trainer)
    (block,) = [line for line in lines if "skip_padding" in line]
    starts = [line.split()[0] for line in block.splitlines()]
    assert starts == ["skip_padding:", "Saved:", "Not", "To"]
    assert block.endswith("in hf_samplers.SortishTrainingArguments.")
    assert f"computed {ours.sum() / stock:.0%} of the {stock:,} tokens" in lines[-1]


def hooked(build):
    model = build()
    model.get_decoder().layers[0].register_forward_hook(lambda *_: None)
    return model


def with_a_hook_on_the_head():
    model = m.llama()
    model.lm_head.register_forward_hook(lambda *_: None)
    return model


def stuck():
    model = m.llama()
    model.model.norm = Keeping(model.model.norm, None)
    return model


def giving(**more):
    return lambda rows: m.collate(rows) | more


def labelling_the_padding(rows):
    return m.collate(rows) | {"labels": m.collate(rows)["input_ids"]}


def with_an_empty_row(rows):
    batch = m.collate(rows)
    batch["attention_mask"][0] = 0
    return batch


def reading(weights):
    """A loss of one's own, with a term on the logits where `weights` of the batch isn't zero."""

    def loss(trainer, model, inputs):
        output = model(**inputs)
        return output.loss + (output.logits.square() * weights(inputs)[..., None]).mean()

    return {"kind": p.with_mixin(p.with_loss(loss))}


def real(inputs):
    return inputs["attention_mask"]


def scored(inputs):
    return F.pad(inputs["labels"][:, 1:] != -100, (0, 1))


def compiled(**options):
    return lambda: torch.compile(m.llama(), backend="eager", **options)


HEAD = {"layer": lambda model: model.lm_head, "data": instructed()}
OWN_LOSS = reading(scored) | {"data": instructed()}
AHEAD = {"data": prompted(), **ONE_ROW, "max_tokens_per_pass": 300}
EAGER = {"model": partial(c.build, attention="eager")}
CLASSIFIER = {"model": m.bert, "data": p.CLASSES}
# What the advice says, a run that gets it, and the change that follows it.
# Where it names an option, that is taken from the log.
ADVICE = [
    (Reason.TURNED_OFF, {"skip_padding": "off"}, None),
    (
        Reason.MAX_SHAPES,
        {"max_shapes": 1, "max_tokens_per_batch": 480, "data": Dataset.from_list(p.TEXT)},
        {"max_shapes": None},
    ),
    (Reason.FULL_GRAPH, {"model": compiled(fullgraph=True)}, {"model": compiled()}),
    (Reason.CACHE, {"collator": giving(use_cache=True)}, {"collator": giving(use_cache=False)}),
    (Reason.INNER_STATES, {"collator": giving(output_hidden_states=True)}, {"collator": m.collate}),
    (Reason.PADDING_LABELS, {"collator": labelling_the_padding}, {"collator": m.collate}),
    (Reason.EMPTY_ROW, CLASSIFIER | {"collator": with_an_empty_row}, {"collator": m.collate}),
    (Reason.EAGER_LEFT_PADDING, EAGER | {"collator": p.on_the_left}, {"collator": m.collate}),
    (Reason.READS_PADDING, reading(lambda inputs: real(inputs) + 1), reading(real)),
    (Reason.LOGITS_READ, HEAD | reading(real), reading(scored)),
    (Reason.OWN_HEAD, HEAD | {"model": with_a_hook_on_the_head}, {"model": m.llama}),
    (Reason.RANDOMNESS, OWN_LOSS | {"model": partial(with_lora, 0.1)}, {"model": with_lora}),
    (
        Reason.SEES_EACH_BATCH,
        AHEAD | {"others": lambda: {"callbacks": [Reading()]}},
        {"others": dict},
    ),
    (
        Reason.ONE_BATCH_AT_A_TIME,
        AHEAD | {"accelerator_config": {"gradient_accumulation_kwargs": {"sync_each_batch": True}}},
        {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 1},
    ),
    ("treats all positions alike", {"model": partial(hooked, m.llama)}, None),
    ("treats all positions alike", {"model": partial(hooked, partial(recent.build, "lfm2"))}, None),
    ("max_tokens_per_pass", {"data": prompted(), **ONE_ROW}, None),
    ("group_by_length", {"model": stuck, "data": Dataset.from_list(p.TEXT)}, None),
]


@pytest.mark.parametrize(("advice", "options", "change"), ADVICE)
def test_advice_saves_more_when_it_is_followed(advice, options, change, caplog):
    def run(kind=SortishTrainer, layer=m.first_linear, **options):
        return logged(caplog, p.build(kind, **options), layer)

    lines, before = run(**options)
    words = getattr(advice, "value", [advice])[-1].partition("{")[0]
    line = next(one for line in lines for one in line.splitlines() if words in one)
    if change is None:
        name, value = re.search(r'(\w+)=("\w+"|\d+) in SortishTrainingArguments', line).groups()
        change = {name: eval(value)}
    assert run(**options | change)[1][1:].sum() < 0.8 * before[1:].sum()


def test_all_advice_is_followed_by_a_test():
    """Except that one CPU can't show DataParallel. Generation's is followed below."""
    followed = {advice for advice, *_ in ADVICE} | {Reason.DATA_PARALLEL, Reason.DRAWS_TOKENS}
    assert {reason for reason in Reason if reason.value[1]} <= followed


def test_without_dropout_generation_shares_its_prompts():
    prompts = {"input_ids": torch.tensor([p.IDS[0]] * 8), "max_new_tokens": 1}
    for dropout, expected in ((0.1, "Set lora_dropout=0"), (0.0, "distinct prompt token once")):
        model = with_lora(dropout).train()
        skipper = skip_padding(model, m.collate(p.TEXT[:8]))
        model.generate(**prompts)
        assert expected in skipper.reason


def test_a_plain_loop_is_told_its_own_keyword():
    rows = m.collate(p.TEXT[:8])
    assert 'layout="flat" in the call of' in skip_padding(hooked(m.llama), rows).reason
    assert skip_padding(hooked(m.llama), rows, layout="flat").layout == "flat"


def test_the_config_that_is_named_takes_the_option(caplog, tmp_path):
    from hf_samplers import trl

    options = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 8, "max_steps": 2}
    trainer = trl_trainer(trl.SFTTrainer, stock_classes("SFT")[1], "SFT", tmp_path, **options)
    lines, before = logged(caplog, trainer)
    room, name = re.search(r"max_tokens_per_pass=(\d+) in ([\w.]+)\.", "".join(lines)).groups()
    config = eval(name, {"hf_samplers": hf_samplers})
    trainer = trl_trainer(
        trl.SFTTrainer, config, "SFT", tmp_path, max_tokens_per_pass=int(room), **options
    )
    assert logged(caplog, trainer)[1].sum() < 0.6 * before.sum()


def test_activated_lora_is_not_blamed_on_a_hook(caplog):
    config = peft.LoraConfig(task_type="CAUSAL_LM", alora_invocation_tokens=p.IDS[0][:1])
    trainer = p.build(SortishTrainer, lambda: peft.get_peft_model(m.llama(), config))
    text = "\n".join(logged(caplog, trainer)[0])
    assert "PEFT gives each row" in text and "hook" not in text and "To save most" not in text


def test_an_input_for_each_row_that_the_backbone_ignores_is_no_obstacle(caplog):
    """As a reranker's scores are, which sentence-transformers hands on."""
    trainer = p.build(SortishTrainer, m.bert, p.CLASSES, giving(scores=torch.zeros(8, 1)))
    assert logged(caplog, trainer)[1][1:].sum() < 2.2 * np.mean(p.LENGTHS) * 8 * 2
