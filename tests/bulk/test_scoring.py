"""`score_labels` against the model on each row alone."""

from os.path import commonprefix

import numpy as np
import peft
import pytest
import torch
import transformers as tf
from datasets import Dataset
from hypothesis import given
from hypothesis import strategies as st

from hf_samplers import map_in_batches, score_labels, skip_padding
from hf_samplers.bulk.prefixes import in_prefix_order

from ..helpers import cases as c
from ..helpers import models as m
from ..helpers import recent
from ..helpers.ranks import on_ranks
from ..helpers.recipes import with_lora

SHOTS = m.tokens([90, 70], seed=1)
ROWS = [
    {"input_ids": start + answer, "labels": [-100] * len(start) + answer, "text": "a"}
    for number, question in enumerate(m.tokens(m.uneven(12, high=9), seed=2))
    for start in [SHOTS[number % 2] + question]
    for answer in m.tokens([1, 2, 3, 1], seed=number)
]
ROWS += [{"input_ids": ids, "labels": ids, "text": ""} for ids in (SHOTS[0], SHOTS[0][:9], [5])]
DATA = Dataset.from_list(ROWS).shuffle(seed=0)
TOKENS = sum(len(row["input_ids"]) for row in ROWS)


def llama():
    return c.build(initializer_range=0.3, attention_dropout=0.5)


def each_alone(model, rows):
    found, shift = [], not model.config.is_encoder_decoder
    for row in rows:
        ids, labels = (torch.tensor([row[name]]) for name in ("input_ids", "labels"))
        with torch.no_grad():
            logits = model.eval()(input_ids=ids, labels=labels).logits[0, -labels.shape[1] :]
        logits, labels = (logits[:-1], labels[0, 1:]) if shift else (logits, labels[0])
        logits, labels = logits[labels >= 0], labels[labels >= 0]
        logprob = logits.log_softmax(1).gather(1, labels[:, None]).sum().item()
        found.append((logprob, len(labels), logits.argmax(1).equal(labels)))
    return np.array(found)


def assert_right(result, model, rows):
    assert result.column_names == ["logprob", "tokens", "greedy"]
    np.testing.assert_allclose(
        result.to_pandas().to_numpy(float), each_alone(model, rows), atol=1e-3
    )


def with_a_hook():
    model = llama()
    model.model.layers[0].register_forward_hook(lambda *_: None)
    return model


def hybrid():
    pytest.importorskip("transformers", "5.18")  # before that, its mixers get no keywords
    return recent.build("lfm2")


def with_virtual_tokens():
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    return peft.get_peft_model(llama(), config)


@pytest.mark.parametrize(
    ("build", "share"),
    [
        (llama, 0.35),
        (lambda: recent.build("gemma3"), 0.35),
        (hybrid, 0.7),
        (lambda: c.build("bloom"), 0.7),
        (with_a_hook, 1.2),
        (with_virtual_tokens, 1.5),
    ],
)
def test_the_scores_of_each_row_alone_within_the_budget(build, share):
    model = build()
    seen = m.count_positions(m.first_linear(model.get_decoder()), in_any_pass=True)
    result = score_labels(model, DATA, max_tokens=400)
    assert max(seen) <= 400 + 15 * (build is with_virtual_tokens) and sum(seen) < share * TOKENS
    assert model.training and "forward" not in vars(model)
    assert_right(result, model, DATA)


def m2m_100():
    sizes = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "vocab_size": 200}
    return tf.M2M100ForConditionalGeneration(tf.M2M100Config(init_std=0.3, **sizes))


@pytest.mark.parametrize("build", [m.t5, m2m_100])
def test_an_encoder_decoder_and_a_list_of_rows(build):
    model = build()
    rows = [{"input_ids": row["input_ids"], "labels": row["labels"][-2:]} for row in ROWS[:9]]
    assert_right(score_labels(model, rows, max_tokens=300), model, rows)


@pytest.mark.parametrize("kind", ["gpt2", "bart"])
def test_rows_that_are_stored_with_padding(kind):
    def padded(row, left):
        def fill(values, pad):
            return [pad] * left + values + [pad] * (7 - left)

        ids, labels = row["input_ids"], row["labels"]
        labels = fill(labels, -100) if kind == "gpt2" else labels
        return {
            "input_ids": fill(ids, 1),
            "attention_mask": fill([1] * len(ids), 0),
            "labels": labels,
        }

    model, rows = c.build(kind, "CausalLM" if kind == "gpt2" else "Seq2SeqLM"), ROWS[-8:]
    stored = [padded(row, left) for left, row in enumerate(rows)]
    assert_right(score_labels(model, stored, max_tokens=300), model, rows)


def test_token_types_count():
    model, ids = c.build("gpt2").eval(), torch.tensor([SHOTS[0][:9]])
    rows = [{"input_ids": ids[0], "labels": ids[0], "token_type_ids": ids[0] * n} for n in (0, 1)]
    expected = [-8 * model(ids, labels=ids, token_type_ids=ids * n).loss.item() for n in (0, 1)]
    assert list(score_labels(model, rows, max_tokens=99)["logprob"]) == pytest.approx(expected)


