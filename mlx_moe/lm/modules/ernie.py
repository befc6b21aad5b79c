"""ERNIE 4.5 with its routing bias, which transformers applies and mlx-lm discards."""

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models import ernie4_5_moe

from mlx_moe.lm.compat import Arrays
from mlx_moe.ops.routing import route
from moe_core.integration.replacement import set_class


class BiasedErnieBlock(ernie4_5_moe.Ernie4_5_MoeMLP):
    def __call__(self, x: mx.array) -> mx.array:
        bias = self.moe_statics.e_score_correction_bias[0]
        ids, scores = route(self.gate(x), self.k, scoring=self.args.moe_gate_act, bias=bias)
        outputs = self.switch_mlp(x, ids)
        y = (outputs * scores[..., None]).sum(axis=-2).astype(outputs.dtype)
        return y if self.shared_experts is None else y + self.shared_experts(x)


class ErnieModel(ernie4_5_moe.Model):
    def sanitize(self, weights: Arrays) -> Arrays:
        """Keeps each block's bias, and adds a parameter for it under the checkpoint's name."""
        biases = {}
        for path, block in self.named_modules():
            if (name := f"{path}.moe_statics.e_score_correction_bias") not in weights:
                continue
            if type(block) is ernie4_5_moe.Ernie4_5_MoeMLP:
                block.moe_statics = nn.Module()
                block.moe_statics.e_score_correction_bias = mx.zeros((1, self.args.moe_num_experts))
                block.moe_statics.freeze()
                set_class(block, BiasedErnieBlock)
            biases[name] = weights[name]
        return super().sanitize(weights) | biases


MODEL_OVERRIDES = {ernie4_5_moe.Model: ErnieModel}
