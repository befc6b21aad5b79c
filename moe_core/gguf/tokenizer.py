"""Translates a GGUF vocabulary into the files of a transformers tokenizer.

The converters of transformers 5.17 ignore `tokenizer.ggml.pre`, and so split text wrongly.
"""

import json
from typing import Any

from moe_core.checkpoint.errors import CheckpointError
from moe_core.gguf.config import Metadata

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4
_SPACE = "\u2581"

_CONTRACTION = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_PREFIX, _WHITESPACE = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


def _create_pattern(letters: str, digits: str) -> str:
    punctuation = rf" ?[^\s{letters}\p{{N}}]+[\r\n]*"
    return rf"{_CONTRACTION}|{_PREFIX}[{letters}]+|\p{{N}}{digits}|{punctuation}|{_WHITESPACE}"


_SPLIT_PATTERNS = {
    **dict.fromkeys(("gpt-2", "olmo")),  # ByteLevel has GPT-2's pattern.
    "refact": r"\p{N}",  # Followed by GPT-2's.
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), _create_pattern(r"\p{L}", "")),
    "qwen35": _create_pattern(r"\p{L}\p{M}", ""),
    **dict.fromkeys(("glm4", "llama-bpe", "dbrx"), _create_pattern(r"\p{L}", "{1,3}")),
    "gpt-4o": (
        rf"{_PREFIX}{_UPPER}*{_LOWER}+{_CONTRACTION}?|{_PREFIX}{_UPPER}+{_LOWER}*{_CONTRACTION}?"
        rf"|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_WHITESPACE}"
    ),
}
# GGUF has keys for at most three end tokens, so llama.cpp also recognizes them by their text.
_END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|return|>", "<|call|>")


def _get_token(metadata: Metadata, role: str) -> tuple[int, str] | None:
    tokens, key = metadata.get_list("tokenizer.ggml.tokens", str), f"tokenizer.ggml.{role}_token_id"
    if (token_id := metadata.get(key, int, None)) is None:
        return None
    if token_id >= len(tokens):
        raise CheckpointError(metadata.path, f"has {key} {token_id}, but {len(tokens)} tokens")
    return token_id, tokens[token_id]


def get_stop_token_ids(metadata: Metadata) -> list[int]:
    tokens = metadata.get_list("tokenizer.ggml.tokens", str)
    declared = [token[0] for role in ("eos", "eot", "eom") if (token := _get_token(metadata, role))]
    return list(dict.fromkeys(declared + [tokens.index(t) for t in _END_TOKENS if t in tokens]))


def create_tokenizer_files(metadata: Metadata) -> dict[str, str]:
    """Returns the text of each file, by name."""
    tokens = metadata.get_list("tokenizer.ggml.tokens", str)
    types = metadata.get_list("tokenizer.ggml.token_type", int, [_NORMAL] * len(tokens))
    vocabulary = {token: index for index, token in enumerate(tokens)}
    if len(types) != len(tokens):
        raise CheckpointError(metadata.path, f"has {len(tokens)} tokens but {len(types)} types")
    is_sentencepiece = metadata.get_choice("tokenizer.ggml.model", ("gpt2", "llama")) == "llama"
    tokenizer = (_describe_sentencepiece if is_sentencepiece else _describe_byte_level)(metadata)
    tokenizer["model"] |= {"type": "BPE", "vocab": vocabulary}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    tokenizer["added_tokens"] = [
        {"id": index, "content": tokens[index], "special": token_type != _USER_DEFINED, **flags}
        for index, token_type in enumerate(types)
        if token_type in (_UNKNOWN, _CONTROL, _USER_DEFINED)
    ]
    template: list[Any] = [{"Sequence": {"id": "A", "type_id": 0}}]
    added = {}
    for role, position, default in (("bos", 0, is_sentencepiece), ("eos", 2, False)):
        token = _get_token(metadata, role)
        if token and metadata.get(f"tokenizer.ggml.add_{role}_token", bool, default):
            template.insert(position, {"SpecialToken": {"id": token[1], "type_id": 0}})
            added[token[1]] = {"id": token[1], "ids": [token[0]], "tokens": [token[1]]}
    pair = [*template, {"Sequence": {"id": "B", "type_id": 1}}]
    processor = {"single": template, "pair": pair, "special_tokens": added}
    tokenizer["post_processor"] = {"type": "TemplateProcessing", **processor}

    config = {"tokenizer_class": "TokenizersBackend", "clean_up_tokenization_spaces": False}
    for name, role in {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}.items():
        if token := _get_token(metadata, role):
            config[f"{name}_token"] = token[1]
    files = {"tokenizer.json": json.dumps(tokenizer), "tokenizer_config.json": json.dumps(config)}
    if chat_template := metadata.get("tokenizer.chat_template", str, None):
        files["chat_template.jinja"] = chat_template
    return files


def _describe_byte_level(metadata: Metadata) -> dict[str, Any]:
    name = metadata.get_choice("tokenizer.ggml.pre", _SPLIT_PATTERNS)
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    steps = [byte_level | {"use_regex": name in ("gpt-2", "olmo", "refact")}]
    if pattern := _SPLIT_PATTERNS[name]:
        split = {"pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        steps.insert(0, {"type": "Split", **split})
    return {
        "normalizer": {"type": "NFC"} if "qwen" in name or name == "olmo" else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "decoder": byte_level,
        "model": {
            "merges": [m.split(" ", 1) for m in metadata.get_list("tokenizer.ggml.merges", str)],
            "ignore_merges": name in ("glm4", "llama-bpe", "gpt-4o"),
        },
    }


def _describe_sentencepiece(metadata: Metadata) -> dict[str, Any]:
    """SentencePiece merges the adjacent pair whose concatenation has the highest score."""
    tokens = metadata.get_list("tokenizer.ggml.tokens", str)
    scores = dict(zip(tokens, metadata.get_list("tokenizer.ggml.scores", float), strict=False))
    merges = [
        (token[:length], token[length:])
        for token in sorted(scores, key=lambda token: -scores[token])
        for length in range(1, min(len(token), 512))
        if token[:length] in scores and token[length:] in scores
    ]
    normalizers = [{"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}]
    decoders: list[Any] = [{"type": "Replace", "pattern": {"String": _SPACE}, "content": " "}]
    decoders += [{"type": "ByteFallback"}, {"type": "Fuse"}]
    if metadata.get("tokenizer.ggml.add_space_prefix", bool, True):
        normalizers.insert(0, {"type": "Prepend", "prepend": _SPACE})
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": {"merges": merges, "byte_fallback": True},
    }
