"""What the fields of a transformers config mean, by name, and how small each may become. No model type is named."""

from collections.abc import Callable
from typing import Any

HEADS = 4
VOCAB = 256
LENGTH = 256
SHORTEST_TRAINED = 32
PERIOD = 4

# The first of each that a config has is the one that others are measured against.
WIDTHS = ("hidden_size", "d_model", "n_embd", "emb_dim", "embed_dim", "dim", "hidden_size_global")
HEAD_COUNTS = ("num_attention_heads", "n_head", "n_heads", "num_heads", "decoder_attention_heads", "attention_heads")
DEPTHS = ("num_layers_per_stack", "num_hidden_layers", "n_layer", "n_layers", "num_layers", "num_blocks", "depth")
LENGTHS = (
    "max_position_embeddings",
    "n_positions",
    "max_seq_len",
    "max_target_positions",
    "context_length",
    "model_max_length",
    "n_ctx",
    "seq_length",
    "max_sequence_length",
)

# These describe the checkpoint, its tokenizer or its repository's code, and not the architecture.
DROPPED = (
    r"^(_|ignore_keys)|suppress_tokens$"
    r"|^(auto_map|quantization_config|(torch_)?dtype|transformers_version|forced_decoder_ids)$"
)

TOKEN_IDS = r"token_(ids?|index)$|^(bos|eos|pad|unk|mask)_index$|^unpadded_vocab_size$|^vocab_offset$"
TRAINED_LENGTH = "original_max_position_embeddings"
KV_HEADS = r"(key_value|kv|kv_n)_heads$|^n_head_kv$|^num_query_groups$"
OTHER_HEADS = r"heads?(_per_layer)?$"
HEAD_SIZES = r"^(swa_|global_|attention_)?head_(dim|size)$|^(d_kv|d_head|dim_head|kv_channels)$"
# Whatever else is named like a size keeps its ratio to the width, within bounds.
SIZES = r"size|dim|rank|width|channel|filters|^d_|^dff$|_(inner|ssm)$"
NOT_SIZES = r"(patch|image|crop|kernel|stride|merge|group|audio_chunk)_size|^(in|out|num)_channels$"

# The most that a field may be. The first pattern that matches applies, and a smaller value stays as it is.
CEILINGS = {
    # experts
    r"^zero_expert_num$": 2,
    r"shared_experts?$": 2,
    r"^(topk_group|topk_groups|num_limited_groups)$": 1,
    r"experts_per_tok(en)?$|^moe_(k|top_?k)$|^top_k_experts$|^num_selected_experts$": 2,
    r"(^|_)(n|num)_(\w+_)?experts$": 8,
    r"(^|_)(n_?|num_expert_|o_)groups?$": 2,
    # latent attention
    r"^qk_rope_head_dim$": 8,
    r"^(qk_nope|v)_head_dim$": 16,
    r"^(kv|o)_lora_rank$": 16,
    r"^q_lora_rank$": 32,
    # windows, chunks and sparse attention, which short inputs must cross
    r"^attention_chunk_size$|^index_topk$|^indexer_budget$": 12,
    r"^index_(topk_blocks|num_sink_tokens)$": 2,
    r"^index_(block_size|compression|num_local_tokens)$": 4,
    r"^(local_attention|index_pool_size|rel_extent|max_inference_chunksize)$": 16,
    r"window(_size|_len)?$|^(mamba_)?chunk_size$|chunk_length$|^block_size$|^compress_rates$": 8,
    r"(attention|bias)_num_buckets$|^num_buckets$": 8,
    r"max_distance$|^(floor_scale|log_scaling_n_floor|mem_len|max_source_positions)$": 32,
    r"^(prompt_length|prompt_types|segment_types)$": 4,
    # recurrent layers and indexers
    r"^linear_num_key_heads$|^index_num_heads$|^heads_per_ngram$": 2,
    r"^index(er)?_n_heads$": 32,  # a score is a sum of ReLUs over these, so with few of them many keys tie at zero
    r"^linear_\w*head_dim$|^mamba_(d_head|head_?dim)$": 16,
    r"^index(er)?_head_dim$": 32,
    r"state_size$|_d_state$|^(mamba_dt|time_step)_rank$": 8,
    # tables
    r"^(split_ngram_parts|centroid_intermediate_top_k)$": 2,
    r"^(num_centroids|num_position_embeddings)$|multiple_of$|divisible_by$": 16,
    r"vocab(_size\w*)?$|^codebook_size$": VOCAB,
    # other stacks of layers
    r"^(num_)?(en|de)coder_layers$|^(conf_num_hidden|num_global)_layers$": 2,
}

