"""GGUF files of each architecture against transformers' model with the same weights."""

import numpy as np
import pytest
from support.gguf_files import ARCHITECTURES, compute_logits, create_model, write_gguf
from support.optional_mlx import import_mlx_module, mlx_moe, mx
from support.tiny_transformers import one_thread  # noqa: F401

import cuda_moe

pytestmark = pytest.mark.filterwarnings(r"error:.*\s+Skipped")  # Every module is replaced.

TOKENS = list(range(3, 23))  # More than the sliding window.
TYPE_NAMES = {
    "qwen3_moe": ["q4_k", "q6_k", "q5_k"],
    "qwen3_next": ["q4_k", "q8_0", "q3_k"],
    "qwen3_5_moe": ["q2_k", "q6_k", "iq4_xs"],
    "gpt_oss": ["mxfp4", "q8_0"],
    "mixtral": ["q4_0", "q5_0", "q4_1", "q5_1"],
    "glm4_moe": ["iq4_nl", "q4_k", "f32", "q4_0", "q3_k"],
    "olmoe": ["f32"],
    "granitemoe": ["q6_k", "q4_k"],
}


@pytest.fixture(scope="module", params=ARCHITECTURES)
def source(request, tmp_path_factory):
    rng, path = np.random.default_rng(0), tmp_path_factory.mktemp("gguf") / "model.gguf"
    model, metadata, tensors = create_model(rng, request.param, TYPE_NAMES[request.param])
    return write_gguf(path, metadata, tensors), compute_logits(model, TOKENS)


def assert_logits_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4 * np.abs(expected).max())


def check_tokenizer(tokenizer):
    message = {"role": "user", "content": "aba"}
    assert tokenizer.apply_chat_template([message], return_dict=False) == [2, 0, 3]


def test_cuda_moe(source):
    path, expected = source
    model, tokenizer = cuda_moe.load(path, device="cpu")
    assert_logits_close(resident := compute_logits(model, TOKENS), expected)
    check_tokenizer(tokenizer)
    assert model.generation_config.eos_token_id == [63, 3]
    model, _ = cuda_moe.load(path.parent, gguf_file=path.name, device="cpu", memory="4MB")
    assert model.expert_store is not None
    assert_logits_close(compute_logits(model, TOKENS), resident)


@pytest.mark.mlx
def test_mlx_moe(source):
    path, expected = source
    with mx.stream(mx.cpu):
        model, tokenizer = mlx_moe.load(path)
        assert_logits_close(resident := np.array(model(mx.array([TOKENS]))[0]), expected)
        check_tokenizer(tokenizer)
        assert tokenizer.eos_token_ids == {3, 63}
        model, _ = mlx_moe.load(path.parent, gguf_file=path.name, memory="4MB")
        assert model.expert_store is not None
        assert_logits_close(np.array(model(mx.array([TOKENS]))[0]), resident)


@pytest.mark.mlx
@pytest.mark.parametrize("source", ["glm4_moe"], indirect=True)
def test_saved_and_converted_models_load_again(source, tmp_path):
    path, expected = source
    flags = ["--model", str(path.parent), "--gguf-file", path.name, "--output"]
    import_mlx_module("mlx_moe.cli").main(["convert", *flags, str(tmp_path / "converted")])
    cuda_moe.load(path, device="cpu")[0].save_pretrained(tmp_path / "saved")
    for name in ("converted", "saved"):
        model, _ = cuda_moe.load(tmp_path / name, device="cpu")
        assert_logits_close(compute_logits(model, TOKENS), expected)
    with mx.stream(mx.cpu):
        model, tokenizer, config = mlx_moe.load(tmp_path / "converted", return_config=True)
        import_mlx_module("mlx_lm.utils").save(
            tmp_path / "mlx", tmp_path / "converted", model, tokenizer, config
        )
        model, tokenizer = mlx_moe.load(tmp_path / "mlx")
        assert_logits_close(np.array(model(mx.array([TOKENS]))[0]), expected)
        check_tokenizer(tokenizer)
