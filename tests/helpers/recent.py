"""Small hybrids and multimodal models, as their checkpoints load, and batches with images."""

import torch
import transformers as tf

IMAGE, START, END, PAD = 60, 61, 62, 1
TEXT = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2}
TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8, "pad_token_id": PAD}
TEXT |= {"bos_token_id": 2, "eos_token_id": 2, "initializer_range": 0.1}
_VISION = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "patch_size": 2}
_VISION |= {"num_attention_heads": 2, "image_size": 8, "head_dim": 8}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
_ROPE = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 1.0}
_ROPE = {"rope_parameters": _ROPE | {"mrope_section": [2, 1, 1]}}
_DELTA = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2}
_DELTA |= {"linear_num_value_heads": 2, **_HYBRID, **_ROPE}
_QWEN = {"video_token_id": 63, "vision_start_token_id": START, "vision_end_token_id": END}
_PATCHES = {"depth": 2, "num_heads": 2, "temporal_patch_size": 1, "out_hidden_size": 16}
_PATCHES |= {"num_position_embeddings": 16, "deepstack_visual_indexes": [0]}
_WINDOWS = {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]}
_SHARED = {"num_hidden_layers": 4, "layer_types": _WINDOWS["layer_types"] * 2}
_SHARED |= {"num_kv_shared_layers": 2, "global_head_dim": 16, "hidden_size_per_layer_input": 8}
_SHARED |= {"vocab_size_per_layer_input": 64, "use_bidirectional_attention": "vision"}
_POOLED = {"pooling_kernel_size": 2, "num_key_value_heads": 2, "position_embedding_size": 16}
# The options of the text model, of the vision tower, and of the wrapper.
WRAPPERS = {
    "gemma3": (_WINDOWS, {}, {"mm_tokens_per_image": 16}),
    "gemma4": (_WINDOWS | _SHARED, _POOLED, {}),
    "llava": ({}, {"model_type": "clip_vision_model"}, {"vision_feature_layer": -1}),
    "mistral3": ({}, {"model_type": "pixtral"}, {"spatial_merge_size": 1}),
    "paligemma": ({}, {"projection_dim": 16}, {"projection_dim": 16, "hidden_size": 16}),
    "qwen3_5": (_DELTA, _PATCHES, _QWEN),
    "qwen3_vl": (_ROPE, _PATCHES, _QWEN),
}
_STATE = {"mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 16, "mamba_d_ssm": 32}
HYBRIDS = {
    "lfm2": {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
    "qwen3_5_text": _DELTA,
    "falcon_h1": _STATE,
}


def build(kind):
    if kind in HYBRIDS:
        config, auto = (
            tf.AutoConfig.for_model(kind, **TEXT | HYBRIDS[kind]),
            tf.AutoModelForCausalLM,
        )
    else:
        text, vision, more = WRAPPERS[kind]
        parts = {"text_config": TEXT | text, "vision_config": _VISION | vision}
        config = tf.AutoConfig.for_model(kind, **parts | more)
        config.image_token_id, auto = IMAGE, tf.AutoModelForImageTextToText
    torch.manual_seed(0)
    model = auto.from_config(config).train()
    if kind == "gemma3":  # which starts at zero
        torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight)
    return model


def with_images(kind, pictures, lengths=(3, 20, 9, 5)):
    """Rows of one opening, the 16 tokens of one of the `pictures`, and then their own text."""
    generator = torch.Generator().manual_seed(0)
    start = torch.tensor([*range(5, 24), START, *[IMAGE] * 16, END])
    rows = [torch.cat([start, 2 * size + 3 + torch.arange(size) % 9]) for size in lengths]
    ids = torch.nn.utils.rnn.pad_sequence(rows, True, PAD)
    is_text = (torch.arange(ids.shape[1]) >= len(start)) & (ids != PAD)
    batch = {
        "input_ids": ids,
        "attention_mask": (ids != PAD).long(),
        "labels": ids.where(is_text, -100),
    }
    count, marks = len(rows), (ids == IMAGE).long()

    def pixels(*shape):
        return torch.rand(4, *shape, generator=generator)[list(pictures)]

    if "qwen" in kind:
        grids = {"image_grid_thw": torch.tensor([[1, 8, 8]] * count), "mm_token_type_ids": marks}
        return batch | grids | {"pixel_values": pixels(64, 12).flatten(0, 1)}
    if kind == "gemma4":
        places = torch.cartesian_prod(torch.arange(8), torch.arange(8)).expand(count, -1, -1)
        more = {"image_position_ids": places, "mm_token_type_ids": marks}
        return batch | more | {"pixel_values": pixels(64, 12)}
    more = {
        "gemma3": {"token_type_ids": marks},
        # Its first two words of text are still the prompt, in which every token sees every other.
        "paligemma": {"token_type_ids": (is_text.cumsum(1) > 2).long()},
        "mistral3": {"image_sizes": torch.tensor([[8, 8]] * count)},
    }
    return batch | more.get(kind, {}) | {"pixel_values": pixels(3, 8, 8)}
