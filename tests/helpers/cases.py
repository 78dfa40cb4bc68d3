"""Small models, batches with padding, and the padded run as the oracle."""

import copy

import torch
import transformers as tf

from .models import count_positions, first_linear

VOCABULARY = 64
PAD = 1
PROBE = [5, 40, 9, 3]
LATER = [7, 100, 21, 2, 60, 12, 33, 9]
REAL, PADDED, LABELLED = sum(LATER), len(LATER) * max(LATER), sum(LATER) - len(LATER)
SIZES = {
    "vocab_size": VOCABULARY,
    "pad_token_id": PAD,
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
_DECODER = {"intermediate_size": 32, "num_key_value_heads": 1, "head_dim": 8}
_ENCODER = {
    "intermediate_size": 32,
    "hidden_dropout_prob": 0.0,
    "attention_probs_dropout_prob": 0.0,
}
_EXPERTS = {**_DECODER, "num_local_experts": 4, "num_experts_per_tok": 2}
_T5 = {"d_ff": 32, "d_kv": 8, "dropout_rate": 0.0, "decoder_start_token_id": 0}
OPTIONS = {
    "llama": _DECODER,
    "mistral": {**_DECODER, "sliding_window": 16},
    "gemma2": {**_DECODER, "sliding_window": 16, "attn_logit_softcapping": 0.1},
    "llama4_text": {**_EXPERTS, "attention_chunk_size": 16, "intermediate_size_mlp": 32},
    "mixtral": {**_EXPERTS, "output_router_logits": True, "router_aux_loss_coef": 1.0},
    "lfm2": {**_DECODER, "layer_types": ["conv", "full_attention"]},
    "gpt2": dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0),
    "opt": {"ffn_dim": 32, "word_embed_proj_dim": 16, "dropout": 0.0},
    "esm": {
        **_ENCODER,
        "mask_token_id": 4,
        "position_embedding_type": "rotary",
        "token_dropout": True,
    },
    "modernbert": {
        "intermediate_size": 32,
        "local_attention": 16,
        "cls_token_id": 2,
        "sep_token_id": 2,
    },
    "bloom": {},
    "mamba": {},
    "bert": _ENCODER,
    "albert": {**_ENCODER, "embedding_size": 16, "classifier_dropout_prob": 0.0},
    "roberta": _ENCODER,
    "convbert": {**_ENCODER, "embedding_size": 16},
    "big_bird": {**_ENCODER, "block_size": 4, "num_random_blocks": 1},
    "deberta-v2": {**_ENCODER, "relative_attention": True, "pooler_hidden_size": 16},
    "t5": {**_T5, "num_decoder_layers": 2},
    "switch_transformers": {**_T5, "num_decoder_layers": 2, "num_sparse_encoder_layers": 1},
    "bart": {
        **dict.fromkeys(["encoder_ffn_dim", "decoder_ffn_dim"], 32),
        **dict.fromkeys(["decoder_layers", "decoder_attention_heads"], 2),
        "dropout": 0.0,
    },
}


def build(kind="llama", head="CausalLM", attention=None, **options):
    torch.manual_seed(0)
    config = tf.AutoConfig.for_model(kind, **SIZES | OPTIONS[kind] | options)
    auto = getattr(tf, f"AutoModelFor{head}" if head else "AutoModel")
    return auto.from_config(config, attn_implementation=attention).train()


def batch(lengths=LATER, head="CausalLM", width=None):
    sizes = torch.tensor(lengths)
    real = torch.arange(width or max(lengths)) < sizes[:, None]
    generator = torch.Generator().manual_seed(sum(lengths))
    ids = torch.randint(3, VOCABULARY, real.shape, generator=generator).where(real, PAD)
    rows = {"input_ids": ids, "attention_mask": real.long()}
    if head == "SequenceClassification":
        return rows | {"labels": sizes % 2}
    if head == "QuestionAnswering":
        return rows | {"start_positions": sizes // 3, "end_positions": sizes // 2}
    labels = ids.where(real, -100)
    return rows | {"labels": labels.flip(0) if head == "Seq2SeqLM" else labels} if head else rows


def left(rows):
    return {name: value.flip(1) for name, value in rows.items()}


def both_sides(rows):
    shifts = (
        (100 - rows["attention_mask"].sum(1)) // 2 if rows["labels"].shape[1] == 100 else [0] * 4
    )
    return {
        name: torch.stack([row.roll(int(n)) for row, n in zip(value, shifts, strict=True)])
        for name, value in rows.items()
    }


def holes(rows):
    is_hole = torch.arange(rows["labels"].shape[1]) % 9 > 6
    return rows | {
        "attention_mask": rows["attention_mask"] * ~is_hole,
        "labels": rows["labels"].masked_fill(is_hole, -100),
    }


def own_loss(model, rows):
    return model(**rows).loss


def gradient(model, rows, loss=own_loss):
    model.zero_grad()
    loss(model, rows).backward()
    return torch.cat([one.grad.flatten() for one in model.parameters() if one.grad is not None])


def distance(ours, stock):
    return ((ours - stock).norm() / stock.norm()).item()


def error(model, rows, loss=own_loss):
    """How far the gradient is from that of a copy, which is a stock model."""
    stock = copy.deepcopy(model)
    assert not any("forward" in vars(module) for module in stock.modules())
    return distance(gradient(model, rows, loss), gradient(stock, rows, loss))


def positions(model, rows, *layers, loss=own_loss):
    """Those that reach these layers in one pass with gradients."""
    layers = layers or [first_linear(model)]
    kinds, seen = [type(layer) for layer in layers], count_positions(*layers)
    loss(model, rows)
    for layer, kind in zip(layers, kinds, strict=True):
        layer.__class__ = kind
    return sum(seen)


def with_prefix(rows, size):
    """Every row starts with the same `size` tokens, which have no labels."""
    prefix = batch([size])["input_ids"].expand(len(rows["input_ids"]), -1)
    starts = {"input_ids": prefix, "attention_mask": prefix * 0 + 1, "labels": prefix * 0 - 100}
    return {name: torch.cat([starts[name], value], dim=1) for name, value in rows.items()}


def distinct_tokens(rows, *names):
    """By brute force: the different starts that the rows have, in these inputs."""
    starts = set()
    for row, mask in enumerate(rows["attention_mask"]):
        columns = mask.nonzero()[:, 0].tolist()
        steps = [
            (n, *(rows[name][row, n].item() for name in ("input_ids", *names))) for n in columns
        ]
        starts |= {tuple(steps[: end + 1]) for end in range(len(steps))}
    return len(starts)
