"""Build any causal model type of the installed transformers as a tiny random model."""

import dataclasses

import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, PreTrainedConfig

MAX_PARAMETER_COUNT = 10_000_000
# Each config takes those of these fields that it declares.
SIZES = {
    **dict.fromkeys(("hidden_size", "word_embed_proj_dim", "embedding_size", "embedding_dim", "lru_width"), 32),
    **dict.fromkeys(("input_embedding_size", "output_embedding_size", "attention_hidden_size"), 32),
    **dict.fromkeys(("intermediate_size", "ffn_dim", "decoder_ffn_dim", "dim_ff", "dff", "ffn_hidden_size"), 48),
    **dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size", "shared_intermediate_size"), 16),
    **dict.fromkeys(("intermediate_size_mlp", "expert_ffn_hidden_size", "dense_intermediate_size"), 16),
    **dict.fromkeys(("num_hidden_layers", "decoder_layers", "num_decoder_layers", "encoder_layers"), 4),
    **dict.fromkeys(("num_attention_heads", "num_key_value_heads", "decoder_attention_heads"), 4),
    **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads", "index_n_heads", "mamba_num_heads"), 4),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts", "mamba_n_heads"), 4),
    **dict.fromkeys(("head_dim", "dim_head", "v_head_dim", "global_head_dim", "kv_lora_rank", "q_lora_rank"), 8),
    **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim", "index_head_dim", "o_lora_rank"), 8),
    **dict.fromkeys(("state_size", "mamba_d_state", "ssm_state_size", "hidden_size_per_layer_input"), 8),
    **dict.fromkeys(("mamba_chunk_size", "chunk_size", "mamba_d_head", "mamba_head_dim"), 16),
    **dict.fromkeys(("rotary_dim", "qk_rope_head_dim", "qk_nope_head_dim"), 4),
    **dict.fromkeys(("n_group", "topk_group", "n_groups", "first_k_dense_replace"), 1),
    **dict.fromkeys(("num_experts_per_tok", "moe_topk", "moe_k"), 2),
    **dict.fromkeys(("vocab_size", "vocab_size_per_layer_input"), 340),
    **dict.fromkeys(("initializer_range", "init_std"), 0.2),
    "max_position_embeddings": 128,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": 1,
    "is_decoder": True,
    "is_encoder_decoder": False,
}
LATENT_ATTENTION = {"head_dim": 4}  # the width of the rotary part
SLIDING_PAIRS = {"layer_types": ["sliding_attention", "full_attention"] * 2}
SPARSE_INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 8, "indexer_budget": 16}
HYBRID_LAYERS = {"layers_block_type": ["linear_attention", "hybrid"] * 2}
INKLING = {"swa_num_attention_heads": 4, "swa_num_key_value_heads": 4, "swa_head_dim": 8, "unpadded_vocab_size": 340}
# By the type of a config or a sub-config, the fields that must agree with `SIZES`.
OVERRIDES = {
    "blt": {"encoder_hash_byte_group_vocab": 64},
    "blt_local_decoder": {"hidden_size_global": 32},
    "blt_local_encoder": {"hidden_size_global": 32, "num_hidden_layers": 1},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 1, 2]}}
    },
    "dbrx": {"attn_config": {"kv_n_heads": 4, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "dory": {"n_input_layers": 1, "n_output_layers": 1},
    "dots1": {"n_shared_experts": 1},
    "dots3_note_audio_encoder": {"adapter_input_size": 32, "adapter_out_dim": 32},
    "dots3_note_text": {
        "layer_types": ["indexed_attention", "sliding_attention"] * 2,
        "per_layer_config": {layer: {"num_attention_heads": 2, "num_key_value_heads": 2} for layer in (1, 3)},
        "head_dim": 8,
    },
    "dots3_note_vision_encoder": {"mlp_layer_types": ["dense"] * 4, "adapter_in_dim": 32, "adapter_out_dim": 32},
    "falcon_h1": {"mamba_d_ssm": 64},
    "gemma3n_text": SLIDING_PAIRS | {"num_kv_shared_layers": 2},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "inkling2_loop_text": INKLING,
    "inkling2_text": INKLING,
    "kimi_linear": {"linear_head_dim": 8, "linear_num_heads": 4},
    "kolibri1_1": {"head_dim": 16, "index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": LATENT_ATTENTION | {"num_layers": 2, "zero_expert_num": 2},
    "mamba2": {"num_heads": 8},
    "mimo_v2_flash": {"head_dim": 12, "num_key_value_heads": 2},
    "qwen4_exp_text": SPARSE_INDEXER | {"indexer_compress_ratio": 2},
    "reformer": {"attn_layers": ["local"] * 4, "axial_pos_shape": [8, 16], "axial_pos_embds_dim": [16, 16]},
    "roc_bert": {"pronunciation_embed_dim": 8, "shape_embed_dim": 8},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128, "num_heads": 2},
    "xmod": {"default_language": "en_XX"},
    "zamba": HYBRID_LAYERS | {"attention_hidden_size": 64, "attention_head_dim": 16},
    "zamba2": HYBRID_LAYERS,
    "zaya": {"num_experts_per_tok": 1},
}
UNBUILDABLE = {
    "gemma3n": "its vision tower needs timm; gemma3n_text is its language model",
    **dict.fromkeys(("gemma4_assistant", "gemma4_unified_assistant"), "it runs only on another model's hidden states"),
    **dict.fromkeys(("musicgen", "musicgen_melody"), "its config needs a text encoder and an audio codec"),
}


def build_config(config_class, overrides):
    fields = {field.name for field in dataclasses.fields(config_class)}
    aliases = config_class.attribute_map
    settings = {aliases.get(name, name): value for name, value in SIZES.items() if aliases.get(name, name) in fields}
    if "qk_rope_head_dim" in fields:
        settings.pop("head_dim", None)
    defaults = config_class() if config_class.sub_configs else None
    for name in config_class.sub_configs:
        if isinstance(sub_config := getattr(defaults, name), PreTrainedConfig):
            settings[name] = build_config(type(sub_config), OVERRIDES.get(sub_config.model_type, {}))
    return config_class(**settings | overrides)


def build_model(model_type, **overrides):
    config = build_config(CONFIG_MAPPING[model_type], OVERRIDES.get(model_type, {}) | overrides)
    with torch.device("meta"):
        parameter_count = AutoModelForCausalLM.from_config(config).num_parameters()
    assert parameter_count <= MAX_PARAMETER_COUNT, f"{model_type} has {parameter_count} parameters; add OVERRIDES."
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
