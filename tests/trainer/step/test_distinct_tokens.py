"""The trainers compute each distinct token once, and end with the stock trainers' weights."""

import pickle
from functools import partial

import numpy as np
import pytest
import torch
import transformers as tf
from datasets import Dataset

from hf_samplers import SortishTrainer

from ...helpers import cases as c
from ...helpers import models as m
from ...helpers import pairs as p
from ...helpers.ranks import on_ranks
from ...helpers.recipes import (
    PROMPTS,
    inputs_for,
    instructed,
    stock_classes,
    trl_trainer,
)

trl = pytest.importorskip("trl")
from hf_samplers import trl as ours  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore")


def test_a_system_prompt_runs_once_and_the_head_on_the_labels():
    options = {"data": instructed(), "train_sampling_strategy": "sequential", "logging_steps": 1}
    stock, run = (p.run(p.build(kind, **options)) for kind in (tf.Trainer, SortishTrainer))
    p.assert_same(run, stock)
    batches = [m.collate(options["data"][start : start + 8]) for start in range(8, 40, 8)]
    assert run.positions[1:].tolist() == list(map(c.distinct_tokens, batches))
    log, real = run.trainer.state.log_history[1], batches[0]["attention_mask"].sum().item()
    assert (log["useful_share"], log["shared_token_share"]) == pytest.approx(
        (1, 1 - run.positions[1] / real)
    )
    assert (
        p.run(p.build(SortishTrainer, **options), lambda model: model.lm_head).positions == 17
    ).all()
    assert p.run(p.build(SortishTrainer, share_prefixes=False, **options)).positions[1] == real


def test_a_run_that_shares_resumes_bit_for_bit(tmp_path):
    options = {"data": instructed(), "save_strategy": "steps", "save_steps": 2, "folder": tmp_path}
    whole = p.run(p.build(SortishTrainer, **options))
    rest = p.run(p.build(SortishTrainer, **options), resume=str(tmp_path / "checkpoint-2"))
    assert (rest.update == whole.update).all() and (rest.positions == whole.positions[2:]).all()


