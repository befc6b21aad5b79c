"""`convert` writes the model that `load` would build, and each package loads the other's output."""

import itertools
import tracemalloc

import numpy as np
import pytest
import torch
from safetensors import safe_open
from support.files import read_files
from support.optional_mlx import HAS_MLX, import_mlx_module, mlx_moe, mx
from support.quantized_checkpoints import MODEL_WRITERS, Gptq, ModelOpt, write_quantized_checkpoint
from support.tiny_transformers import (  # noqa: F401
    TOKENS,
    compute_output,
    one_thread,
    save_checkpoint,
)
from transformers import AutoModelForCausalLM

import cuda_moe.cli
from moe_core.checkpoint.index import index_safetensors
from moe_core.integration import convert as conversion
from moe_core.io.alignment import BLOCK_BYTES

mlx_cli = import_mlx_module("mlx_moe.cli")
tiny_mlx_models = import_mlx_module("support.tiny_mlx_models")

PACKAGES = mlx_moe, cuda_moe
WRITERS = [*MODEL_WRITERS[::2], Gptq(activation_order=True), ModelOpt()]
on_both_packages = pytest.mark.parametrize("package", PACKAGES, ids=["mlx", "torch"])


def convert(package, source, *flags, name="converted"):
    flags = ("--device", "cpu", *flags) if package is cuda_moe else flags
    output_directory = source.parent / name
    cli = cuda_moe.cli if package is cuda_moe else mlx_cli
    cli.main(["convert", "--model", str(source), "--output", str(output_directory), *flags])
    return output_directory


def compute_logits(package, directory, **options):
    if package is mlx_moe:
        model, tokenizer = mlx_moe.load(directory, **options)
        logits = np.array(model(mx.array(TOKENS.tolist())))
    else:
        model, tokenizer = cuda_moe.load(directory, device="cpu", **options)
        logits = compute_output(model).numpy()
    assert tokenizer.eos_token_id is not None
    assert model.expert_store is None or not model.expert_store.converts
    return logits


def assert_loads_in_both(package, directory, expected):
    """`package` must reproduce `expected` exactly. The other sums in another order."""
    for loader in PACKAGES if HAS_MLX else [cuda_moe]:
        actual = compute_logits(loader, directory)
        np.testing.assert_allclose(actual, expected, rtol=0, atol=0 if loader is package else 2e-4)


@pytest.mark.parametrize(
    ("package", "architecture"),
    [
        *itertools.product([mlx_moe], ["granitemoe", "qwen3_next"]),
        *itertools.product([cuda_moe], ["mixtral", "gpt_oss", "qwen3_5_moe"]),
    ],
    ids=lambda value: getattr(value, "__name__", None),
)
def test_output_is_the_model_that_load_quantizes(package, architecture, tmp_path):
    source = save_checkpoint(tmp_path / "source", architecture)
    directory = convert(package, source, "--bits", "4")
    assert_loads_in_both(package, directory, expected := compute_logits(package, source, bits=4))
    np.testing.assert_array_equal(compute_logits(package, directory, memory="100kB"), expected)


@on_both_packages
def test_a_format_that_mlx_lacks_is_written(package, tmp_path):
    source = save_checkpoint(tmp_path / "source")
    directory = convert(package, source, "--mode", "fp8", "--group-size", "64")
    expected = compute_logits(package, source, mode="fp8", group_size=64)
    assert_loads_in_both(package, directory, expected)


@pytest.mark.gpu
def test_a_gpu_quantizes_as_it_does_in_load(tmp_path):
    source = save_checkpoint(tmp_path / "source")
    directory = convert(cuda_moe, source, "--device", "cuda", "--bits", "4", "--dense-bits", "8")
    models = cuda_moe.load(directory)[0], cuda_moe.load(source, bits=4, dense_bits=8)[0]
    assert torch.equal(*map(compute_output, models))


@pytest.mark.parametrize("is_tied", [False, True])
def test_dense_bits_quantizes_the_layers_that_load_does(tmp_path, is_tied, capsys):
    source = save_checkpoint(tmp_path / "source", tie_word_embeddings=is_tied)
    directory = convert(cuda_moe, source, "--bits", "4", "--dense-bits", "8")
    assert "at once" not in capsys.readouterr().err
    assert_loads_in_both(
        cuda_moe, directory, compute_logits(cuda_moe, source, bits=4, dense_bits=8)
    )
    with pytest.raises(SystemExit, match="no dense layer to quantize"):
        convert(cuda_moe, directory, "--dense-bits", "4", name="other")


