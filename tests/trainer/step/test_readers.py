"""A use of padded positions that has no gradient gives the stock result too."""

import logging
from functools import partial

import pytest
import torch
import transformers as tf
from torch import nn
from torch.nn import functional as F

from ...helpers import models as m
from ...helpers import pairs as p
from ...helpers.ranks import on_ranks
from ...helpers.runs import STOCK_SCALING

pytestmark = pytest.mark.filterwarnings("ignore:.* ignores ")

shares = partial(p.shares, max_grad_norm=0)  # clipping would hide a wrong weight


def by_confidence(logits, keep):
    return (logits.detach().softmax(-1).amax(-1) * keep).mean() * 30


def without_gradients(logits, keep):
    with torch.no_grad():
        return (logits.std(-1) * keep).mean() * 10


def by_a_count(logits, keep):
    return 1 + ((logits.argmax(-1) % 2) * keep).float().mean()


def through_python(logits, keep):
    return 10 * (logits.square().mean(-1) * keep).mean().sqrt().item()


def through_numpy(logits, keep):
    return 10 * float((logits.detach().std(-1) * keep).numpy().mean())


def by_a_size(logits, keep):
    return len(logits[(logits[..., 5] > 0) & keep.bool()]) / 50


def by_a_mask_that_changes_later(logits, keep):
    keep = keep.float()
    weight = (logits.detach().std(-1) * keep).mean() * 10
    keep.copy_(keep.flip(0) if keep.min() == 0 else 0)
    return weight


def through_a_size_from_python(logits, keep):
    chosen = (logits.argmax(-1) > -1) & keep.bool()
    chosen[:, 0] = logits[:, 0, 5] > logits[:, 0, 6]
    return 10 * logits.detach().std(-1)[chosen].view(int(chosen.sum()), 1).mean()


def through_text(logits, keep):
    return 10 * float(repr((logits.detach().std(-1) * keep).mean())[7:-1])


def in_half_precision(logits, keep):
    chances = logits.detach()[keep.bool()].half().softmax(-1)
    return 30 * (4 + (chances * chances.log()).sum(-1).float().mean()).abs()


def through_a_sparse_tensor(logits, keep):
    return 10 * (logits.detach().std(-1) * keep).to_sparse().sum() / keep.numel()


WEIGHTS = [
    by_confidence,
    without_gradients,
    by_a_count,
    through_python,
    through_numpy,
    by_a_size,
    by_a_mask_that_changes_later,
    through_a_size_from_python,
    through_text,
    in_half_precision,
    through_a_sparse_tensor,
]


def weighted(weight, is_masked, start=0, only=lambda trainer: True):
    def loss(trainer, model, inputs):
        output, mask = model(**inputs), inputs["attention_mask"]
        if trainer.state.global_step < start or not only(trainer):
            return output.loss
        return output.loss * weight(output.logits, mask if is_masked else torch.ones_like(mask))

    return loss


@pytest.mark.parametrize("weight", WEIGHTS)
def test_a_weight_from_padded_positions_runs_padded_and_a_masked_one_skips(weight):
    assert (shares(loss=weighted(weight, False), max_steps=3) == 1).all()
    assert p.skips(shares(loss=weighted(weight, True), max_steps=3))


def test_a_weight_that_starts_late_gets_true_values_and_then_runs_padded(caplog):
    with caplog.at_level(logging.INFO, "hf_samplers"):
        share = shares(loss=weighted(by_confidence, False, start=5), max_steps=7)
    assert p.skips(share[:6]) and share[6] == 1
    assert "At step 6, skip_padding: off. The head, the loss or other code reads" in caplog.text


def _on_rank_one():
    loss = weighted(by_confidence, False, 2, lambda trainer: trainer.args.process_index == 1)
    return shares(loss=loss, gradient_accumulation_steps=2, max_steps=4, **STOCK_SCALING)


def test_it_is_found_on_one_of_two_ranks():
    for share in on_ranks(2, _on_rank_one):
        assert p.skips(share[:2]) and share[3] == 1


class Centred(nn.Module):
    """A head with randomness, statistics and a centre that only later steps read."""

    def __init__(self, is_masked, update):
        super().__init__()
        self.backbone, self.is_masked, self.update = m.bert().bert, is_masked, update
        self.norm, self.head = nn.BatchNorm1d(16), nn.Linear(16, 3)
        self.generator = torch.Generator().manual_seed(0)
        self.register_buffer("centre", torch.zeros(16))
        self.register_buffer("calls", torch.zeros(1, 1))

    def forward(self, input_ids, attention_mask, labels):
        states = self.backbone(input_ids, attention_mask)[0]
        first = F.dropout(self.norm(states[:, 0]), 0.2) - self.centre
        first = first * torch.bernoulli(first.detach().sigmoid(), generator=self.generator)
        self.calls.type_as(states).add_(1)
        seen = states[attention_mask.bool()] if self.is_masked else states.flatten(0, 1)
        self.update(self.centre, seen.detach().mean(0))
        return {"loss": F.cross_entropy(self.head(first), labels)}