def _on_two_ranks(prompts, options):
    data = Dataset.from_list(instructed(lambda row: PROMPTS[row // 8 % prompts] * 2))
    options = {"data": data, "train_sampling_strategy": "sequential", **options}
    stock, run = (p.run(p.build(kind, **options)) for kind in (tf.Trainer, SortishTrainer))
    p.assert_same(run, stock)
    return run.positions[1:]


@pytest.mark.parametrize("prompts", [1, 24])
def test_balancing_the_ranks_never_loses_more_sharing_than_it_gains(prompts):
    default, kept = (
        np.max(on_ranks(2, _on_two_ranks, prompts, options), axis=0).sum()
        for options in ({}, {"batching_strategy": "random"})
    )
    assert default < kept if prompts == 1 else default == kept


@pytest.mark.parametrize(
    "name", ["SFT", "DPO", "Reward", "KTO", "GRPO", "RLOO", "GKD", "ORPO", "CPO"]
)
def test_trls_trainers_and_their_second_models(name, tmp_path):
    (kind, config), runs, seconds = stock_classes(name), [], []
    for own in (kind, getattr(ours, f"{name}Trainer", None) or p.with_mixin(kind)):
        trainer = trl_trainer(
            own, config, name, tmp_path, gradient_accumulation_steps=2, max_steps=7
        )
        if second := getattr(trainer, "ref_model", None) or getattr(trainer, "teacher_model", None):
            seconds.append(p.BySteps(m.first_linear(second), in_any_pass=True))
            trainer.add_callback(seconds[-1])
        runs.append(p.run(trainer))
    p.assert_same(runs[1], runs[0])
    if name == "GKD":
        pytest.importorskip("trl", "1.20")  # an older one's loss reads the padding
    most = inputs_for(name)[-1]
    assert np.median(runs[1].positions / runs[0].positions) < most
    assert len(seconds) == 2 * (name in ("DPO", "KTO", "GRPO", "RLOO", "GKD"))
    if seconds:  # its count includes the checks
        assert min(np.divide(seconds[1].steps, seconds[0].steps)) < most


@pytest.mark.parametrize("name", ["SFT", "DPO", "GRPO", "KTO", "Reward", "RLOO"])
def test_the_configs_parse_pickle_and_keep_trls_defaults(name, tmp_path):
    kind, stock = getattr(ours, f"{name}Config"), stock_classes(name)[1]
    flags = [
        "--output_dir",
        str(tmp_path),
        "--use_cpu",
        "--bf16",
        "false",
        "--share_prefixes",
        "false",
    ]
    (config,) = trl.TrlParser(kind).parse_args_and_config(flags)
    config = pickle.loads(pickle.dumps(config))
    assert (type(config), config.share_prefixes) == (kind, False)
    assert config.learning_rate == stock.learning_rate
    trainer = getattr(ours, f"{name}Trainer")
    assert pickle.loads(pickle.dumps(trainer)) is trainer


@pytest.mark.parametrize(
    ("loss", "splits"), [("aot", False), ("aot_unpaired", False), ("sigmoid", True)]
)
def test_dpo_is_judged_though_the_policy_equals_its_reference(loss, splits, tmp_path):
    options = {
        "loss_type": [loss],
        "max_tokens_per_batch": 600,
        "gradient_accumulation_steps": 2,
        "max_steps": 1,
    }
    trainer = trl_trainer(ours.DPOTrainer, ours.DPOConfig, "DPO", tmp_path, **options)
    trainer.ref_model.load_state_dict(trainer.model.state_dict())
    if splits:
        assert trainer.train().training_loss == pytest.approx(np.log(2))
    else:
        with pytest.raises(ValueError, match="doesn't split"):
            trainer.train()


@pytest.mark.parametrize("name", ["DPO", "KTO"])
def test_precomputed_reference_scores_share_their_prompts(name, tmp_path):
    (kind, config), scores, counts = stock_classes(name), [], []
    for own in (kind, getattr(ours, f"{name}Trainer")):
        reference = m.llama(initializer_range=0.1).eval()
        counts.append(m.count_positions(m.first_linear(reference), in_any_pass=True))
        options = {"precompute_ref_log_probs": True, "repeats": 4, "per_device_train_batch_size": 2}
        trainer = trl_trainer(own, config, name, tmp_path, ref_model=reference, **options)
        scores.append(trainer.train_dataset.to_pandas().filter(like="ref_").to_numpy(float))
        assert "__getstate__" not in vars(reference)
    np.testing.assert_allclose(scores[1], scores[0], atol=1e-3)
    if name == "KTO":
        pytest.importorskip(
            "trl", "1.20"
        )  # with an older one, so few rows don't pay for the checks
    assert scores[0].size and sum(counts[1]) < (0.7 if name == "DPO" else 1) * sum(counts[0])


def test_grpo_reads_a_groups_prompt_once_to_generate(tmp_path):
    trainer = trl_trainer(ours.GRPOTrainer, trl.GRPOConfig, "GRPO", tmp_path, beta=0.0, max_steps=7)
    layer = m.first_linear(trainer.model)
    everything, trained = p.BySteps(layer, in_any_pass=True), p.BySteps(layer)
    for counter in (everything, trained):
        trainer.add_callback(counter)
    trainer.train()
    assert min(np.subtract(everything.steps, trained.steps) / trained.steps) < 1.1


def test_predictions_that_are_reduced_with_a_mask_share_their_prefixes():
    def logprobs(logits, labels):
        each = torch.nn.functional.cross_entropy(logits[:, :-1].mT, labels[:, 1:], reduction="none")
        return each.sum(1)

    found, counts = [], []
    for kind in (tf.Trainer, SortishTrainer):
        trainer = p.build(kind, others=partial(dict, preprocess_logits_for_metrics=logprobs))
        counts.append(m.count_positions(m.first_linear(trainer.model), in_any_pass=True))
        found.append(trainer.predict(instructed()).predictions)
    np.testing.assert_allclose(found[1], found[0], atol=1e-4)
    assert sum(counts[1]) < 0.5 * sum(counts[0])
