"""Whatever is done to an output gives the stock value and the stock gradient."""

import copy
import io
import pickle
import random

import numpy as np
import peft
import pytest
import safetensors.torch
import torch
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from hf_samplers import skip_padding
from hf_samplers.padding.outputs.lazy import LazyPadded

from ...helpers import cases as c
from ...helpers.sweeps import slow

SHORT = [5, 14, 9, 2]


class Cubed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, values):
        ctx.save_for_backward(values)
        return values**3

    @staticmethod
    def backward(ctx, gradient):
        return 3 * ctx.saved_tensors[0] ** 2 * gradient


def written(x, where, value):
    x[where] = value
    return x


def through_a_view(x, keep):
    x[:, 1:3].mul_(2)
    return x


def into_an_earlier_view(x, keep):
    view = x[:, :2]
    x.add_(x.detach().roll(1, 1).clone())
    return x + view.sum(1, keepdim=True)


def refilled_through_an_alias(x, keep):
    alias, old = x.view_as(x), x.clone()
    x.masked_fill_(~keep[..., None], 0)
    alias.add_(old)
    return x


def by_a_mask_that_changes_later(x, keep):
    factor = keep.float()[..., None] + 1
    result = x + factor
    factor.zero_()
    return result


def by_a_factor_with_a_gradient(x, keep):
    factor = keep.float()[..., None] * x[:1, :1, :1].sigmoid()
    return x * factor


def with_other_data(x, keep):
    x.data = x.data.clamp(-0.5, 0.5)
    return x


def turned_in_place(x, keep):
    return x.transpose_(0, 1).mul_(2).transpose(0, 1)


