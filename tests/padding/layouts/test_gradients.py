"""Each kind of model gets the padded run's gradient, from few more positions than real tokens."""

import copy

import peft
import pytest
import torch
import transformers as tf
from torch import nn

from hf_samplers import skip_padding

from ...helpers import cases as c

CLASSES = "SequenceClassification"
REAL = sum(c.LATER)


@pytest.mark.parametrize(
    ("kind", "head", "attention", "layout"),
    [
        ("llama", "CausalLM", "sdpa", "flat"),
        ("llama", "CausalLM", "eager", "flat"),
        ("llama", CLASSES, None, "flat"),
        ("gpt2", "CausalLM", None, "flat"),
        ("mistral", "CausalLM", None, "flat"),
        ("llama4_text", "CausalLM", None, "flat"),
        ("gemma2", "CausalLM", "eager", "flat"),
        ("mixtral", "CausalLM", None, "flat"),
        ("bert", CLASSES, "sdpa", "flat"),
        ("bert", "MaskedLM", "eager", "flat"),
        ("roberta", CLASSES, None, "flat"),
        ("bloom", "CausalLM", None, "groups"),
        ("mamba", "CausalLM", None, "groups"),
        ("lfm2", "CausalLM", None, "groups"),
        ("deberta-v2", CLASSES, None, "groups"),
    ],
)
def test_the_stock_gradient(kind, head, attention, layout):
    model = c.build(kind, head, attention)
    skipper = skip_padding(model, c.batch(c.PROBE, head))
    assert skipper.layout == layout
    rows = c.batch(head=head)
    assert c.error(model, rows) < 1e-5
    assert REAL <= c.positions(model, rows) <= REAL * (1 if layout == "flat" else 1.1)


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gemma2", "mixtral", "bloom", "mamba", "lfm2"])
def test_the_head_runs_on_the_labels(kind):
    model = c.build(kind)
    skip_padding(model, c.batch(c.PROBE))
    assert c.positions(model, c.batch(), model.get_output_embeddings()) == c.LABELLED + 1


@pytest.mark.parametrize("masked", [c.left, c.both_sides, c.holes])
@pytest.mark.parametrize(
    ("kind", "head", "layout"),
    [
        ("llama", "CausalLM", "flat"),
        ("llama", "CausalLM", "groups"),
        ("gpt2", "CausalLM", "flat"),
        ("gpt2", "CausalLM", "groups"),
        ("mistral", "CausalLM", "flat"),
        ("llama4_text", "CausalLM", "flat"),
        ("opt", "CausalLM", "auto"),
        ("bert", "MaskedLM", "flat"),
        ("roberta", "MaskedLM", "flat"),
        ("modernbert", "MaskedLM", "flat"),
        ("deberta-v2", "MaskedLM", "groups"),
    ],
)
def test_any_mask(kind, head, layout, masked):
    model, rows = c.build(kind, head, initializer_range=0.2), masked(c.batch())
    skip_padding(model, masked(c.batch(c.PROBE)), layout=layout)
    assert c.error(model, rows) < 1e-5
    mask = rows["attention_mask"]
    # A causal model scores a token from the position before it, though that is masked.
    scored = int((mask[:, 1:] > mask[:, :-1]).sum()) * (head == "CausalLM")
    found = c.positions(model, rows)
    assert found == mask.sum() + scored if layout == "flat" else found < 1.7 * REAL


def test_left_padding_under_eager_attention_skips_only_if_no_label_reads_it():
    model, rows = c.build(attention="eager", initializer_range=0.2), c.left(c.batch())
    skip_padding(model, c.batch(c.PROBE))
    assert (c.error(model, rows) < 1e-5, c.positions(model, rows)) == (True, c.PADDED)
    rows["labels"][:, 1:][rows["attention_mask"][:, :-1] == 0] = -100
    assert (c.error(model, rows) < 1e-5, c.positions(model, rows)) == (True, REAL)


@pytest.mark.parametrize("kind", ["t5", "bart"])
@pytest.mark.parametrize("given", ["labels", "decoder mask", "labels kept back"])
def test_an_encoder_decoder_skips_both_paddings(kind, given):
    model = c.build(kind, "Seq2SeqLM")

    def collated(lengths):
        rows = c.batch(lengths, "Seq2SeqLM")
        if given == "decoder mask":
            rows["decoder_attention_mask"] = (rows["labels"] != -100).long()
        if given == "labels kept back":
            rows["decoder_input_ids"] = model.prepare_decoder_input_ids_from_labels(rows["labels"])
        return rows

    def loss(model, rows):
        if given != "labels kept back":
            return model(**rows).loss
        logits = model(**{name: rows[name] for name in rows.keys() - {"labels"}}).logits
        return nn.functional.cross_entropy(logits.transpose(1, 2), rows["labels"])

    rows = collated(c.LATER)
    skip_padding(model, collated(c.PROBE)).expect(rows, rows)
    assert c.error(model, rows, loss) < 1e-5
    layers = c.first_linear(model.get_encoder()), c.first_linear(model.get_decoder())
    assert c.positions(model, rows, *layers, loss=loss) <= 1.7 * 2 * REAL


