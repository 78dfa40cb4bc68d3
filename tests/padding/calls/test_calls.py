"""What the user's code sees of a model that skips its padding."""

import copy
import inspect
import pickle

import pytest
import torch
from accelerate import Accelerator
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from hf_samplers import skip_padding

from ...helpers import cases as c

REAL, PADDED, HEAD = c.REAL, c.PADDED, c.LABELLED + 1


def skipping(layout="auto", **options):
    model = c.build(**options)
    stock = copy.deepcopy(model)
    skip_padding(model, c.batch(c.PROBE), layout=layout)
    return model, stock


class Largest(TorchDispatchMode):
    """The most elements that any operation stores."""

    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        sizes = [one.numel() for one in tree_leaves(result) if type(one) is torch.Tensor]
        self.elements = max([self.elements, *sizes])
        return result


@pytest.mark.parametrize("layout", ["flat", "groups"])
def test_outputs_have_the_stock_shapes_and_order(layout):
    model, stock = skipping(layout)
    rows = c.batch()
    real = rows["attention_mask"].bool()
    options = {"labels": rows["labels"], "return_dict": False}
    ours, padded = (one(rows["input_ids"], real, **options) for one in (model, stock))
    assert len(ours) == len(padded) == 3
    assert ours[1].shape == padded[1].shape
    torch.testing.assert_close(ours[1][real], padded[1][real])
    assert list(model(**rows).keys()) == list(stock(**rows).keys())
    with pytest.raises(AttributeError, match="use_cache=True"):
        ours[2].get_seq_length()


@pytest.mark.parametrize(("mask", "head"), [("labels", HEAD), ("attention_mask", REAL + 1)])
def test_the_head_runs_on_the_positions_that_its_reader_needs(mask, head):
    def loss(model, rows):
        output = model(**rows)
        keep = rows["labels"][:, 1:] >= 0 if mask == "labels" else rows[mask]
        return output.loss + (output.logits.logsumexp(-1)[:, : keep.shape[1]] * keep).sum()

    model = skipping()[0]
    # First the head runs on the labels and later on the rest, and from then on at once.
    assert c.error(model, c.with_prefix(c.batch(), 9), loss) < 1e-5
    assert c.error(model, c.with_prefix(c.batch(), 9), loss) < 1e-5
    assert c.positions(model, c.batch(), model.lm_head) == head


@pytest.mark.parametrize(("kind", "head"), [("bert", "MaskedLM"), ("bart", "CausalLM")])
def test_the_head_of_a_model_that_does_not_shift_its_labels(kind, head):
    model, rows = c.build(kind, head), c.batch()
    rows["labels"][:, 1::2] = -100
    skip_padding(model, c.batch(c.PROBE))
    assert c.error(model, rows) < 1e-5
    labels = (rows["labels"] != -100).sum()
    assert c.positions(model, rows, model.get_output_embeddings()) == labels + 1


def test_a_batch_without_labels_has_the_stock_loss():
    (model, stock), rows = skipping(), c.batch()
    rows["labels"][:] = -100
    assert model(**rows).loss.isnan() and stock(**rows).loss.isnan()
    assert model(**rows, num_items_in_batch=5).loss == 0


def test_the_head_skips_where_the_backbone_cannot():
    model, rows = c.build(), c.batch()
    skip_padding(model, c.batch(c.PROBE))
    model.model.layers[0].register_forward_hook(lambda *_: None)
    assert c.error(model, rows) < 1e-5
    assert (c.positions(model, rows), c.positions(model, rows, model.lm_head)) == (PADDED, HEAD)


def test_what_zero_3_does_with_outputs_leaves_the_logits_lazy():
    logits = skipping()[0](**c.batch()).logits
    assert logits.detach().held is logits.held is None


def embedded(model, rows):
    embeddings = model.get_input_embeddings()(rows["input_ids"])
    return model(**rows | {"input_ids": None}, inputs_embeds=embeddings).loss


def shifted(model, rows):
    targets = torch.nn.functional.pad(rows["labels"][:, 2:], (0, 2), value=-100)
    return model(**rows, shift_labels=targets, num_items_in_batch=torch.tensor(77)).loss


def spaced(model, rows):
    return model(**rows, position_ids=3 * torch.arange(rows["labels"].shape[1])[None]).loss


@pytest.mark.parametrize("loss", [embedded, shifted, spaced])
def test_other_arguments_keep_their_meaning(loss):
    model = c.build(initializer_range=0.2)
    skip_padding(model, c.batch(c.PROBE))
    assert c.error(model, c.batch(), loss) < 1e-5
    assert c.positions(model, c.batch(), loss=loss) == REAL
    assert c.positions(model, c.batch(), model.lm_head, loss=loss) <= HEAD


def four_dimensions(rows):
    return rows["attention_mask"].bool()[:, None, None] & torch.ones(100, 100).tril().bool()


@pytest.mark.parametrize(
    "change",
    [
        lambda rows: {"labels": rows["input_ids"]},
        lambda rows: {"attention_mask": rows["attention_mask"] * 2},
        lambda rows: {"attention_mask": four_dimensions(rows)},
        lambda rows: {"output_hidden_states": True},
        lambda rows: {"output_attentions": True},
        lambda rows: {"use_cache": True},
    ],
)
def test_a_batch_of_another_kind_runs_padded(change):
    model, stock = skipping(attention="eager")
    rows = c.batch() | change(c.batch())
    torch.testing.assert_close(model(**rows).logits, stock(**rows).logits)


