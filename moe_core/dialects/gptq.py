"""GPTQ, whose layers may each have their own bits, group size and symmetry."""

from collections.abc import Sequence

import numpy as np

from moe_core.arrays import FLOATS, check_shape
from moe_core.checkpoint.index import Tensor
from moe_core.dialects.base import (
    ReadTensors,
    Settings,
    Tensors,
    get_setting,
    pop_tensor,
    unpack_codes,
    view_as_words,
)
from moe_core.dialects.gptq_zeros import (
    decode_v1_zeros,
    has_symmetric_zeros,
    may_be_ambiguous,
    parse_gptqmodel_versions,
)
from moe_core.dialects.integers import (
    INDEX_DTYPES,
    WORD_DTYPES,
    Grouping,
    IntegerDialect,
    build_affine_projection,
)
from moe_core.reference import Projection

_BIT_WIDTHS = (2, 3, 4, 8)


class Gptq(IntegerDialect):
    name = "gptq"
    suffixes = (*IntegerDialect.suffixes, "g_idx")

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.version = settings.get("checkpoint_format") or settings.get("format") or "gptq"
        self._check_setting("checkpoint_format", self.version, ("gptq", "gptq_v2"))
        self.producer_versions = parse_gptqmodel_versions(settings)
        self.symmetries = {bool(rule.get("sym")) for rule in self.rules}
        self.has_activation_order = any(
            rule.get("desc_act") and not rule.get("static_groups") for rule in self.rules
        )

    def _convert_packed(self, tensors: Tensors, input_dims: int | None) -> Projection:
        codes = pop_tensor(tensors, "qweight", WORD_DTYPES)
        scales = pop_tensor(tensors, "scales", FLOATS)
        qzeros = pop_tensor(tensors, "qzeros", WORD_DTYPES, may_be_empty=True)
        indices = pop_tensor(tensors, "g_idx", INDEX_DTYPES, 1) if "g_idx" in tensors else None
        input_dims = input_dims if indices is None else indices.shape[-1]
        bits = self._find_bit_width(codes.shape, qzeros.shape, scales.shape[-2], input_dims)
        if indices is None or input_dims is None:
            input_dims = codes.shape[-2] * 32 // bits
        grouping = self._find_grouping(indices, input_dims, scales.shape[-2])
        zeros = self._decode_zeros(qzeros, bits, scales.shape)
        words = view_as_words(np.ascontiguousarray(codes.mT))
        return build_affine_projection(tensors, words, scales.mT, zeros, bits, grouping)

    def check_values(
        self, experts: Sequence[dict[str, Tensor]], read_tensors: ReadTensors, layer: str
    ) -> None:
        def read_stack(suffix: str) -> np.ndarray:
            arrays = read_tensors({str(i): tensors[suffix] for i, tensors in enumerate(experts)})
            return np.stack(list(arrays.values()))

        shapes = {suffix: tensor.shape for suffix, tensor in experts[0].items()}
        if "qweight" not in shapes:
            return
        group_count, input_dims = shapes["scales"][0], shapes.get("g_idx", [None])[-1]
        with self._add_error_context(layer):
            bits = self._find_bit_width(
                shapes["qweight"], shapes["qzeros"], group_count, input_dims
            )
            is_ambiguous = self.version == "gptq" and may_be_ambiguous(self.producer_versions)
            if is_ambiguous or False not in self.symmetries:
                self._decode_zeros(read_stack("qzeros"), bits, (len(experts), *shapes["scales"]))
            if input_dims is not None:
                self._find_grouping(read_stack("g_idx"), input_dims, group_count)

    def _find_bit_width(
        self,
        qweight_shape: tuple[int, ...],
        qzeros_shape: tuple[int, ...],
        group_count: int,
        input_dims: int | None,
    ) -> int:
        """The shapes decide, except in a layer with too few outputs to fill a word of `qzeros`."""
        word_count, outputs = qweight_shape[-2:]
        widths = {b for b in _BIT_WIDTHS if abs(qzeros_shape[-1] * 32 - outputs * b) < 32}
        if len(widths) > 1 and input_dims is not None:
            widths = {bits for bits in widths if -(-input_dims * bits // 32) == word_count}
        elif len(widths) > 1:
            widths = {
                bits
                for rule in self.rules
                if (bits := get_setting(rule, "bits", 4)) in widths
                and group_count == Grouping.from_rule(rule, word_count * 32 // bits).count
            }
        if len(widths) != 1:
            raise ValueError(f"qzeros {qzeros_shape} does not match qweight {qweight_shape}.")
        return widths.pop()

    def _find_grouping(
        self, indices: np.ndarray | None, input_dims: int, group_count: int
    ) -> Grouping:
        grouping = self._match_grouping(input_dims, group_count)
        if indices is None:
            if self.has_activation_order and group_count > 1:
                raise ValueError("desc_act is true, but it has no g_idx tensor.")
            return grouping
        if grouping.count != group_count:  # `g_idx` proves a size that config.json omits.
            grouping = Grouping(input_dims, max(1, input_dims // group_count))
        if self.has_activation_order and group_count > 1:
            return grouping.scatter(indices)
        if self.reads_values and np.any(indices != grouping.indices):
            raise ValueError(
                f"g_idx does not hold consecutive groups of {grouping.size}, but config.json does "
                "not declare activation order (desc_act)."
            )
        return grouping

    def _decode_zeros(
        self, qzeros: np.ndarray, bits: int, scales_shape: tuple[int, ...]
    ) -> np.ndarray | None:
        """Returns the `[outputs, groups]` zero points, or None if all layers are symmetric."""
        *groups_shape, outputs = scales_shape
        check_shape(
            "checkpoint", "qzeros", qzeros, (*groups_shape, qzeros.shape[-1]), "like scales"
        )
        if not self.reads_values or (
            True in self.symmetries and has_symmetric_zeros(qzeros, bits, outputs)
        ):
            middle = np.broadcast_to(np.uint8(2 ** (bits - 1)), scales_shape).mT
            return middle if False in self.symmetries else None
        if False not in self.symmetries:
            raise ValueError(f"sym is true, but qzeros is not {2 ** (bits - 1)} throughout.")
        if self.version == "gptq_v2":
            return unpack_codes(qzeros, bits)[..., :outputs].mT
        return decode_v1_zeros(qzeros, bits, self.producer_versions, outputs).mT