def test_rows_stored_padded_with_token_types_and_choices():
    def choices(lengths):
        rows = c.batch(lengths, None, width=128)
        rows["token_type_ids"] = rows["input_ids"] % 2 * rows["attention_mask"]
        rows = {name: value.view(-1, 2, 128) for name, value in rows.items()}
        return rows | {"labels": torch.arange(len(lengths) // 2) % 2}

    model = c.build("bert", "MultipleChoice", initializer_range=0.2)
    skip_padding(model, choices(c.PROBE))
    assert c.error(model, choices(c.LATER)) < 1e-4
    assert c.positions(model, choices(c.LATER)) == REAL
    assert c.positions(model, choices([9] * 4)) == 36


def test_roberta_with_its_padding_token_inside_a_row():
    model = c.build("roberta", "MaskedLM")
    skip_padding(model, c.batch(c.PROBE))
    rows = c.batch(c.PROBE)
    rows["input_ids"][1, 4] = c.PAD
    assert c.error(model, rows) < 1e-5
    assert c.positions(model, rows) == sum(c.PROBE)


@pytest.mark.parametrize(
    ("config", "added"),
    [
        (peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False), 0),
        (peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3), 3),
    ],
)
def test_peft(config, added):
    model = peft.get_peft_model(c.build(), config).train()
    skip_padding(model, c.batch(c.PROBE), share_prefixes=False)
    assert c.error(model, c.batch()) < 1e-5
    assert c.positions(model, c.batch()) == REAL + added * len(c.LATER)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(
    ("kind", "layout"), [("llama", "flat"), ("gpt2", "flat"), ("llama", "groups")]
)
def test_checkpointing_with_several_passes_before_one_backward(kind, layout, reentrant):
    def loss(model, rows):
        others = c.batch([4, 30, 11]), c.batch([6, 6])
        return sum(model(**each).loss for each in (rows, *others))

    model = c.build(kind)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    skip_padding(model, c.batch(c.PROBE), layout=layout)
    assert c.error(model, c.batch(), loss) < 1e-5
    assert model.config._attn_implementation == "sdpa"


@pytest.mark.parametrize(("kind", "layout"), [("mixtral", "flat"), ("lfm2", "groups")])
def test_bfloat16_autocast_with_a_check_on_the_spot(kind, layout):
    def loss(model, rows):
        with torch.autocast("cpu", torch.bfloat16):
            return model(**rows).loss

    model = c.build(kind)
    skipper = skip_padding(model, c.batch(c.PROBE))
    assert c.error(model, c.batch(), loss) < 3e-2
    assert skipper.layout == layout


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.passage = c.build("bert", None), c.build("deberta-v2", None)

    def forward(self, **rows):
        vectors = []
        for name, tower in self.named_children():
            mask = rows[f"{name}_attention_mask"]
            states = tower(rows[f"{name}_input_ids"], mask, return_dict=False)[0]
            vectors.append((states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))
        scores = vectors[0] @ vectors[1].T
        return {"loss": nn.functional.cross_entropy(scores, torch.arange(len(scores)))}


def test_two_towers_each_get_their_own_layout():
    def pairs(lengths):
        sides = {"query": lengths, "passage": [size + 2 for size in reversed(lengths)]}
        return {
            f"{side}_{name}": value
            for side, sizes in sides.items()
            for name, value in c.batch(sizes, None).items()
        }

    def loss(model, rows):
        return model(**rows)["loss"]

    model = Towers()
    skip_padding(model, pairs(c.PROBE))
    assert c.error(model, pairs(c.LATER), loss) < 1e-5
    assert c.positions(model, pairs(c.LATER), loss=loss) == REAL
    assert c.positions(model, pairs(c.LATER), c.first_linear(model.passage), loss=loss) == REAL + 16


@pytest.mark.parametrize(("kind", "head"), [("llama", "CausalLM"), ("bert", CLASSES)])
def test_a_row_with_no_tokens(kind, head):
    model = c.build(kind, head)
    skip_padding(model, c.batch(c.PROBE, head))
    rows = c.batch([8, 0, 30], head)
    assert c.error(model, rows) < 1e-5
    assert c.positions(model, rows) == (38 if kind == "llama" else 90)


def test_the_stock_trainer_trains_evaluates_and_predicts_alike(tmp_path):
    data = [{"input_ids": c.batch([size])["input_ids"][0].tolist()} for size in c.LATER * 2]

    def collate(rows):
        ids = [torch.tensor(row["input_ids"]) for row in rows]
        labels = nn.utils.rnn.pad_sequence(ids, batch_first=True, padding_value=-100)
        return {"input_ids": labels.clamp(min=1), "attention_mask": labels > 0, "labels": labels}

    def train(model):
        options = {"optim": "sgd", "learning_rate": 0.1, "gradient_accumulation_steps": 2}
        args = tf.TrainingArguments(
            tmp_path,
            per_device_train_batch_size=4,
            use_cpu=True,
            disable_tqdm=True,
            save_strategy="no",
            **options,
        )
        trainer = tf.Trainer(model, args, collate, data)
        trainer.train()
        return nn.utils.parameters_to_vector(model.parameters()), trainer.predict(data)

    model = c.build()
    stock, start = copy.deepcopy(model), nn.utils.parameters_to_vector(model.parameters())
    skip_padding(model, collate(data[:4]))
    seen = c.count_positions(model.lm_head)
    (ours, predicted), (padded, expected) = train(model), train(stock)
    assert sum(seen) <= 3 * 2 * REAL
    assert c.distance(ours - start, padded - start) < 1e-4
    assert predicted.metrics["test_loss"] == pytest.approx(expected.metrics["test_loss"], rel=1e-6)
    assert predicted.predictions == pytest.approx(expected.predictions, abs=1e-5)
