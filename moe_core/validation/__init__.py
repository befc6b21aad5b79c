"""What each op accepts. Kernels rely on these checks and repeat none of them."""

from moe_core.validation.attention import AttentionValidator
from moe_core.validation.delta import DeltaValidator
from moe_core.validation.hyper import HyperValidator
from moe_core.validation.layers import LayerValidator
from moe_core.validation.moe import MAX_TOP_K


class Validator(LayerValidator, HyperValidator, DeltaValidator, AttentionValidator):
    """Argument validation, bound to one framework's types. Each method is named after its op."""


__all__ = ["MAX_TOP_K", "Validator"]