@pytest.mark.parametrize(
    ("kind", "head", "positions"),
    [
        ("bert", "SequenceClassification", REAL),
        ("bert", None, PADDED),
        ("llama", "CausalLM", PADDED),
    ],
)
def test_without_gradients_a_reader_of_all_positions_runs_padded(kind, head, positions):
    model, rows = c.build(kind, head).eval(), c.batch(head=head)
    stock = copy.deepcopy(model)
    skip_padding(model, c.batch(c.PROBE, head))
    seen = c.count_positions(c.first_linear(model), in_any_pass=True)
    for _ in range(2):
        seen.clear()
        with torch.no_grad():
            ours, padded = model(**rows), stock(**rows)
        torch.testing.assert_close(ours.to_tuple()[:2], padded.to_tuple()[:2])
    assert seen == [positions]


def test_labels_that_the_model_is_not_given_are_checked_too():
    model = c.build()
    skipper = skip_padding(model, c.batch(c.PROBE))
    inputs = c.batch(head=None)
    for labels, expected in ((c.batch()["labels"], REAL), (inputs["input_ids"], PADDED)):
        skipper.expect(*[inputs | {"labels": labels}] * 2)
        assert c.positions(model, inputs, loss=lambda model, rows: model(**rows)) == expected


@pytest.mark.parametrize("use_cache", [True, False])
@pytest.mark.parametrize(("kind", "head"), [("llama", "CausalLM"), ("t5", "Seq2SeqLM")])
def test_generation_is_left_alone(kind, head, use_cache):
    model = c.build(kind, head).eval()
    stock = copy.deepcopy(model)
    skip_padding(model, c.batch(c.PROBE, head))
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    ours, padded = (
        one.generate(**c.batch(c.PROBE, None), use_cache=use_cache, **options).logits
        for one in (model, stock)
    )
    assert all(map(torch.equal, ours, padded))


@pytest.mark.parametrize("layout", ["flat", "groups"])
def test_memory_follows_the_real_tokens(layout):
    accelerator = Accelerator(cpu=True, mixed_precision="bf16")
    model = accelerator.prepare(skipping(layout)[0])
    lengths = [300] + [3] * 200
    with Largest() as largest:
        output = model(**c.batch(lengths))
        output.loss.backward()
    assert largest.elements <= 2 * 300 * 300 < len(lengths) * 300 * 16
    assert (output.logits.shape, output.logits.dtype) == ((201, 300, 64), torch.float32)


def test_trls_fused_head_skips_padding_too():
    utils = pytest.importorskip("trl.trainer.utils")

    def loss(model, rows):
        return model(**rows, fused_lm_head=True).log_probs.sum(1).square().mean()

    model, stock = c.build(), c.build()
    utils.add_fused_lm_head(model)
    utils.add_fused_lm_head(stock)
    skip_padding(model, c.batch(c.PROBE))
    ours = c.gradient(model, c.batch(), loss)
    assert c.positions(model, c.batch(), loss=loss) == REAL
    assert c.distance(ours, c.gradient(stock, c.batch(), loss)) < 1e-5


def test_nothing_shows_while_applied_or_afterwards(tmp_path):
    def appearance(model, folder):
        model.save_pretrained(folder)
        return (
            {file.name: file.read_bytes() for file in folder.iterdir()},
            copy.deepcopy(vars(model.config)),
            list(model.state_dict()),
            [
                inspect.signature(one)
                for one in (model.forward, model.model.forward, model.generate)
            ],
            [list(vars(module)) for module in copy.deepcopy(model).modules()],
            b"hf_samplers" in pickle.dumps(model),
        )

    model = c.build()
    before, names = appearance(model, tmp_path / "a"), [list(vars(one)) for one in model.modules()]
    with skip_padding(model, c.batch(c.PROBE)):
        assert c.positions(model, c.batch()) == REAL
        assert appearance(model, tmp_path / "b") == before
        assert c.positions(copy.deepcopy(model), c.batch()) == PADDED
    assert [list(vars(module)) for module in model.modules()] == names


@pytest.mark.parametrize("prepared", ["before", "after"])
def test_removal_copes_with_accelerates_autocast(prepared):
    accelerator, model = Accelerator(cpu=True, mixed_precision="bf16"), c.build()
    signature = inspect.signature(model.forward)
    if prepared == "before":
        accelerator.prepare(model)
    skipper = skip_padding(model, c.batch(c.PROBE))
    if prepared == "after":
        accelerator.prepare(model)
    assert inspect.signature(model.forward) == signature
    assert c.positions(model, c.batch(), model.lm_head) == HEAD
    twin = copy.deepcopy(model)
    assert c.positions(twin, c.batch(), twin.lm_head) == PADDED
    skipper.remove()
    assert c.positions(model, c.batch()) == PADDED
    assert torch.equal(model(**c.batch()).logits, twin(**c.batch()).logits)
    accelerator.unwrap_model(model, keep_fp32_wrapper=False)
    assert torch.equal(model(**c.batch()).logits, c.build()(**c.batch()).logits)
    assert b"hf_samplers" not in pickle.dumps(model)


def test_skippers_never_stack():
    model = c.build()
    skip_padding(model, c.batch(c.PROBE), layout="groups")
    second = skip_padding(model, c.batch(c.PROBE))
    second.pause()
    assert c.positions(model, c.batch()) == PADDED
    second.resume()
    assert c.positions(model, c.batch()) == REAL
    second.remove()
    assert not any("forward" in vars(module) for module in model.modules())