# An equation that held between the large config's fields is made to hold between the small one's, in this order.
EQUATIONS: tuple[tuple[str, Callable[[Any], Any]], ...] = (
    ("qk_head_dim", lambda c: c.qk_nope_head_dim + c.qk_rope_head_dim),
    ("head_dim", lambda c: c.qk_nope_head_dim + c.qk_rope_head_dim),
    ("head_dim", lambda c: c.qk_rope_head_dim),
    ("query_pre_attn_scalar", lambda c: c.hidden_size // c.num_attention_heads),
    ("query_pre_attn_scalar", lambda c: c.head_dim),
    ("index_n_heads", lambda c: c.num_key_value_heads if c.num_key_value_heads < c.num_attention_heads else None),
    ("unpadded_vocab_size", lambda c: c.vocab_size),
    ("topk_group", lambda c: c.n_group),
    ("linear_num_key_heads", lambda c: c.linear_num_value_heads),
    ("mamba_n_heads", lambda c: c.mamba_expand * c.hidden_size // c.mamba_d_head),
    ("mamba_n_heads", lambda c: c.mamba_d_ssm // c.mamba_d_head),
    ("mamba_headdim", lambda c: c.mamba_expand * c.hidden_size // c.n_mamba_heads),
    ("num_heads", lambda c: c.expand * c.hidden_size // c.head_dim),
    ("intermediate_size", lambda c: c.expand * c.hidden_size),
    ("sliding_window", lambda c: c.local_attention // 2),
    ("n_recurrent_layers", lambda c: c.num_hidden_layers - c.n_input_layers - c.n_output_layers),
    ("num_hidden_layers", lambda c: c.num_layers_per_stack * c.H_cycles * (c.L_cycles + 1)),
)

# Fields that count or name layers: role -> (type, pattern). Any other list as long as the model is deep has one
# entry a layer.
LAYER_FIELDS: dict[str, tuple[Any, str]] = {
    "sources": (list | tuple, r"source_layers$"),
    "members from one": (list | tuple, r"^ple_layer_ids$"),
    "members": (
        list | tuple,
        r"^(?!mtp_).*(layers?_(ids|indices|idxs?)|attn_(idxs|indexes))$|^(mlp_only|moe|index|cross_attention)_layers$",
    ),
    "cycle": (list | tuple, r"^block_types$"),
    "overrides": (dict, r"^per_layer_config$"),
    "first": (
        int,
        r"^first_k_|^(n|num)_(dense|hash|input)_(first_)?(layers|blocks)$|^max_window_layers$"
        r"|layer_start_index$|layer_index_(start|end)$",
    ),
    "last": (int, r"^(n|num)_(kv_shared|output)_layers$"),
    "last index": (int, r"layer_end_index$"),
    "period": (int, r"^(expert|moe)_layer_(period|interval|freq)$|sparse_step$"),
    "attention period": (int, r"^attn_layer_period$|^sliding_window_pattern$|every_n_layers$|attention_interval$"),
    "block": (int, r"layers_per_\w*block$"),
}
KIND_LISTS = ("layer_types", "layers_block_type", "attn_layers", "attention_layers")
NOT_PER_LAYER = r"token|^(mtp_|axial_|architectures|languages)|(multipliers|_limit|ratios|(kernel|stride|group)_size)$"
SHARED_KINDS = {"layers_block_type": "hybrid"}  # such layers share one block's weights, which takes two to show
ENDS_AS_IT_DID = ("num_kv_shared_layers",)  # with shared keys, the last layer of a kind is special

# field -> (the values that let a token see later ones, the value that does not)
CAUSAL_FLAGS: dict[str, tuple[tuple[Any, ...], Any]] = {
    "is_decoder": ((False,), True),
    "causal": ((False,), True),
    "is_causal": ((False,), True),
    "attn_type": (("bi",), "uni"),
    "use_bidirectional_attention": ((True, "all"), None),
}

# Some default configs leave out what their model cannot be built or run without. A rule applies where the field
# is None or absent, and only if the config has the fields that the rule reads.
WHEN_UNSET: dict[str, Callable[[Any], Any]] = {
    "default_language": lambda c: c.languages[0],
    "num_key_value_heads": lambda c: c.num_key_value_heads or c.num_attention_heads,
    "head_dim": lambda c: c.head_dim or c.hidden_size // c.num_attention_heads,
    "n_shared_experts": lambda c: None if c.n_routed_experts else 1,
    "n_routed_experts": lambda c: c.n_routed_experts or 8,
    "num_experts_per_tok": lambda c: c.n_routed_experts and (c.num_experts_per_tok or 2),
    "attn_layer_indices": lambda c: c.attn_layer_indices or [1],
    "layer_types": lambda c: c.conv_L_cache and ["conv", "full_attention"] * (c.num_hidden_layers // 2),
    "indexer_n_heads": lambda c: c.indexer_n_heads or 16,
    "indexer_kv_heads": lambda c: c.indexer_kv_heads or 1,
    "indexer_head_dim": lambda c: c.indexer_head_dim or 32,
    "indexer_budget": lambda c: c.indexer_budget or 12,
    "indexer_compress_ratio": lambda c: c.indexer_compress_ratio or 4,
    "rope_theta": lambda c: c.kv_n_heads and 10_000.0,
    "clip_qkv": lambda c: c.kv_n_heads and 8.0,
}
