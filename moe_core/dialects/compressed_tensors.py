"""compressed-tensors: any mix of integers, FP8, NVFP4 and MXFP4."""

import numpy as np

from moe_core.arrays import FLOATS
from moe_core.dialects.base import (
    Settings,
    Tensors,
    get_section,
    get_setting,
    get_subsections,
    pop_tensor,
    unpack_codes,
    view_as_words,
)
from moe_core.dialects.fp4 import pop_global_scales
from moe_core.dialects.fp8 import Fp8, build_fp4_projection
from moe_core.dialects.integers import (
    INDEX_DTYPES,
    WORD_DTYPES,
    Grouping,
    build_affine_projection,
    select_grouping,
)
from moe_core.formats import GLOBAL_SCALE_DIVISOR
from moe_core.reference import Projection

_FORMATS = (
    *("pack-quantized", "nvfp4-pack-quantized", "mxfp4-pack-quantized", "float-quantized"),
    *("mxfp8-quantized", "int-quantized", "naive-quantized", "mixed-precision"),
)
_SCATTERING_ORDERS = ("group", "dynamic", True)
_STRATEGIES = ("group", "channel", "tensor_group", "block", "tensor")


class CompressedTensors(Fp8):
    name = "compressed-tensors"
    quantized_suffixes = ("weight_packed", *Fp8.quantized_suffixes)
    suffixes = (
        *quantized_suffixes,
        *("weight_zero_point", "weight_global_scale", "weight_shape", "weight_g_idx"),
        *("weight", "bias"),
    )

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        if settings.get("transform_config"):
            raise self._make_unsupported_error("rotations (transform_config)")
        sparsity = get_section(settings, "sparsity_config").get("format", "dense")
        self._check_setting("the sparsity format", sparsity, ("dense",))
        self.integer_schemes: list[Settings] = []
        for group in get_subsections(settings, "config_groups"):
            if weights := get_section(group, "weights"):
                self._add_scheme(group.get("format") or settings.get("format"), weights)
        self.has_ambiguous_shapes = len(set(map(_get_bits, self.integer_schemes))) > 1

    def _add_scheme(self, format: str | None, weights: Settings) -> None:
        self._check_setting("format", format, _FORMATS)
        self._check_setting("strategy", weights.get("strategy") or "group", _STRATEGIES)
        if weights.get("type") != "float":
            self._check_setting("num_bits", _get_bits(weights), (1, 2, 3, 4, 5, 6, 8))
            self.integer_schemes.append(weights)
        elif (group_size := get_setting(weights, "group_size", 0)) > 0:
            self._add_block_shape("group_size", [1, group_size])
        self._add_block_shape("block_structure", weights.get("block_structure"))

    def _convert_packed(self, tensors: Tensors, input_dims: int | None) -> Projection:
        if "weight" in tensors:
            return self._convert_bytes(tensors)
        codes = pop_tensor(tensors, "weight_packed", (*WORD_DTYPES, "uint8"))
        if codes.dtype != np.uint8:
            return self._convert_integers(tensors, view_as_words(codes), input_dims)
        tensors.pop("weight_shape", None)  # Redundant, since FP4 rows have no padding.
        if "weight_global_scale" in tensors:
            divisor = pop_global_scales(tensors, "weight_global_scale", codes)
            return build_fp4_projection(
                tensors, codes, "weight_scale", "nvfp4", GLOBAL_SCALE_DIVISOR / divisor
            )
        return build_fp4_projection(tensors, codes, "weight_scale", "mxfp4")

    def _convert_bytes(self, tensors: Tensors) -> Projection:
        """Flipping the sign bit adds 128 to a signed code or zero point."""
        codes = pop_tensor(tensors, "weight", ("int8",)).view(np.uint8) ^ 0x80
        scales = pop_tensor(tensors, "weight_scale", FLOATS)
        grouping, is_asymmetric = _match_scheme(
            tensors, self.integer_schemes, codes.shape[-1], scales
        )
        zeros = None
        if is_asymmetric or "weight_zero_point" in tensors:
            zeros = pop_tensor(tensors, "weight_zero_point", ("int8",)).view(np.uint8) ^ 0x80
        return build_affine_projection(tensors, view_as_words(codes), scales, zeros, 8, grouping)

    def _convert_integers(
        self, tensors: Tensors, words: np.ndarray, input_dims: int | None
    ) -> Projection:
        scales, word_count = pop_tensor(tensors, "weight_scale", FLOATS), words.shape[-1]
        if "weight_shape" in tensors:
            shape = pop_tensor(tensors, "weight_shape", INDEX_DTYPES, min_ndim=1)
            input_dims = int(shape.flat[-1]) if self.reads_values else input_dims
        if input_dims is None and "weight_g_idx" in tensors:
            input_dims = tensors["weight_g_idx"].size // words[..., 0, 0].size
        candidates: dict[tuple[int, int], list[Settings]] = {}
        for scheme in self.integer_schemes:
            bits = _get_bits(scheme)
            columns = word_count * 32 // bits if input_dims is None else input_dims
            zero_word_count = -(-words.shape[-2] * bits // 32)
            if "weight_zero_point" in tensors and tensors["weight_zero_point"].shape[-2:-1] != (
                zero_word_count,
            ):
                continue
            if -(-columns * bits // 32) == word_count and (
                Grouping.from_rule(scheme, columns, -1).count == scales.shape[-1]
            ):
                candidates.setdefault((bits, columns), []).append(scheme)
        if not candidates or (len(candidates) > 1 and self.reads_values):
            raise ValueError(
                f"{'more than one' if candidates else 'no'} scheme in config_groups stores rows of "
                f"{input_dims or 'its'} weights as {word_count} unpadded words with "
                f"{scales.shape[-1]} scales."
            )
        # From headers alone, any candidate will do. A symmetric one needs the fewest tensors.
        (bits, columns), schemes = min(candidates.items(), key=lambda item: _is_asymmetric(item[1]))
        grouping, is_asymmetric = _match_scheme(tensors, schemes, columns, scales)
        zeros = None
        if is_asymmetric or "weight_zero_point" in tensors:
            packed_zeros = pop_tensor(tensors, "weight_zero_point", WORD_DTYPES).mT
            zeros = unpack_codes(packed_zeros, bits)[..., : words.shape[-2]].mT
        return build_affine_projection(tensors, words, scales, zeros, bits, grouping)


def _get_bits(scheme: Settings) -> int:
    return get_setting(scheme, "num_bits", 8)


def _is_asymmetric(schemes: list[Settings]) -> bool:
    return all(scheme.get("symmetric") is False for scheme in schemes)


def _match_scheme(
    tensors: Tensors, schemes: list[Settings], input_dims: int, scales: np.ndarray
) -> tuple[Grouping, bool]:
    """Returns the layer's groups, and whether it must have zero points."""
    groupings = [Grouping.from_rule(scheme, input_dims, -1) for scheme in schemes]
    if (grouping := select_grouping(groupings, scales.shape[-1])) is None:
        raise ValueError(
            f"no scheme in config_groups has {scales.shape[-1]} scales for rows of {input_dims}."
        )
    matches = [scheme for scheme, g in zip(schemes, groupings, strict=True) if g == grouping]
    if "weight_g_idx" in tensors or all(s.get("actorder") in _SCATTERING_ORDERS for s in matches):
        grouping = grouping.scatter(pop_tensor(tensors, "weight_g_idx", INDEX_DTYPES, 1))
    return grouping, _is_asymmetric(matches)