@pytest.mark.parametrize("max_tokens", [200, 5000])
def test_an_adapter_that_a_later_token_turns_on(max_tokens):
    options = {"init_lora_weights": False, "alora_invocation_tokens": [SHOTS[0][4]]}
    model = peft.get_peft_model(llama(), peft.LoraConfig(task_type="CAUSAL_LM", **options))
    start = SHOTS[0][:20]
    rows = [start + end for end in ([3, 4], [start[4], 3], [3, start[4]])] * 4
    rows = [{"input_ids": ids, "labels": ids} for ids in rows]
    assert_right(score_labels(model, rows, max_tokens=max_tokens), model, rows)
    assert not any(module._forward_pre_hooks for module in model.modules())


def test_no_rows_give_the_columns():
    assert score_labels(llama(), [], max_tokens=9).column_names == ["logprob", "tokens", "greedy"]


def test_greedy_is_true_for_the_models_own_continuation():
    model = llama().eval()
    ids = model.generate(torch.tensor([SHOTS[0]]), max_new_tokens=3, eos_token_id=None)[0].tolist()
    rows = [{"input_ids": own, "labels": [-100] * 90 + own[90:]} for own in (ids, [*ids[:-1], 2])]
    assert list(score_labels(model, rows, max_tokens=200)["greedy"]) == [True, False]


def test_the_head_runs_once_on_each_labelled_token():
    model = llama()
    seen = m.count_positions(model.lm_head, in_any_pass=True)
    score_labels(model, ROWS[:4], max_tokens=400)
    assert seen == [1 + 1 + 2]


def test_a_cache_is_kept_for_its_model_alone(tmp_path):
    model, options = llama(), {"max_tokens": 400, "cache_dir": tmp_path}
    first = score_labels(model, DATA, **options).to_dict()
    seen = m.count_positions(model.lm_head, in_any_pass=True)
    assert score_labels(model, DATA, **options).to_dict() == first and not seen
    with pytest.raises(ValueError, match="another model"):
        score_labels(c.build(), DATA, **options)


@pytest.mark.parametrize("build", [with_virtual_tokens, with_lora])
def test_a_cache_knows_whether_the_adapter_was_on(build, tmp_path):
    model, options = build(), {"max_tokens": 400, "cache_dir": tmp_path}
    score_labels(model, ROWS[:2], **options)
    with model.disable_adapter(), pytest.raises(ValueError, match="another model"):
        score_labels(model, ROWS[:2], **options)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"input_ids": [3, 4]}], "needs a list of labels"),
        ([{"input_ids": [3, 4], "labels": [4]}], "2 input_ids and 1 labels"),
        ([{"input_ids": [3] * 99, "labels": [3] * 99}], "Raise max_tokens"),
        ([{"text": "a"}], "Tokenise"),
        ([{"input_ids": torch.ones(1, 4), "labels": torch.ones(1, 4)}], "flat list"),
        ([{"input_ids": [3, 4], "labels": [3, 4], "position_ids": [0, 0]}], "read..'position_ids"),
    ],
)
def test_bad_rows(rows, message):
    with pytest.raises(ValueError, match=message):
        score_labels(llama(), rows, max_tokens=50)


def _on_a_rank():
    torch.distributed.init_process_group("gloo")
    assert_right(score_labels(model := llama(), DATA, max_tokens=200), model, DATA)
    return True


def test_two_ranks():
    assert all(on_ranks(2, _on_a_rank))


@given(st.lists(st.lists(st.sampled_from([0, 1, 256]), max_size=5), min_size=1, max_size=12))
def test_the_order_computes_each_distinct_token_once(rows):
    lengths = np.array(list(map(len, rows)))
    order, common = in_prefix_order(np.array(sum(rows, []), np.int32), lengths)
    pairs = zip([[], *(rows[n] for n in order)], (rows[n] for n in order), strict=False)
    assert common.tolist() == [len(commonprefix(pair)) for pair in pairs]
    starts = {tuple(row[: end + 1]) for row in rows for end in range(len(row))}
    assert lengths.sum() - common.sum() == len(starts)


def test_a_masked_function_of_ones_own_shares_its_prefixes():
    def scores(batch):
        logits = model(batch["input_ids"], batch["attention_mask"]).logits[:, :-1].mT
        each = torch.nn.functional.cross_entropy(logits, batch["labels"][:, 1:], reduction="none")
        return {"logprob": -each.sum(1)}

    model = llama().eval()
    expected = each_alone(model, DATA)[:, 0]
    skip_padding(model, c.batch(c.PROBE))
    seen = m.count_positions(m.first_linear(model), in_any_pass=True)
    result = map_in_batches(DATA, scores, max_tokens=6000)
    np.testing.assert_allclose(result["logprob"], expected, atol=1e-3)
    assert sum(seen) < 0.35 * TOKENS


@pytest.mark.parametrize("names", [["input_ids"], ["input_ids", "attention_mask"]])
def test_generating_from_the_default_collators_padding_is_refused(names):
    def complete(batch, side="right"):
        inputs = {name: batch[name] if side == "right" else batch[name].flip(1) for name in names}
        return {"new": model.generate(**inputs, max_new_tokens=2, pad_token_id=0)[:, -2:].tolist()}

    model, rows = llama().eval(), [{"input_ids": ids} for ids in m.tokens([3, 9, 5, 4])]
    with pytest.raises(ValueError, match="Pad on the left"):
        map_in_batches(rows, complete, max_tokens=99)
    assert len(map_in_batches(rows, lambda batch: complete(batch, "left"), max_tokens=99)) == 4
    assert not torch.nn.modules.module._global_forward_hooks
