import numpy as np
import pytest
import torch
import transformers as tf
from datasets import Dataset

from ..helpers import models as m
from ..helpers.ranks import on_ranks

trl = pytest.importorskip("trl")


from hf_samplers.trl import DPOConfig, RewardConfig, SFTConfig  # noqa: E402
from hf_samplers.trl import DPOTrainer as DPO  # noqa: E402
from hf_samplers.trl import RewardTrainer as Reward  # noqa: E402
from hf_samplers.trl import SFTTrainer as SFT  # noqa: E402


def texts(seed):
    return [
        "".join(f" w{t}" for t in row) for row in m.tokens(m.uneven(13, high=20, seed=seed), seed)
    ]


def _step(folder, variant, ours):
    """Three epochs of one step over all rows: in our batches, or in one stock batch."""
    options = {**m.ONE_SGD_STEP, "bf16": False, "max_length": 30}
    options |= {"max_steps": 3, "learning_rate": 0.3}
    if ours:
        options |= {"max_tokens_per_batch": 400, "gradient_accumulation_steps": 2}
    else:
        options |= {"per_device_train_batch_size": 13, "per_device_eval_batch_size": 13}
    extra, model = {}, m.llama()
    if variant == "reward":
        data = {"chosen": texts(1), "rejected": texts(2)}
        kind, config = (Reward, RewardConfig) if ours else (trl.RewardTrainer, trl.RewardConfig)
        model = m.llama(tf.LlamaForSequenceClassification, num_labels=1)
    elif variant == "dpo":
        data = {"prompt": texts(0), "chosen": texts(1), "rejected": texts(2)}
        kind, config = (DPO, DPOConfig) if ours else (trl.DPOTrainer, trl.DPOConfig)
        extra["ref_model"] = m.llama(initializer_range=0.1)
    else:
        data = (
            {"prompt": texts(0), "completion": texts(1)}
            if variant == "completion-only"
            else {"text": texts(0)}
        )
        kind, config = (SFT, SFTConfig) if ours else (trl.SFTTrainer, trl.SFTConfig)
    if variant == "padding-free" and ours:
        options |= {"padding_free": True, "max_length": None, "pad_to_multiple_of": 8}
    if variant == "lora":
        import peft

        extra["peft_config"] = peft.LoraConfig(
            target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM"
        )
    data = Dataset.from_dict(data)
    trainer = kind(
        model,
        args=m.arguments(folder, config, **options),
        train_dataset=data,
        eval_dataset=data,
        processing_class=m.tokenizer(),
        **extra,
    )
    before = m.weights_of(trainer.model)
    if ours:
        assert len(trainer.get_train_dataloader()) == 2
        assert all(batch["input_ids"].numel() <= 400 for batch in trainer.get_train_dataloader())
    torch.manual_seed(0)
    trainer.train()
    trainer.evaluate()
    logs = {name: value for log in trainer.state.log_history for name, value in log.items()}
    own = {"dpo": ("rewards/margins", "logps/chosen"), "reward": ()}.get(variant, ("entropy",))
    names = ["eval_loss", *own, *(f"eval_{name}" for name in own)]
    return m.weights_of(trainer.model) - before, [logs[name] for name in names]


@pytest.mark.parametrize(
    "variant", ["padded", "padding-free", "completion-only", "lora", "dpo", "reward"]
)
def test_the_weights_and_the_logs_equal_those_of_one_big_batch(variant, tmp_path):
    ((expected, expected_logs),) = on_ranks(1, _step, tmp_path, variant, False)
    assert np.abs(expected).max() > 1e-4
    for change, logs in on_ranks(2, _step, tmp_path, variant, True):
        np.testing.assert_allclose(change, expected, atol=1e-5)
        assert logs == pytest.approx(expected_logs, rel=1e-5, abs=1e-6)


def test_a_budget_refuses_a_dpo_loss_that_is_no_mean_over_rows(tmp_path):
    options = {"loss_type": ["sigmoid", "sft"], "max_tokens_per_batch": 400}
    args = m.arguments(tmp_path, DPOConfig, bf16=False, max_steps=1, **options)
    data = Dataset.from_dict({"prompt": texts(0), "chosen": texts(1), "rejected": texts(2)})
    trainer = DPO(m.llama(), m.llama(), args, train_dataset=data, processing_class=m.tokenizer())
    with pytest.raises(ValueError, match="doesn't split"):
        trainer.train()


@pytest.mark.parametrize("columns", [None, ["rejected_ids", "chosen_ids"]])
def test_a_reward_models_pairs_stay_within_the_budget(columns, tmp_path):
    options = {"bf16": False, "max_tokens_per_batch": 90, "length_columns": columns}
    trainer = Reward(
        m.llama(tf.LlamaForSequenceClassification, num_labels=1),
        m.arguments(tmp_path, RewardConfig, **options),
        train_dataset=Dataset.from_dict({"chosen": texts(0), "rejected": [" w5"] * 13}),
        processing_class=m.tokenizer(),
    )
    batches = [batch["input_ids"] for batch in trainer.get_train_dataloader()]
    assert sum(map(len, batches)) == 26
    assert 45 < max(batch.numel() for batch in batches) <= 90
    assert trainer.train().training_loss > 0


def test_the_config_keeps_its_parents_fields_and_defaults(tmp_path):
    config = m.arguments(tmp_path, SFTConfig, bf16=False, max_tokens_per_batch=64, max_length=9)
    assert (config.max_length, config.learning_rate) == (9, trl.SFTConfig.learning_rate)
