"""Loads the one model that the server serves, and measures the limits of its requests."""

import argparse
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlx_lm import server, stream_generate

from mlx_moe.lm.commands import ModelLoader
from mlx_moe.lm.compat import download_checkpoint
from moe_core.checkpoint.download import find_gguf_file, resolve_checkpoint_directory
from moe_core.checkpoint.index import File, index_safetensors

DEFAULT_MODEL_NAME = "default_model"
"""mlx-lm's name for `--model` with `--adapter-path`, and for `--draft-model`."""

DEFAULT_CONTEXT_LENGTH = 32768
_CONTEXT_LENGTH_KEYS = (
    *("max_position_embeddings", "n_positions", "n_ctx", "max_seq_len", "seq_length"),
    "model_max_length",
)


@dataclass(frozen=True, eq=False)
class ModelInfo:
    """What HTTP threads use of one load of the model. It holds no weights."""

    tokenizer: Any
    vocabulary_size: int
    context_length: int
    streamed_files: frozenset[File]

    def check_files(self) -> None:
        """Raises OSError if a file from which experts are streamed is missing or has changed."""
        for file in self.streamed_files:
            file.check_unchanged(file.path.stat())


class ModelProvider(server.ModelProvider):
    """Only the generation thread may call its methods: MLX streams belong to one thread."""

    def __init__(self, cli_args: argparse.Namespace, loader: ModelLoader) -> None:
        super().__init__(cli_args)
        self._loader = loader

    def reload(self) -> ModelInfo:
        self.reset()
        self.load_default()
        context_length = self.cli_args.context_length or get_context_length(self._loader.config)
        # An embedding matrix may be padded with rows that the tokenizer cannot decode.
        token_count = max(self.tokenizer.get_vocab().values()) + 1
        vocabulary_size = min(token_count, self.probe_generation())
        return ModelInfo(self.tokenizer, vocabulary_size, context_length, self._list_files())

    def probe_generation(self) -> int:
        """Generates one token, and returns how many token ids the model and its draft accept."""
        models = [(self.model, self.draft_model)]
        if self.draft_model is not None:
            models.append((self.draft_model, None))
        return min(
            response.logprobs.size
            for model, draft_model in models
            for response in stream_generate(
                model, self.tokenizer, [0], 1, draft_model, sampler=_sample_token_zero
            )
        )

    def _list_files(self) -> frozenset[File]:
        if self.model.expert_store is None:
            return frozenset()
        source, name = self.cli_args.model, self.cli_args.gguf_file
        path = find_gguf_file(source, None, name) if name else source
        directory = resolve_checkpoint_directory(path, None, download_checkpoint)
        return frozenset(tensor.file for tensor in index_safetensors(directory).values())


def _sample_token_zero(logprobs: Any) -> Any:
    """Token 0, which every tokenizer can decode. It depends on `logprobs` to evaluate them."""
    return logprobs.argmax(axis=-1) * 0


def get_accepted_names(path_or_repository: str | None) -> set[str]:
    """The values of a request field that refer to the value of a command-line flag."""
    if path_or_repository is None:
        return set()
    path = Path(path_or_repository).expanduser()
    return {path_or_repository, str(path), *([str(path.resolve())] if path.exists() else [])}


def get_context_length(config: dict[str, Any]) -> int:
    settings = config | (config.get("text_config") or {})
    lengths = [settings.get(key) for key in _CONTEXT_LENGTH_KEYS]
    length = next(filter(None, lengths), DEFAULT_CONTEXT_LENGTH)
    # YaRN is often enabled without raising max_position_embeddings.
    scaling = settings.get("rope_scaling") or settings.get("rope_parameters") or {}
    if scaling.get("rope_type", scaling.get("type")) == "yarn":
        original_length = scaling.get("original_max_position_embeddings") or 0
        length = max(length, original_length * (scaling.get("factor") or 1))
    return int(length)
