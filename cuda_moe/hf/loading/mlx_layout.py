"""Reverts the changes that mlx-lm's converter makes to non-expert tensors."""

import re
from collections.abc import Callable

import torch

from cuda_moe.hf.loading.conversion import Tensors
from moe_core.checkpoint.expert_tensors import match_expert_tensors
from moe_core.integration.source import Checkpoint

_OFFSET_NORM = re.compile(r".*(_layernorm|model\.norm|\.q_norm|\.k_norm)\.weight")


def _join_latent_attention(tensors: Tensors) -> None:
    for name in [name for name in tensors if name.endswith(".embed_q.weight")]:
        keys, values = tensors.pop(name), tensors.pop(name.replace("embed_q", "unembed_out"))
        joined = torch.cat([keys.mT, values], dim=1)
        tensors[name.replace("embed_q", "kv_b_proj")] = joined.flatten(0, 1)


def _transpose_convolutions(tensors: Tensors) -> None:
    for name, tensor in tensors.items():
        if name.endswith(("conv1d.weight", "conv.weight")):
            tensors[name] = tensor.mT.contiguous()


def _revert_delta_net(tensors: Tensors) -> None:
    _transpose_convolutions(tensors)
    for name, tensor in tensors.items():
        if _OFFSET_NORM.fullmatch(name):
            tensors[name] = tensor.float() - 1


# Only model types that are tested against mlx-lm: a norm weight offset by 1 would load unnoticed.
_REVERTERS: dict[str, Callable[[Tensors], None] | None] = {
    **dict.fromkeys(("deepseek_v2", "glm4_moe", "gpt_oss", "granitemoe", "mixtral")),
    **dict.fromkeys(("olmoe", "qwen2_moe", "qwen3_moe")),
    **dict.fromkeys(("deepseek_v3", "glm4_moe_lite"), _join_latent_attention),
    **dict.fromkeys(("lfm2_moe",), _transpose_convolutions),
    **dict.fromkeys(("qwen3_5_moe", "qwen3_next"), _revert_delta_net),
}
MODEL_TYPES = sorted(_REVERTERS)


def check_checkpoint(checkpoint: Checkpoint) -> None:
    if not match_expert_tensors(checkpoint.tensors):
        raise ValueError("[load] The checkpoint has no routed experts. Is it a dense model?")
    if (model_type := checkpoint.config.get("model_type")) not in _REVERTERS:
        raise ValueError(
            f"[load] MLX checkpoints of type {model_type!r} are not supported, only those of "
            f"{', '.join(MODEL_TYPES)}."
        )


def revert_conversion(model_type: str, tensors: Tensors) -> None:
    """Modifies `tensors`, the unquantized and dequantized ones, in place."""
    if revert := _REVERTERS[model_type]:
        revert(tensors)
