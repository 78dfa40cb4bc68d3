"""A step's gradient is that of one big batch. The oracle is plain torch on all rows at once."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import pytest
import torch
import transformers as tf
from accelerate.utils import gather_object
from datasets import Dataset
from torch.nn.functional import cross_entropy

from hf_samplers import SortishTrainer

from ...helpers import models as m
from ...helpers.ranks import on_ranks
from ...helpers.runs import token_loss
from ...helpers.sweeps import slow

LENGTHS = m.uneven(21)
RNG = np.random.RandomState(0)
IDS = m.tokens(LENGTHS)
TEXT = {"input_ids": IDS, "labels": IDS}
CLASSES = {"input_ids": IDS, "labels": RNG.randint(3, size=21).tolist()}
PAIRS = {"input_ids": IDS, "labels": m.tokens(m.uneven(21, seed=1))}
SPEECH = {
    "input_values": [RNG.randn(16 * n).tolist() for n in LENGTHS],
    "labels": [x[: len(x) // 3 + 1] for x in IDS],
}


def sparse(rows):
    return [[label if RNG.rand() < 0.4 else -100 for label in row] for row in rows]


def lora(model):
    import peft

    return peft.get_peft_model(
        model,
        peft.LoraConfig(
            target_modules=["q_proj", "v_proj"], init_lora_weights=False, task_type="CAUSAL_LM"
        ),
    )


def prompt_tuned(model):
    import peft

    return peft.get_peft_model(
        model, peft.PromptTuningConfig(num_virtual_tokens=3, task_type="CAUSAL_LM")
    )


class OwnMean(SortishTrainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return cross_entropy(model(**inputs).logits, inputs["labels"])


class OwnSum(SortishTrainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return (
            token_loss(model(**inputs).logits, inputs["labels"], reduction="sum")
            / num_items_in_batch
        )


class OwnStep(SortishTrainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        loss = model(**self._prepare_inputs(inputs)).loss / self.args.gradient_accumulation_steps
        self.accelerator.backward(loss)
        return loss.detach()


class CountingStep(SortishTrainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        inputs = self._prepare_inputs(inputs)
        loss = self.compute_loss(model, inputs, num_items_in_batch=num_items_in_batch)
        self.accelerator.backward(loss)
        return loss.detach()


class TwoPasses(SortishTrainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        inputs, total = self._prepare_inputs(inputs), 0
        for share in (0.25, 0.75):
            loss = model(**inputs).loss * share / self.args.gradient_accumulation_steps
            loss.backward()
            total += loss.detach()
        return total


class Bag(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed = torch.nn.Embedding(m.VOCABULARY, 3)

    def forward(self, input_ids, attention_mask, labels):
        logits = (self.embed(input_ids) * attention_mask[..., None]).sum(dim=1) / 10
        return {"loss": cross_entropy(logits, labels), "logits": logits}


@dataclass
class Case:
    model: Callable
    data: dict
    options: dict = field(default_factory=dict)
    oracle: Callable = lambda outputs, labels: outputs["loss"]
    trainer: dict = field(default_factory=dict)
    kind: type = SortishTrainer


CASES = {
    "llama": Case(m.llama, TEXT),
    "gpt2": Case(m.gpt2, TEXT),
    "unshifted decoder": Case(lambda: m.bart(tf.BartForCausalLM), TEXT),
    "batches without labels": Case(
        m.llama, {**TEXT, "labels": [x if len(x) > 20 else [-100] * len(x) for x in IDS]}
    ),
    "fillers": Case(m.llama, {name: rows[:1] for name, rows in TEXT.items()}),
    "masked lm": Case(lambda: m.bert(tf.BertForMaskedLM), {**TEXT, "labels": sparse(IDS)}),
    "classifier": Case(m.bert, CLASSES),
    "classifier with unlabelled rows": Case(
        m.bert, {**CLASSES, "labels": sparse([CLASSES["labels"]])[0]}
    ),
    "llama classifier": Case(
        lambda: m.llama(tf.LlamaForSequenceClassification, num_labels=3), CLASSES
    ),
    "regression": Case(lambda: m.bert(num_labels=1), {**CLASSES, "labels": RNG.rand(21).tolist()}),
    "multi-label": Case(
        m.bert, {**CLASSES, "labels": RNG.randint(2, size=(21, 3)).astype(float).tolist()}
    ),
    "token classifier": Case(
        lambda: m.bert(tf.BertForTokenClassification),
        {**TEXT, "labels": sparse([[t % 3 for t in x] for x in IDS])},
    ),
    "multiple choice": Case(
        lambda: m.bert(tf.BertForMultipleChoice),
        {**CLASSES, "input_ids": [[x, x[::-1], sorted(x)] for x in IDS]},
    ),
    "question answering": Case(
        lambda: m.bert(tf.BertForQuestionAnswering, 2),
        {
            "input_ids": [x[:9] for x in IDS[:4]] + [x + x + x for x in IDS[4:]],
            "start_positions": [1] * 21,
            "end_positions": [2] * 21,
        },
        {"pad": 120},
    ),
    "t5": Case(m.t5, PAIRS),
    "bart": Case(m.bart, PAIRS),
    "whisper": Case(m.whisper, {"input_features": RNG.randn(21, 4, 100).tolist(), "labels": IDS}),
    "ctc mean": Case(lambda: m.ctc("mean"), SPEECH),
    "ctc sum": Case(lambda: m.ctc("sum"), SPEECH, {"learning_rate": 1e-3}),
    "ctc sum with fillers": Case(
        lambda: m.ctc("sum"),
        {name: rows[:3] for name, rows in SPEECH.items()},
        {"learning_rate": 1e-3},
    ),
    "lora": Case(lambda: lora(m.llama()), TEXT),
    "prompt tuning": Case(lambda: prompt_tuned(m.llama()), TEXT),
    "compiled": Case(
        m.gpt2, TEXT, {"torch_compile": True, "torch_compile_backend": "eager", "pad": 40}
    ),
    "smoothed lm": Case(
        m.llama,
        TEXT,
        {"label_smoothing_factor": 0.1},
        lambda out, y: token_loss(out.logits, y, label_smoothing=0.1),
    ),
    "smoothed classifier": Case(
        m.bert,
        CLASSES,
        {"label_smoothing_factor": 0.1},
        lambda out, y: cross_entropy(out.logits, y, label_smoothing=0.1),
    ),
    "loss function": Case(
        m.gpt2,
        TEXT,
        trainer={
            "compute_loss_func": lambda out, y, num_items_in_batch: (
                token_loss(out.logits, y, reduction="sum") / num_items_in_batch
            )
        },
    ),
    "loss function that averages": Case(
        m.bert,
        CLASSES,
        trainer={
            "compute_loss_func": lambda out, y, num_items_in_batch: cross_entropy(out.logits, y)
        },
    ),
    "subclass that averages": Case(m.bert, CLASSES, kind=OwnMean),
    "subclass that divides": Case(m.llama, TEXT, kind=OwnSum),
    "own module": Case(Bag, CLASSES, {"loss_unit": "rows"}),
    "left alone, with fillers": Case(
        m.llama, {name: rows[:3] for name, rows in TEXT.items()}, {"loss_unit": "none"}
    ),
    "counted per device": Case(m.llama, TEXT, {"average_tokens_across_devices": False}),
    "a named unit": Case(m.gpt2, TEXT, {"loss_unit": "tokens"}),
    "a named unit for a sum": Case(m.llama, TEXT, {"loss_unit": "tokens"}, kind=OwnSum),
    "a named unit for a step": Case(m.llama, TEXT, {"loss_unit": "tokens"}, kind=CountingStep),
    "real tokens": Case(m.llama, TEXT, {"batch_cost": "sum"}),
    "own step": Case(m.bert, CLASSES, kind=OwnStep),
    "own step with a count": Case(m.llama, TEXT, kind=CountingStep),
    "two bare backward passes": Case(m.llama, TEXT, kind=TwoPasses),
    "sortish": Case(m.gpt2, TEXT, {"batching_strategy": "sortish"}),
    "balanced": Case(m.gpt2, TEXT, {"batching_strategy": "balanced"}),
}


def two_epochs(case, folder):
    """How far the weights and the logged losses are from those of one big batch per step."""
    options = {**m.ONE_SGD_STEP, "learning_rate": 0.2, "max_steps": -1, **case.options}
    data, seen = Dataset.from_dict(case.data), []
    data = data.add_column("row", range(len(data)))
    width = options.pop("pad", None)  # a span's softmax covers the padding, so that must be equal

    def collate(rows):
        batch = m.collate(rows)
        for name in batch if width else ():
            if batch[name].ndim == 2:
                sides, fill = (0, width - batch[name].shape[1]), -100 * (name == "labels")
                batch[name] = torch.nn.functional.pad(batch[name], sides, value=fill)
        return batch

    if "batching_strategy" not in options:
        budget = {"max_tokens_per_batch": 10**5, "max_batch_size": 3}
        options |= {"batching_strategy": "sortish"} if width else budget
    sizes = {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 2}
    args = m.arguments(folder, num_train_epochs=2, remove_unused_columns=False, **sizes, **options)
    steps = []

    class Steps(tf.TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            steps.append(sorted({row for rows in gather_object(seen) for row in rows}))
            seen.clear()

    class Noting(case.kind):
        def _prepare_inputs(self, inputs):
            rows = inputs.pop("row").tolist()
            seen.extend([rows] * torch.is_grad_enabled())
            return super()._prepare_inputs(inputs)

    trainer = Noting(case.model(), args, collate, data, callbacks=[Steps], **case.trainer)
    trainer.train()
    assert sorted(sum(steps, [])) == sorted([*range(len(data))] * 2)
    oracle, errors = case.model(), []
    before, optimizer = (
        m.weights_of(oracle),
        torch.optim.SGD(oracle.parameters(), args.learning_rate),
    )
    for rows, log in zip(steps, trainer.state.log_history, strict=False):
        batch = collate(list(data.select(rows).remove_columns("row")))
        loss = case.oracle(oracle(**batch), batch.get("labels"))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        errors.append(abs(log["loss"] / loss.item() - 1))
    assert np.abs(before - m.weights_of(oracle)).max() > 1e-4
    return max(np.abs(m.weights_of(trainer.model) - m.weights_of(oracle)).max(), *errors)


def _named(name, folder):
    return two_epochs(CASES[name], folder)


@pytest.mark.parametrize("name", [slow(name) if name == "compiled" else name for name in CASES])
def test_two_epochs_on_two_ranks_equal_one_big_batch_per_step(name, tmp_path):
    assert max(on_ranks(2, _named, name, tmp_path)) < 1e-5


def _by_default(name, folder):
    case = CASES[name]
    sizes = {"per_device_train_batch_size": 24 // 2 // int(os.environ.get("WORLD_SIZE", 1))}
    args = m.arguments(folder, **m.ONE_SGD_STEP, **sizes, gradient_accumulation_steps=2)
    data, model, oracle = Dataset.from_dict(case.data), case.model(), case.model()
    SortishTrainer(model, args, m.collate, data).train()
    oracle(**m.collate(list(data))).loss.backward()
    torch.optim.SGD(oracle.parameters(), 1.0).step()
    return np.abs(m.weights_of(model) - m.weights_of(oracle)).max()


@pytest.mark.parametrize("name", ["gpt2", "classifier", "masked lm", "t5", "ctc mean", "whisper"])
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_librarys_loss_is_weighted_with_no_option_set(name, ranks, tmp_path):
    assert max(on_ranks(ranks, _by_default, name, tmp_path)) < 1e-5


def _lopsided(folder):
    data = {"input_ids": m.tokens([60] * 2 + [4] * 30), "labels": [0, 1] + [2] * 30}
    args = m.arguments(folder, max_tokens_per_batch=120)
    (batch,) = SortishTrainer(
        m.bert(), args, m.collate, Dataset.from_dict(data)
    ).get_train_dataloader()
    trainer = SortishTrainer(
        m.bert(),
        m.arguments(folder, max_tokens_per_batch=120, **m.ONE_SGD_STEP),
        m.collate,
        Dataset.from_dict(data),
    )
    trainer.train()
    oracle = m.bert()
    oracle(**m.collate(list(Dataset.from_dict(data)))).loss.backward()
    torch.optim.SGD(oracle.parameters(), 1.0).step()
    return len(batch["labels"]), np.abs(m.weights_of(trainer.model) - m.weights_of(oracle)).max()


def test_a_classifier_whose_ranks_hold_2_and_30_rows(tmp_path):
    sizes, errors = zip(*on_ranks(2, _lopsided, tmp_path), strict=True)
    assert sorted(sizes) == [2, 30]
    assert max(errors) < 1e-5


def test_a_loss_that_cannot_be_tried_is_pointed_out_once(tmp_path, recwarn):
    class Fussy(SortishTrainer):
        def compute_loss(self, model, *args, **kwargs):
            assert torch.is_grad_enabled()
            return super().compute_loss(model, *args, **kwargs)

    args = m.arguments(tmp_path, max_steps=3, max_tokens_per_batch=100)
    Fussy(Bag(), args, m.collate, Dataset.from_dict(CLASSES)).train()
    assert sum("Set loss_unit" in str(warning.message) for warning in recwarn) == 1


def test_a_flattening_collator_is_detected_and_exact(tmp_path):
    data = Dataset.from_dict(TEXT)
    budget = sum(LENGTHS) // 2 + 5
    args = m.arguments(
        tmp_path, max_tokens_per_batch=budget, gradient_accumulation_steps=2, **m.ONE_SGD_STEP
    )
    trainer = SortishTrainer(m.llama(), args, tf.DataCollatorWithFlattening(), data)
    assert [batch["input_ids"].numel() <= budget for batch in trainer.get_train_dataloader()] == [
        True
    ] * 2
    trainer.train()
    oracle = m.llama()
    oracle(**m.collate(list(data))).loss.backward()
    torch.optim.SGD(oracle.parameters(), 1.0).step()
    np.testing.assert_allclose(m.weights_of(trainer.model), m.weights_of(oracle), atol=1e-5)


CLASS_WEIGHTS = torch.tensor([1.0, 5.0, 1.0])


def _weighted_mean(out, labels, num_items_in_batch):
    return torch.nn.CrossEntropyLoss(weight=CLASS_WEIGHTS)(out.logits, labels)


def _weighted_sum(out, labels, num_items_in_batch):
    total = cross_entropy(out.logits, labels, weight=CLASS_WEIGHTS, reduction="sum")
    return total / num_items_in_batch


def _weighted_by_hand(out, labels, num_items_in_batch):
    weights = CLASS_WEIGHTS[labels]
    return (cross_entropy(out.logits, labels, reduction="none") * weights).sum() / weights.sum()


def _ranking(out, labels, num_items_in_batch):
    return cross_entropy(out.logits @ out.logits.T, torch.arange(len(labels)))


@pytest.mark.parametrize("function", [_weighted_mean, _weighted_by_hand, _ranking])
def test_a_budget_refuses_a_loss_that_does_not_split(function, tmp_path):
    def train(function, **options):
        args = m.arguments(tmp_path, max_steps=2, max_tokens_per_batch=100, **options)
        data = Dataset.from_dict(CLASSES)
        return SortishTrainer(m.bert(), args, m.collate, data, compute_loss_func=function).train()

    with pytest.raises(ValueError, match="doesn't split.*budget unset"):
        train(function)
    assert train(function, loss_unit="rows").global_step == train(_weighted_sum).global_step == 2


def test_a_collator_that_drops_rows_is_counted_by_what_it_returns(tmp_path):
    def dropping(rows):
        return m.collate([row for row in rows if row["input_ids"][0] % 3] or rows[:1])

    args = m.arguments(
        tmp_path, max_tokens_per_batch=400, gradient_accumulation_steps=2, **m.ONE_SGD_STEP
    )
    data, model, oracle = Dataset.from_dict(CLASSES), m.bert(), m.bert()
    SortishTrainer(model, args, dropping, data).train()
    oracle(**dropping(list(data))).loss.backward()
    torch.optim.SGD(oracle.parameters(), 1.0).step()
    np.testing.assert_allclose(m.weights_of(model), m.weights_of(oracle), atol=1e-5)


def test_a_collator_that_adds_rows_cannot_break_the_budget(tmp_path):
    def train(**options):
        args = m.arguments(tmp_path, max_tokens_per_batch=200, max_steps=2, **options)
        data = Dataset.from_dict(CLASSES)
        return SortishTrainer(m.bert(), args, lambda rows: m.collate(rows * 2), data).train()

    with pytest.raises(ValueError, match="exceeds the budget.*length_scales"):
        train()
    assert train(length_scales=[2]).global_step == 2


def test_a_step_without_labels_is_left_out_of_the_logged_loss(tmp_path):
    labels = [row if len(row) > 20 else [-100] * len(row) for row in IDS]
    args = m.arguments(tmp_path, max_tokens_per_batch=80, num_train_epochs=1, logging_steps=1)
    trainer = SortishTrainer(
        m.llama(), args, m.collate, Dataset.from_dict({**TEXT, "labels": labels})
    )
    mean = trainer.train().training_loss
    losses = [log["loss"] for log in trainer.state.log_history[:-1]]
    assert np.isnan(losses).any()
    assert mean == pytest.approx(np.nanmean(losses), rel=1e-4)
    assert np.isfinite(m.weights_of(trainer.model)).all()


def test_the_unit_follows_a_replaced_model(tmp_path):
    trainer = SortishTrainer(m.bert(), m.arguments(tmp_path, max_tokens_per_batch=64), m.collate)
    trainer.evaluate(Dataset.from_dict(CLASSES))
    trainer.model = trainer.model_wrapped = m.bert(tf.BertForMaskedLM)
    data = Dataset.from_dict(TEXT)
    expected = trainer.model.eval()(**m.collate(list(data))).loss.item()
    assert trainer.evaluate(data)["eval_loss"] == pytest.approx(expected, rel=1e-6)