@pytest.mark.parametrize("is_masked", [False, True])
@pytest.mark.parametrize(
    "update",
    [
        lambda centre, mean: centre.lerp_(mean, 0.5),
        lambda centre, mean: centre.data.mul_(0.5).add_(mean / 2),
        lambda centre, mean: centre[:8].copy_(mean[:8]),
        lambda centre, mean: setattr(centre, "data", (centre + mean) / 2),
    ],
    ids=["itself", "its data", "a view", "new data"],
)
def test_what_a_head_keeps_is_true(is_masked, update):
    kinds, model = (tf.Trainer, p.with_mixin(tf.Trainer)), partial(Centred, is_masked, update)
    stock, ours = (p.run(p.build(kind, model, p.CLASSES)) for kind in kinds)
    p.assert_same(ours, stock)
    torch.testing.assert_close(*(dict(own.trainer.model.named_buffers()) for own in (ours, stock)))
    assert p.skips(ours.positions / stock.positions) == is_masked


@pytest.mark.parametrize("is_masked", [False, True])
def test_a_logged_metric_is_the_stock_one(is_masked):
    def loss(trainer, model, inputs):
        output = model(**inputs)
        entropy = torch.distributions.Categorical(logits=output.logits.detach()).entropy()
        entropy = entropy[inputs["labels"] >= 0] if is_masked else entropy
        trainer.log({"entropy": entropy.mean().item()})
        return output.loss

    kinds = p.with_loss(loss), p.with_mixin(p.with_loss(loss))
    stock, ours = (p.run(p.build(kind, max_steps=3)) for kind in kinds)
    found, expected = (
        [log["entropy"] for log in own.trainer.state.log_history[:3]] for own in (ours, stock)
    )
    assert found == pytest.approx(expected, rel=1e-5)
    assert p.skips(ours.positions / stock.positions) == is_masked


@pytest.mark.parametrize("is_masked", [False, True])
def test_outputs_that_are_kept_for_the_next_step(is_masked):
    def loss(trainer, model, inputs):
        output, earlier = model(**inputs), getattr(trainer, "bank", torch.zeros(1))
        logits = output.logits.detach()
        trainer.bank = logits[inputs["attention_mask"].bool()] if is_masked else logits
        return output.loss * (1 + 10 * earlier.square().mean())

    assert p.skips(shares(loss=loss, max_steps=3)) == is_masked


def test_nested_and_sparse_tensors_of_real_positions_may_be_kept():
    def loss(trainer, model, inputs):
        output, lengths = model(**inputs), inputs["attention_mask"].sum(1)
        rows = [row[:length] for row, length in zip(output.logits.detach(), lengths, strict=True)]
        trainer.kept = torch.nested.as_nested_tensor(rows), rows[0].to_sparse()
        return output.loss

    assert p.skips(shares(loss=loss, max_steps=3))


def test_logits_that_nobody_reads_are_not_computed(caplog):
    def loss(_, model, inputs):
        output = model(**inputs)
        return output.loss * output.logits.clone().ndim

    data = [row | {"labels": [-100, -100, *row["labels"][2:]]} for row in p.TEXT]
    with caplog.at_level(logging.INFO, "hf_samplers"):
        shares(loss=loss, data=data, max_steps=2)
    assert "The head runs on the labelled" in caplog.text and "reads the logits" not in caplog.text


def test_a_function_that_is_compiled_as_one_graph_gets_true_logits():
    @torch.compile(fullgraph=True, backend="eager", dynamic=True)
    def confidence(logits, mask):
        return (logits.softmax(-1).amax(-1) * mask).sum() / mask.sum()

    def loss(_, model, inputs):
        output = model(**inputs)
        return output.loss + confidence(output.logits, inputs["attention_mask"])

    assert (shares(loss=loss, max_steps=3) == 1).all()


def test_a_loss_that_stays_in_the_graph_is_computed_once():
    class Counting(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            calls.extend([func] if func is torch.logsumexp else [])
            return func(*args, **kwargs or {})

    def loss(_, model, inputs):
        output = model(**inputs)
        term = torch.logsumexp(output.logits, -1) * inputs["attention_mask"]
        return output.loss + term.mean()

    calls = m.Tally()
    with Counting():
        p.build(p.with_mixin(p.with_loss(loss))).train()
    assert len(calls) == 5
