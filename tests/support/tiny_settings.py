"""The config values and tokenizer that the tiny mlx-lm and transformers models share."""

from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

HIDDEN, VOCABULARY, EXPERTS, TOP_K, LAYERS = 64, 64, 8, 2, 2


def map_keys(value, names):
    return dict.fromkeys(names.split(), value)


# Each model reads the keys that it knows, so one value is given under all of its names.
COMMON = {
    **map_keys(HIDDEN, "hidden_size model_dim moe_hidden_size"),
    **map_keys(VOCABULARY, "vocab_size num_vocab vocab_size_per_layer_input"),
    **map_keys(EXPERTS, "num_experts num_local_experts n_routed_experts moe_num_experts"),
    **map_keys(TOP_K, "num_experts_per_tok num_experts_per_token top_k_experts"),
    **map_keys(TOP_K, "moe_k moe_topk moe_top_k"),
    **map_keys(LAYERS, "num_hidden_layers num_layers"),
    **map_keys(64, "intermediate_size moe_intermediate_size intermediate_size_mlp"),
    **map_keys(64, "dense_intermediate_size ffn_hidden_size expert_ffn_hidden_size"),
    **map_keys(64, "shared_expert_intermediate_size shared_intermediate_size share_expert_dim"),
    **map_keys(64, "moe_shared_expert_intermediate_size q_lora_rank kv_lora_rank qk_nope_head_dim"),
    **map_keys(1, "n_shared_experts num_shared_experts num_shared_expert moe_num_shared_experts"),
    **map_keys(2, "num_attention_heads num_key_value_heads num_heads num_attention_groups"),
    **map_keys(32, "head_dim v_head_dim qk_rope_head_dim index_head_dim"),
    **map_keys(2, "linear_num_key_heads linear_num_value_heads index_n_heads"),
    **map_keys(32, "linear_key_head_dim linear_value_head_dim"),
    **map_keys(2, "full_attention_interval layer_group_size"),
    **map_keys(1e-5, "rms_norm_eps norm_eps layernorm_epsilon layer_norm_epsilon post_norm_eps"),
    **map_keys(512, "max_position_embeddings model_max_length index_topk"),
    **map_keys(16, "sliding_window rotary_dim"),
    **map_keys(0, "first_k_dense_replace num_dense_layers"),
    **map_keys(1, "decoder_sparse_step moe_layer_freq group_norm_size"),
    **map_keys(1.0, "logits_scaling embedding_multiplier residual_multiplier"),
    **map_keys(False, "attention_bias use_bias mlp_bias"),
    **map_keys(True, "tie_word_embeddings norm_topk_prob use_qk_norm"),
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 1.5,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "mlp_only_layers": [],
    "rope_theta": 1e4,
    "partial_rotary_factor": 0.5,
    "attention_multiplier": 0.2,
    "linear_conv_kernel_dim": 4,
}


def save_tokenizer(directory):
    """The tokens are w0, w1, ...; the first is the unknown token, and the last is EOS."""
    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(VOCABULARY)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(
        tokenizer_object=words,
        eos_token=f"w{VOCABULARY - 1}",
        chat_template="{% for message in messages %}{{ message['content'] }} {% endfor %}",
    ).save_pretrained(directory)
