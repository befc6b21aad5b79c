"""MLX checkpoints, whose tensors need no conversion. Only each layer's format is determined."""

from collections.abc import Mapping, Sequence
from typing import Any

from moe_core.arrays import Array
from moe_core.checkpoint.saved_format import CONVERTED_VERSION, QUANT_METHOD
from moe_core.dialects.base import Dialect, Tensors, pop_tensor, view_as_words
from moe_core.formats import FORMATS_BY_NAME, Format, find_format
from moe_core.reference import Projection
from moe_core.weights import ARRAY_NAMES


class Mlx(Dialect):
    name = "mlx"
    suffixes = ARRAY_NAMES
    quantized_suffixes = ("scales",)
    has_ambiguous_shapes = True

    def _convert_quantized(
        self, tensors: Tensors, input_dims: int | None, layer: str
    ) -> Projection:
        arrays: dict[str, Array] = {
            "weight": view_as_words(pop_tensor(tensors, "weight", ("uint32", "int32")))
        }
        arrays |= {name: tensors.pop(name) for name in ARRAY_NAMES if name in tensors}
        if input_dims is None or self.settings.get("format_version") == CONVERTED_VERSION:
            format = self._get_declared_format(layer)
        else:
            format = _infer_format(arrays, input_dims)
            if _resembles_affine(format, self._get_layer_settings(layer)):
                raise ValueError("biases is missing, but the config declares affine weights.")
        return Projection(**arrays, **format.keywords)

    def _get_layer_settings(self, layer: str) -> Mapping[str, Any]:
        override = self.settings.get(layer)
        return override if isinstance(override, dict) else self.settings

    def _get_declared_format(self, layer: str) -> Format:
        settings = self._get_layer_settings(layer)
        group_size, bits = settings.get("group_size"), settings.get("bits")
        return find_format("checkpoint", group_size, bits, settings.get("mode", "affine"))


class Saved(Mlx):
    """The output of `save_pretrained` and `convert`: MLX's layout under transformers' names."""

    name = QUANT_METHOD


def select_declared_settings(formats: Sequence[Format]) -> dict[str, Any]:
    """Returns the settings of the first quantized format, or of one that resembles it."""
    settings = next((format.keywords for format in formats if format.is_quantized), {})
    return next((f.keywords for f in formats if _resembles_affine(f, settings)), settings)


def _resembles_affine(format: Format, settings: Mapping[str, Any]) -> bool:
    """Whether `format` has the arrays of the affine format in `settings`, without its offsets."""
    has_float_scales = format.is_quantized and "float32" in format.scale_arrays["scales"].dtypes
    declared = settings.get("mode", "affine"), settings.get("bits"), settings.get("group_size")
    is_same_size = declared == ("affine", format.bits, format.group_size)
    return has_float_scales and not format.has_offsets and is_same_size


def _infer_format(arrays: Tensors, input_dims: int) -> Format:
    weight, scales = arrays["weight"], arrays["scales"]
    for format in FORMATS_BY_NAME.values():
        if (
            weight.shape[-1] * 32 == input_dims * format.bits
            and scales.shape[-1:] == (input_dims / format.group_size,)
            and scales.dtype.name in format.scale_arrays["scales"].dtypes
            and format.has_offsets == ("biases" in arrays)
        ):
            return format
    raise ValueError(
        f"no format stores rows of {input_dims} as a weight of shape {weight.shape} "
        f"with {scales.dtype} scales of shape {scales.shape}."
    )
