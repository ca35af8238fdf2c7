"""The keywords that reach a layer's attention and mean nothing to it. Models hand on all that they do not take."""

from typing import Any

_PREFIXES = ("output_", "return_", "input_", "pixel_", "image_", "video_", "audio_", "encoder_", "decoder_")
_SUFFIXES = ("token_type_ids", "grid_thw", "labels", "_cache", "hidden_states")
_NAMES = {
    # For the loss, the head and generate
    "num_items_in_batch",
    "ignore_index",
    "logits_to_keep",
    "next_sequence_length",
    "special_tokens_mask",
    # The cache is updated, and positions are applied, before attention is called
    "past_key_values",
    "cache_position",
    "cache_offset",
    "cycle_offset",
    "layer_idx",
    "position_embeddings",
    "relative_distance",
    "interpolate_pos_encoding",
    # For other layers
    "inputs_embeds",
    "per_layer_inputs",
    "seq_idx",
    "conv_mask",
    "padding_mask",
    "cross_attention_mask",
    "cross_attention_states",
    "full_text_row_masked_out_mask",
    "second_per_grid_ts",
    "use_streaming",
    # Vision towers split their images themselves, unless under FlashAttention
    "cu_seqlens",
    "max_seqlen",
}


def refuse_unknown(layer: str, keywords: dict[str, Any]) -> None:
    for name, value in keywords.items():
        if value is None or name in _NAMES or name.startswith(_PREFIXES) or name.endswith(_SUFFIXES):
            continue
        # Attention must fill a paged cache; the layer has updated any other.
        if name == "cache" and not type(value).__name__.startswith("Paged"):
            continue
        raise NotImplementedError(
            f"{layer} passes {name}, which onchip does not take and which could change the result. "
            'Use attn_implementation="eager"; or, if it is yours and the model has no use for it, leave it out'
        )
