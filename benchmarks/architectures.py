"""The layout that each architecture gets, and how far its gradient is from the padded run's.

    python benchmarks/architectures.py [model type ...]

Each model has two layers of width 32 and random weights, and runs in float32 without dropout.
`skip_padding` sees one batch, and the gradient is taken on another with longer rows. That is done
with padding on the right, with padding on the left, and with a prefix that all rows share. Work is
the multiply-adds of the linear layers in that last batch.
"""

import argparse
import copy
import logging
import warnings

import torch
import transformers
from tables import print_table
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoConfig

from hf_samplers import skip_padding

VOCABULARY = 128
# Each config takes those of these that it has.
SIZES = {
    "vocab_size": VOCABULARY,
    "pad_token_id": 1,
    "bos_token_id": 0,
    "eos_token_id": 2,
    "max_position_embeddings": 256,
    "num_experts_per_tok": 2,
    "rotary_dim": 4,
    **dict.fromkeys(["hidden_size", "embedding_size", "word_embed_proj_dim", "d_model"], 32),
    **dict.fromkeys(["intermediate_size", "moe_intermediate_size", "intermediate_size_mlp"], 64),
    **dict.fromkeys(["d_ff", "ffn_dim", "encoder_ffn_dim", "decoder_ffn_dim", "hidden_dim"], 64),
    **dict.fromkeys(["shared_expert_intermediate_size"], 64),
    **dict.fromkeys(["num_hidden_layers", "num_decoder_layers", "decoder_layers"], 2),
    **dict.fromkeys(["num_attention_heads", "decoder_attention_heads"], 4),
    **dict.fromkeys(["num_local_experts", "num_experts", "n_routed_experts"], 4),
    **dict.fromkeys(["head_dim", "d_kv"], 8),
    "num_key_value_heads": 2,
}
WINDOW = {"sliding_window": 16}
BALANCED = {"output_router_logits": True}
SEQ2SEQ = {"decoder_start_token_id": 0}
LINEAR_ATTENTION = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
LATENT = {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8}
ESM = {"mask_token_id": 4, "position_embedding_type": "rotary", "token_dropout": True}
STATE_SPACE = {
    "mamba_n_heads": 8,
    "mamba_num_heads": 8,
    "mamba_d_head": 8,
    "mamba_head_dim": 8,
    "mamba_d_state": 8,
    "ssm_state_size": 8,
    "mamba_chunk_size": 16,
    "chunk_size": 16,
    "mamba_d_ssm": 64,
    "n_groups": 1,
    "layer_types": ["linear_attention", "full_attention"],
}
ROPE = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 1.0}
ROPE_3D = {"rope_parameters": ROPE | {"mrope_section": [2, 1, 1]}}
WINDOWS = WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
SHARED_KEYS = WINDOW | {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
    "global_head_dim": 16,
    "hidden_size_per_layer_input": 8,
    "vocab_size_per_layer_input": VOCABULARY,
}
VISION = {"depth": 1, "num_heads": 2, "out_hidden_size": 32, "image_size": 8, "patch_size": 4}
MODELS = {
    # These options are the text model's.
    "ImageTextToText": {
        "gemma3": WINDOWS,
        "gemma4": SHARED_KEYS,
        "llava": {},
        "mistral3": {},
        "qwen3_5": LINEAR_ATTENTION | ROPE_3D,
        "qwen3_5_moe": LINEAR_ATTENTION | ROPE_3D,
        "qwen3_vl": ROPE_3D,
    },
    "CausalLM": {
        "bloom": {},
        "codegen": {},
        "cohere": {},
        "cohere2": WINDOW,
        "deepseek_v3": {
            **LATENT,
            "v_head_dim": 8,
            "num_key_value_heads": 4,
            "n_group": 1,
            "topk_group": 1,
            "first_k_dense_replace": 1,
        },
        "falcon": {},
        "falcon_h1": {name: own for name, own in STATE_SPACE.items() if name != "layer_types"},
        "gemma": {},
        "gemma2": WINDOW,
        "gemma3_text": WINDOW,
        "glm4": {},
        "gpt2": {},
        "gpt_bigcode": {},
        "gpt_neox": {},
        "gpt_oss": WINDOW,
        "gptj": {},
        "granite": {},
        "granitemoehybrid": STATE_SPACE,
        "lfm2": {"layer_types": ["conv", "full_attention"]},
        "llama": {},
        "llama4_text": {"attention_chunk_size": 16},
        "mamba": {},
        "mistral": WINDOW,
        "mixtral": BALANCED,
        "mpt": {},
        "nemotron_h": STATE_SPACE | {"layer_types": ["linear_attention", "full_attention", "mlp"]},
        "olmo2": {},
        "olmoe": BALANCED,
        "opt": {},
        "phi": {},
        "phi3": {},
        "qwen2": {},
        "qwen2_moe": BALANCED,
        "qwen3": {},
        "qwen3_moe": BALANCED,
        "qwen3_next": LINEAR_ATTENTION,
        "smollm3": {},
        "stablelm": {},
        "starcoder2": {},
    },
    "SequenceClassification": {
        "albert": {},
        "bert": {},
        "convbert": {},
        "deberta-v2": {"relative_attention": True, "pooler_hidden_size": 32},
        "distilbert": {},
        "electra": {},
        "llama": {},
        "modernbert": {"local_attention": 16},
        "mpnet": {},
        "roberta": {},
        "xlm-roberta": {},
        "xlnet": {"d_head": 8},
    },
    "MaskedLM": {"bert": {}, "esm": ESM, "modernbert": {"local_attention": 16}, "roberta": {}},
    "TokenClassification": {"bert": {"num_labels": VOCABULARY}},
    "QuestionAnswering": {"bert": {}},
    "CTC": {"wav2vec2-bert": {"feature_projection_input_dim": 8, "output_hidden_size": 32}},
    "Seq2SeqLM": {
        "bart": SEQ2SEQ,
        "m2m_100": SEQ2SEQ,
        "marian": {**SEQ2SEQ, "decoder_vocab_size": VOCABULARY},
        "mt5": SEQ2SEQ,
        "pegasus": SEQ2SEQ,
        "switch_transformers": {
            **SEQ2SEQ,
            "num_sparse_encoder_layers": 1,
            "num_sparse_decoder_layers": 1,
        },
        "t5": SEQ2SEQ,
    },
}