# Each keeps (rows, width, features). `keep` is true at the real positions.
STEPS = [
    lambda x, keep: x.tanh(),
    lambda x, keep: 2 - x / 3,
    lambda x, keep: x.double().float().clone(),
    lambda x, keep: x * x.detach().sigmoid(),
    lambda x, keep: x.softmax(-1),
    lambda x, keep: x.log_softmax(1),
    lambda x, keep: x - x.logsumexp(-1, keepdim=True),
    lambda x, keep: x - x.mean(1, keepdim=True),
    lambda x, keep: x + x.amax(0),
    lambda x, keep: F.layer_norm(x, x.shape[-1:]),
    lambda x, keep: F.normalize(x, dim=-1),
    lambda x, keep: F.linear(x, torch.linspace(-1, 1, 8 * x.shape[-1]).view(8, -1), torch.ones(8)),
    lambda x, keep: x @ x.mT / 8,
    lambda x, keep: keep[:, None].float() @ x + x,
    lambda x, keep: x.roll(1, 1),
    lambda x, keep: x.flip(0, 2),
    lambda x, keep: x.cumsum(1) / 4,
    lambda x, keep: F.pad(x[:, 1:], (0, 0, 0, 1)),
    lambda x, keep: torch.cat([x[:, 3:], x[:, :3]], 1),
    lambda x, keep: torch.cat([x, keep[..., None].float()], -1),
    lambda x, keep: torch.stack([x, x.flip(1)]).sum(0),
    lambda x, keep: x.transpose(0, 1).contiguous().transpose(0, 1),
    lambda x, keep: x.flatten(0, 1).unflatten(0, keep.shape[::-1]).transpose(0, 1),
    lambda x, keep: x.reshape(len(x), -1).view(x.shape),
    lambda x, keep: x[torch.tensor([1, 0, 3, 2])],
    lambda x, keep: x.gather(1, (keep.cumsum(1) - 1)[..., None].expand(x.shape)),
    lambda x, keep: x.gather(-1, torch.zeros_like(x, dtype=torch.long)) + x,
    lambda x, keep: x.index_select(1, torch.arange(x.shape[1]) // 2),
    lambda x, keep: x * keep[..., None],
    lambda x, keep: x * keep.flip(0)[..., None].expand(x.shape).float(),
    lambda x, keep: torch.where(keep[..., None], x, x.flip(0)),
    lambda x, keep: torch.where(x > 0, x, x / 2),
    lambda x, keep: x.masked_fill(~keep[..., None], 0.5),
    lambda x, keep: F.dropout(x, 0.3),
    lambda x, keep: torch.native_dropout(x, 0.3, True)[0],
    lambda x, keep: x + torch.randn_like(x),
    lambda x, keep: x + x.detach()[0, -1, 0].item(),
    lambda x, keep: x + torch.from_numpy(x.detach().numpy()),
    lambda x, keep: Cubed.apply(x.tanh()),
    lambda x, keep: checkpoint(lambda y: y.sin() * keep[..., None], x, use_reentrant=False),
    lambda x, keep: torch.zeros(x.shape).copy_(x),
]
IN_PLACE = [
    lambda x, keep: x.div_(2),
    lambda x, keep: x.mul_(keep[..., None]),
    lambda x, keep: x.masked_fill_(~keep[..., None], 0),
    lambda x, keep: x.add_(x.flip(1)),
    lambda x, keep: written(x, ~keep, 1.0),
    lambda x, keep: written(x, (slice(None), 0), x[:, -1].clone()),
    through_a_view,
    into_an_earlier_view,
    refilled_through_an_alias,
    by_a_mask_that_changes_later,
    by_a_factor_with_a_gradient,
    turned_in_place,
    with_other_data,
]
ENDS = [
    lambda x, keep: x.square().mean(),
    lambda x, keep: x[keep].square().mean(),
    lambda x, keep: (x.sin().sum(-1) * keep).mean(),
    lambda x, keep: x[:, 0].square().mean(),
    lambda x, keep: x.masked_select(keep[..., None]).square().mean(),
    lambda x, keep: F.cross_entropy(x.mT, torch.where(keep, 1, -100), label_smoothing=0.1),
    lambda x, keep: F.cross_entropy(x.flatten(0, 1), keep.long().flatten(), reduction="none").std(),
]
OUTPUTS = [
    lambda model, rows: model(**rows).logits,
    lambda model, rows: model(rows["input_ids"], rows["attention_mask"]).logits,
    lambda model, rows: model.model(rows["input_ids"], rows["attention_mask"])[0],
]


def skipping(model=None, **options):
    model = c.build(initializer_range=0.3, **options) if model is None else model
    stock = copy.deepcopy(model)
    return model, stock, skip_padding(model, c.batch(c.PROBE))


def value_and_gradient(model, rows, loss):
    values = []
    torch.manual_seed(0)
    gradient = c.gradient(model, rows, lambda *given: values.append(loss(*given)) or values[0])
    return values[0].detach(), gradient


@pytest.mark.parametrize("seed", [*range(12), *map(slow, range(12, 150))])
def test_random_chains_of_operations(seed):
    rng, (model, stock, _) = random.Random(seed), skipping(num_hidden_layers=1)
    for _ in range(20):
        rows = c.with_prefix(c.batch(SHORT), rng.choice([1, 12]))
        output, end, keep = rng.choice(OUTPUTS), rng.choice(ENDS), rows["attention_mask"].bool()
        chain = rng.choices(STEPS + IN_PLACE, k=rng.randint(0, 5))

        def loss(model, rows, output=output, end=end, chain=chain, keep=keep):
            x = output(model, rows)
            for before, step in zip([None, *chain], chain, strict=False):
                # What autograd has saved may not be written to, in the stock run either.
                x = step(x.clone() if before and step in IN_PLACE else x, keep)
            return end(x, keep)

        skip_padding(model, c.batch(c.PROBE))  # which forgets what the last chain has needed
        ours, expected = (value_and_gradient(one, rows, loss) for one in (model, stock))
        lines = [step.__code__.co_firstlineno for step in (output, *chain, end)]
        for found, right in zip(ours, expected, strict=True):
            assert (found - right).norm() <= 1e-3 * right.norm() + 1e-5, lines


def pooled(x, keep):
    return (x * keep.unsqueeze(-1).expand(x.size()).float()).sum(1).square().mean()


def by_the_maximum(x, keep):
    x[~keep] = -1e9
    return x.max(1).values.mean()


def of_the_last_token(x, keep):
    return x[torch.arange(len(x)), keep.sum(1) - 1].square().mean()


def focal(x, keep):
    each = F.cross_entropy(x.flatten(0, 1), torch.where(keep, 2, -100).flatten(), reduction="none")
    return ((1 - (-each).exp()) ** 2 * each).mean()


def by_preference(x, keep):
    each = x.div_(0.7).log_softmax(-1).gather(2, keep.long().unsqueeze(2)).squeeze(2)
    return -F.logsigmoid((each * keep).sum(1).diff()).mean()


def entropy(x, keep):
    return torch.distributions.Categorical(logits=x).entropy()[keep].mean()


def accuracy(x, keep):
    return x[:, 0].sum() * ((x.argmax(-1) > 3) & keep).sum().item()


MASKED = [*ENDS[1:6], pooled, by_the_maximum, of_the_last_token, focal, by_preference, entropy]
MASKED += [accuracy, lambda x, keep: torch.einsum("bw,bwh->bh", keep.float(), x).square().mean()]


@pytest.mark.parametrize("end", MASKED)
@pytest.mark.parametrize("output", OUTPUTS)
def test_masked_code_never_makes_the_backbone_run_padded(output, end):
    def loss(model, rows):
        return end(output(model, rows), rows["attention_mask"].bool())

    model, stock, _ = skipping()
    for _ in range(2):
        assert c.distance(*(c.gradient(one, c.batch(), loss) for one in (model, stock))) < 1e-4
    seen = c.count_positions(c.first_linear(model), in_any_pass=True)
    c.gradient(model, c.batch(), loss)
    assert seen == [c.REAL]


def saved(logits):
    file = io.BytesIO()
    torch.save(logits, file)
    return torch.load(io.BytesIO(file.getvalue()))


def test_a_view_of_computed_positions_may_become_another_tensors_data():
    (model, stock, _), target = skipping(), torch.zeros(1)
    target.data = model(**c.batch()).logits[:, 0].detach()
    torch.testing.assert_close(target, stock(**c.batch()).logits[:, 0])


@pytest.mark.parametrize(
    "read",
    [
        np.asarray,
        saved,
        lambda logits: safetensors.torch.load(safetensors.torch.save({"": logits.clone()}))[""],
        copy.deepcopy,
        torch.from_dlpack,
        torch.nn.Parameter,
        lambda logits: logits.tolist(),
        lambda logits: pickle.loads(pickle.dumps(logits)),
        lambda logits: logits.to_sparse().to_dense(),
        lambda logits: torch.jit.trace(torch.neg, torch.ones(1))(-logits),
        lambda logits: torch.compile(torch.neg, backend="aot_eager", fullgraph=True)(-logits),
    ],
)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.filterwarnings("ignore")
def test_every_way_to_the_values_gets_true_ones(read, mode):
    model, stock, _ = skipping()
    with mode():
        logits, expected = (one(**c.batch()).logits for one in (model, stock))
        assert isinstance(logits, LazyPadded)
        found = torch.as_tensor(read(logits))
        assert torch.allclose(found, expected, atol=1e-4)


def test_a_hook_that_reads_an_output_in_the_backward_pass():
    seen, (model, stock, _) = [], skipping()
    for one in (model, stock):
        output = one(**c.batch())
        output.loss.register_hook(lambda _, logits=output.logits: seen.append(logits.std().item()))
        output.loss.backward()
    assert seen[0] == pytest.approx(seen[1], rel=1e-5)


def test_a_gradient_that_a_function_makes_up_for_skipped_positions_raises():
    class Added(torch.autograd.Function):
        forward = staticmethod(lambda ctx, loss, states: loss.clone())
        backward = staticmethod(lambda ctx, gradient: (gradient, torch.ones(8, 100, 16)))

    states = OUTPUTS[2](skipping()[0], c.batch())
    with pytest.raises(RuntimeError, match="nothing had announced"):
        Added.apply(states[:, 0].sum(), states).backward()


def test_a_late_read_has_the_adapters_and_the_batch_of_its_own_pass():
    config = peft.LoraConfig(target_modules=["q_proj", "lm_head"], init_lora_weights=False)
    model, stock, _ = skipping(peft.get_peft_model(c.build(), config))
    rows = c.batch()
    expected, logits = stock(**rows).logits, model(**rows).logits
    rows["input_ids"].fill_(5)
    with model.disable_adapter():
        torch.testing.assert_close(logits, expected)


@pytest.mark.parametrize("start", [0, 2])
@pytest.mark.parametrize("fused", [False, True])
def test_a_read_after_the_update_is_true_from_the_first_step_and_raises_later(start, fused):
    model, stock, _ = skipping()
    means = []
    for one in (stock, model):
        optimizer = torch.optim.SGD(one.parameters(), 0.1, fused=fused)
        for step in range(3):
            output = one(**c.batch())
            output.loss.backward()
            optimizer.step()
            if one is model and step == start == 2:
                with pytest.raises(RuntimeError, match="the weights have changed"):
                    output.logits.mean()
            elif step >= start:
                means.append(output.logits.std().item())
    assert means[3:] == pytest.approx(means[:3] if start == 0 else [], rel=1e-4)


def test_a_read_of_the_real_positions_after_a_later_update_is_true():
    model, stock, _ = skipping()
    rows, found = c.with_prefix(c.batch(), 9), []
    for one in (stock, model):
        optimizer = torch.optim.SGD(one.parameters(), 0.1)
        for _ in range(3):
            output = one(**rows)
            output.loss.backward()
            optimizer.step()
        found.append(output.logits[rows["attention_mask"].bool()])
    assert torch.allclose(*found, atol=1e-3)


def test_a_teacher_that_borrows_the_model_keeps_its_own_weights():
    model, stock, _ = skipping()
    halved = {name: weight.detach() / 2 for name, weight in model.named_parameters()}
    with torch.no_grad():
        ours, expected = (
            torch.func.functional_call(one, halved, (), c.batch()).logits for one in (model, stock)
        )
    torch.testing.assert_close(ours, expected)


def test_a_view_goes_into_a_compiled_function():
    def loss(model, rows):
        return torch.compile(torch.sin, backend="aot_eager")(model(**rows).logits[:, 0]).sum()

    model, stock, _ = skipping()
    assert c.distance(*(c.gradient(one, c.batch(), loss) for one in (model, stock))) < 1e-4


@pytest.mark.parametrize("part", ["model.embed_tokens", "lm_head"])
def test_a_write_through_data_makes_a_late_read_raise(part):
    model = skipping()[0]
    logits = model(**c.batch()).logits
    model.get_submodule(part).weight.data.mul_(-1)
    with pytest.raises(RuntimeError, match="the model has changed"):
        logits.mean()


def test_under_dropout_the_computed_elements_stay_and_no_draw_is_lost():
    model = skipping(attention_dropout=0.5)[0]
    rows = c.batch(head=None)
    logits, real = model(**rows).logits, rows["attention_mask"].bool()
    before, state = logits[real], torch.get_rng_state()
    logits.mean().backward()
    assert torch.equal(logits[real], before) and torch.equal(state, torch.get_rng_state())