@pytest.mark.filterwarnings("ignore:.*decoded to float32")
@pytest.mark.parametrize(("package", "writer"), [*zip(itertools.cycle(PACKAGES), WRITERS)])
def test_other_libraries_formats_are_converted_without_loss(package, writer, tmp_path, rng):
    source, _ = write_quantized_checkpoint(save_checkpoint(tmp_path / "source"), writer, rng)
    directory, expected = convert(package, source), compute_logits(package, source)
    np.testing.assert_array_equal(compute_logits(package, directory, memory="100kB"), expected)
    assert_loads_in_both(package, directory, expected)


@on_both_packages
@pytest.mark.parametrize(
    ("stored", "options"), [(None, {"mode": "mxfp4"}), ({"bits": 4}, {})], ids=["float", "4-bit"]
)
def test_mlx_checkpoints_keep_their_layout(package, stored, options, tmp_path):
    source = tiny_mlx_models.save_tiny_model(tmp_path / "source", "qwen3_moe", quantization=stored)
    directory = convert(package, source, *(f"--{name}={value}" for name, value in options.items()))
    assert_loads_in_both(package, directory, compute_logits(package, source, **options))


@on_both_packages
def test_an_unquantized_output_is_an_upstream_checkpoint(package, tmp_path):
    source = save_checkpoint(tmp_path / "source")
    models = map(AutoModelForCausalLM.from_pretrained, (source, convert(package, source)))
    assert torch.equal(*(compute_output(model).detach() for model in models))


def test_version_1_converts_and_version_2_names_its_loader(tmp_path):
    model, tokenizer = cuda_moe.load(save_checkpoint(tmp_path / "source"), bits=4, device="cpu")
    for part in (model, tokenizer):
        part.save_pretrained(saved := tmp_path / "saved")
    directory = convert(cuda_moe, saved)
    np.testing.assert_array_equal(compute_logits(cuda_moe, directory), compute_output(model))
    with pytest.raises(ValueError, match=r"format_version 2.* Use cuda_moe\.load"):
        AutoModelForCausalLM.from_pretrained(directory)
    with pytest.raises(SystemExit, match="under transformers' module names"):
        convert(mlx_moe, saved)


def test_one_aligned_layer_is_in_memory_at_a_time(tmp_path):
    sizes = {"hidden_size": 256, "moe_intermediate_size": 256, "num_hidden_layers": 8}
    source = save_checkpoint(tmp_path / "source", num_attention_heads=8, **sizes)
    tracemalloc.start()  # It counts NumPy's arrays, which hold all of torch's host tensors here.
    try:
        directory = convert(cuda_moe, source, "--bits", "8")
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    tensors = index_safetensors(directory)
    assert peak_bytes < sum(tensor.nbytes for tensor in tensors.values()) / 3
    assert not any(t.offset % BLOCK_BYTES for name, t in tensors.items() if ".experts." in name)
    with safe_open(tensors[name := "model.norm.weight"].file.path, "np") as file:
        assert file.get_tensor(name).shape == (256,)


@pytest.mark.parametrize(("package", "architecture"), [(mlx_moe, "mixtral"), (cuda_moe, "aria")])
def test_experts_that_cannot_be_read_by_layer_are_converted_at_once(
    package, architecture, tmp_path, capsys
):
    source = save_checkpoint(tmp_path / "source", architecture)
    if package is mlx_moe:  # MLX's header on tensors that mlx-lm has yet to stack.
        mx.eval(tensors := mx.load(path := source / "model.safetensors"))
        mx.save_safetensors(path, tensors, {"format": "mlx"})
    actual = compute_logits(package, convert(package, source, "--bits", "4"))
    np.testing.assert_array_equal(actual, compute_logits(package, source, bits=4))
    assert "Converting the whole model at once, since" in capsys.readouterr().err


@on_both_packages
def test_a_failure_leaves_the_output_unchanged(package, tmp_path, monkeypatch):
    source = save_checkpoint(tmp_path / "source")
    before = read_files(directory := convert(package, source, "--bits", "8"))
    with pytest.raises(SystemExit, match="would replace the source"):
        convert(package, directory)
    with pytest.raises(SystemExit, match="already quantized"):
        convert(package, directory, "--bits", "4", name="other")
    write = conversion._write_safetensors

    def fill_disk(path, *arguments):
        write(path, *arguments)
        if "00002" in path.name:
            raise OSError("No space left on device")

    monkeypatch.setattr(conversion, "_write_safetensors", fill_disk)
    with pytest.raises(SystemExit, match="No space left"):
        convert(package, source, "--bits", "4")
    assert read_files(directory) == before
    assert sorted(path.name for path in tmp_path.iterdir()) == ["converted", "source"]
