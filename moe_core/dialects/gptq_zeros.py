"""Decodes the zero points of GPTQ v1, which stores `zero - 1` in a producer-specific way.

AutoGPTQ, and GPTQModel from 7.8, decrement each bit field. Earlier GPTQModel subtracts a constant
from each 32-bit word, so that a zero point of 0 borrows from the next field. At 3 bits it does so
only before 7.0, with constants that are not a decrement of each field.
"""

import re

import numpy as np

from moe_core.dialects.base import Settings, get_section, unpack_codes, view_as_words

Version = tuple[int, int, int]

_WORD_OFFSETS = {
    2: (0x55555555,),
    3: (0x24924924, 0x92492492, 0x49249249),
    4: (0x11111111,),
    8: (0x01010101,),
}
_FIRST_FIELDWISE_VERSIONS = {2: (7, 8, 0), 3: (7, 0, 0), 4: (7, 8, 0), 8: (7, 8, 0)}
_PRODUCER_TAG = re.compile(r"gptqmodel:v?(\d{1,9})\.(\d{1,9})\.(\d{1,9})([^+]*)", re.IGNORECASE)


def parse_gptqmodel_versions(settings: Settings) -> list[Version]:
    """Returns the versions of GPTQModel that, by `meta.quantizer`, may have written the tensors."""
    tags = get_section(settings, "meta").get("quantizer")
    versions = []
    for tag in tags if isinstance(tags, list) else [tags]:
        if match := _PRODUCER_TAG.match(str(tag)):
            major, minor, patch = map(int, match.groups()[:3])
            versions.append((major, minor, patch))
            if match[4]:  # A pre-release may predate the changes of its release.
                versions.append((major, minor, patch - 1))
    return versions


def may_be_ambiguous(versions: list[Version]) -> bool:
    """Whether `decode_v1_zeros` can reject zero points, at any bit width, for these producers."""
    thresholds = _FIRST_FIELDWISE_VERSIONS.values()
    return not versions or any(min(versions) < first <= max(versions) for first in thresholds)


def decode_v1_zeros(
    qzeros: np.ndarray, bits: int, versions: list[Version], count: int
) -> np.ndarray:
    """Returns each row's first `count` zero points. Raises `ValueError` if they are ambiguous."""
    is_fieldwise = {version >= _FIRST_FIELDWISE_VERSIONS[bits] for version in versions} or {True}
    zeros, *alternatives = (
        (_increment_fields if fieldwise else _increment_words)(qzeros, bits)[..., :count]
        for fieldwise in is_fieldwise
    )
    if any(np.any(zeros != alternative) for alternative in alternatives):
        raise ValueError(
            "qzeros is ambiguous: meta.quantizer matches versions of GPTQModel that encode these "
            "zero points differently. Use a gptq_v2 checkpoint."
        )
    # For a zero point of 0, AutoGPTQ also sets every higher bit of the word, which loses data.
    if not versions and not zeros.all():
        raise ValueError(
            "qzeros is ambiguous: a zero point of 0 underflowed, which may have overwritten the "
            "adjacent ones, and meta.quantizer names no version of GPTQModel. Use a gptq_v2 or "
            "symmetric checkpoint."
        )
    return zeros


def has_symmetric_zeros(qzeros: np.ndarray, bits: int, count: int) -> bool:
    """Whether each row starts with `count` middle codes, in one of the encodings of v1 and v2."""
    row = qzeros[(0,) * (qzeros.ndim - 1)]
    rows = row if np.all(qzeros == row) else qzeros  # Unpacking takes far longer than comparing.
    decoders = (_increment_fields, unpack_codes, _increment_words)
    return any(np.all(decode(rows, bits)[..., :count] == 2 ** (bits - 1)) for decode in decoders)


def _increment_fields(qzeros: np.ndarray, bits: int) -> np.ndarray:
    return (unpack_codes(qzeros, bits) + np.uint8(1)) & np.uint8(2**bits - 1)


def _increment_words(qzeros: np.ndarray, bits: int) -> np.ndarray:
    offsets = np.resize(np.array(_WORD_OFFSETS[bits], np.uint32), qzeros.shape[-1])
    return unpack_codes(view_as_words(qzeros) + offsets, bits)