HEADS = {"SequenceClassification": "classifier", "MaskedLM": "masked", "CTC": "speech"}
HEADS |= {"TokenClassification": "tagger", "QuestionAnswering": "spans", "Seq2SeqLM": "seq2seq"}


def small(default: transformers.PreTrainedConfig, options: dict) -> dict:
    known = default.to_dict()
    sizes = {default.attribute_map.get(name, name): size for name, size in SIZES.items()}
    sizes = {name: size for name, size in sizes.items() if name in known}
    still = {name: 0.0 for name in known if "drop" in name and isinstance(known[name], float)}
    return sizes | still | options


def build(kind: str, head: str, options: dict) -> torch.nn.Module:
    default = AutoConfig.for_model(kind)
    if head == "ImageTextToText":
        parts = {"text_config": options, "vision_config": VISION}
        given = {
            name: type(part)(**small(part, own))
            for name, own in parts.items()
            if (part := getattr(default, name))
        }
    else:
        given = small(default, options)
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **given)
    return getattr(transformers, f"AutoModelFor{head}").from_config(config).train()


def make_batch(head: str, lengths: list[int], side: str, prefix: int) -> dict:
    sizes = torch.tensor(lengths) + prefix
    real = torch.arange(max(sizes)) < sizes[:, None]
    ids = torch.randint(3, VOCABULARY, real.shape)
    ids[:, :prefix] = ids[0, :prefix]
    if side == "left":
        ids, real = ids.flip(1), real.flip(1)
    batch = {"input_ids": ids.where(real, 1), "attention_mask": real.long()}
    if head == "SequenceClassification":
        return batch | {"labels": sizes % 2}
    if head == "CTC":
        frames = torch.randn(*real.shape, 8) * real[..., None]
        labels = ids[:, :1].where(real[:, :1], 3)
        return {"input_features": frames, "attention_mask": real.long(), "labels": labels}
    if head == "QuestionAnswering":
        return batch | {"start_positions": sizes // 3, "end_positions": sizes // 2}
    labels = ids.where(real, -100)
    return batch | {"labels": labels.flip(0) if head == "Seq2SeqLM" else labels}


def gradient(model: torch.nn.Module, batch: dict) -> torch.Tensor:
    transformers.set_seed(0)
    model(**batch).loss.backward()
    return torch.cat([one.grad.flatten() for one in model.parameters() if one.grad is not None])


def run(kind: str, head: str, options: dict, side: str, prefix: int = 0) -> tuple:
    """The skipper, its gradient's difference from the padded one, and its share of the work."""
    model = build(kind, head, options)
    stock = copy.deepcopy(model)
    skipper = skip_padding(model, make_batch(head, [5, 40, 9, 3], side, prefix))
    batch = make_batch(head, [7, 100, 21, 2, 60, 12, 33, 9], side, prefix)
    ours, padded = gradient(model, batch), gradient(stock, batch)
    share = prefix and work(model, batch) / work(stock, batch)
    return skipper, float((ours - padded).norm() / padded.norm()), share


def work(model: torch.nn.Module, batch: dict) -> int:
    """The least of two calls, since a check is never due in both."""
    totals = []
    for _ in range(2):
        with FlopCounterMode(display=False) as counter:
            model(**batch)
        counts = counter.get_flop_counts()["Global"]
        totals.append(sum(counts.get(op, 0) for op in (torch.ops.aten.mm, torch.ops.aten.addmm)))
    return min(totals)


def measure(kind: str, head: str, options: dict) -> list[str]:
    runs = [run(kind, head, options, *how) for how in (["right"], ["left"], ["right", 40])]
    (right, *_), (left, *_), (shared, _, share) = runs
    return [
        f"`{kind}`" + ("" if head in ("CausalLM", "ImageTextToText") else f" ({HEADS[head]})"),
        f"`{right.layout}`",
        f"`{left.layout}`",
        "yes" if "computed once" in shared.reason else "",
        "yes" if "on the labelled" in right.reason else "",
        f"{share:.2f}",
        f"{max(error for _, error, _ in runs):.0e}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", help="model types (default: all)")
    kinds = parser.parse_args().kinds
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    lines = [
        measure(kind, head, options)
        for head, models in MODELS.items()
        for kind, options in models.items()
        if kind in kinds or not kinds
    ]
    groups: dict[tuple, list] = {}
    for line in lines:
        groups.setdefault(tuple(line[1:5]), []).append(line)
    lines = [
        [
            ", ".join(line[0] for line in own),
            *key,
            *(max((one[n] for one in own), key=float) for n in (5, 6)),
        ]
        for key, own in groups.items()
    ]
    print(f"Transformers {transformers.__version__}, torch {torch.__version__}\n")
    print_table(
        [
            "Models",
            "Right padding",
            "Left padding",
            "Shares prefixes",
            "Head on labels",
            "Work",
            "Difference",
        ],
        lines,
    )


if __name__ == "__main__":
    main()
