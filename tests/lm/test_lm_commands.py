"""`mlx-moe generate`, `chat`, `serve` and `verify`, on tiny checkpoints."""

import io
import pkgutil
import re
from unittest import mock

import mlx.core as mx
import pytest
from mlx_lm import generate
from support.real_layer import MODEL
from support.servers import run_server
from support.tiny_mlx_models import make_tiny_model, save_tiny_model
from support.tiny_settings import EXPERTS, HIDDEN

import mlx_moe
from mlx_moe import cli
from mlx_moe.lm.verify import compare_with_upstream
from mlx_moe.ops import layers
from mlx_moe.ops import moe as ops

PROMPT, MEMORY, CACHE_SUMMARY_PATTERN = "w1 w2", "1MB", "hits"


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    return str(save_tiny_model(tmp_path_factory.mktemp("model"), "qwen3_moe"))


@pytest.fixture(scope="module")
def quantized_directory(tmp_path_factory):
    """The same model, saved at 2 bits."""
    return str(
        save_tiny_model(tmp_path_factory.mktemp("stored"), "qwen3_moe", quantization={"bits": 2})
    )


@pytest.fixture(scope="module")
def dense_directory(tmp_path_factory):
    return str(save_tiny_model(tmp_path_factory.mktemp("dense"), "qwen3"))


@pytest.fixture(scope="module")
def expected_text(model_directory):
    """The completion at 2 bits, which differs from that of the unquantized model."""
    unquantized, quantized = (
        generate(*mlx_moe.load(model_directory, bits=bits), PROMPT, max_tokens=5)
        for bits in (None, 2)
    )
    assert unquantized != quantized
    return quantized


def test_generate_accepts_upstream_flags(model_directory, dense_directory, expected_text, capsys):
    flags = ["generate", "--model", model_directory, "--prompt", PROMPT, "--max-tokens", "5"]
    for draft_flags in ([], ["--draft-model", model_directory], ["--draft-model", dense_directory]):
        cli.main([*flags, "--bits", "2", "--verbose", "False", *draft_flags])
        assert capsys.readouterr().out == expected_text + "\n"
    cli.main(flags)
    output = capsys.readouterr()
    assert "tokens-per-sec" in output.out
    assert not re.search(CACHE_SUMMARY_PATTERN, output.err)


@pytest.mark.parametrize("command", ["generate", "chat", "serve"])
def test_memory_streams_the_experts(
    command, quantized_directory, expected_text, capsys, monkeypatch
):
    flags = ["--model", quantized_directory, "--memory", MEMORY, "--max-tokens", "5"]
    if command == "serve":
        with run_server(*flags) as server:
            print(server.complete_text())
    else:
        monkeypatch.setattr("sys.stdin", io.StringIO(PROMPT))
        cli.main([command, *flags, *(["--prompt", "-"] if command == "generate" else [])])
    output = capsys.readouterr()
    assert expected_text in output.out
    assert len(re.findall(CACHE_SUMMARY_PATTERN, output.err)) == 1


def test_ctrl_c_still_prints_the_summary(quantized_directory, capsys, monkeypatch):
    monkeypatch.setattr("builtins.input", mock.Mock(side_effect=[PROMPT, KeyboardInterrupt]))
    with pytest.raises(SystemExit) as exit:
        cli.main(["chat", "--model", quantized_directory, "--memory", MEMORY, "--max-tokens", "5"])
    assert exit.value.code == 130
    assert re.search(CACHE_SUMMARY_PATTERN, capsys.readouterr().err)


@pytest.mark.parametrize("final_input", ["q\n", ""], ids=["quit", "end of input"])
def test_chat(model_directory, expected_text, capsys, monkeypatch, final_input):
    monkeypatch.setattr("sys.stdin", io.StringIO(f"{PROMPT}\n{final_input}"))
    cli.main(["chat", "--model", model_directory, "--bits", "2", "--max-tokens", "5"])
    assert expected_text in capsys.readouterr().out


@pytest.mark.parametrize("command", [["generate"], ["chat"], ["serve", "--port", "0"], ["verify"]])
def test_invalid_input_gives_a_one_line_error(
    command, model_directory, dense_directory, tmp_path, capsys
):
    invalid_flags = {
        "bits must be": ["--model", model_directory, "--bits", "8", "--mode", "mxfp4"],
        "config.json": ["--model", str(tmp_path)],
    }
    if command == ["verify"]:
        invalid_flags["dense"] = ["--model", dense_directory]
    else:
        invalid_flags["lots"] = ["--model", model_directory, "--memory", "lots"]
    for cause, flags in invalid_flags.items():
        with pytest.raises(SystemExit, match=rf"^mlx-moe: .*{cause}.*\Z"):
            cli.main([*command, *flags])
        assert "Traceback" not in capsys.readouterr().err


@pytest.mark.parametrize("command", ["generate", "chat", "serve", "verify"])
def test_model_flag_is_required(command, capsys):
    with pytest.raises(SystemExit):
        cli.main([command])
    assert re.search(f"mlx-moe {command}: error: .*--model", capsys.readouterr().err)


@pytest.mark.parametrize("command", ["generate", "chat", "serve", "verify"])
def test_help_describes_the_command(command, capsys):
    with pytest.raises(SystemExit):
        cli.main([command, "--help"])
    help_text = " ".join(capsys.readouterr().out.split())
    assert help_text.startswith(f"usage: mlx-moe {command} ")
    assert "fused MoE kernels" in help_text
    assert "affine,fp8,mxfp4,mxfp8,nvfp4" in help_text
    assert "--bits {1,2,3,4,5,6,8}" in help_text
    assert not re.search(r"Llama|--pipeline|default: \*", help_text)


@pytest.mark.parametrize(
    ("command", "attribute"),
    [
        ("generate", "mlx_lm.generate:load"),
        ("chat", "mlx_lm.chat:sharded_load"),
        ("serve", "mlx_lm.server:run"),
        ("serve", "mlx_lm.server:ResponseGenerator._next_request"),
        ("serve", "mlx_lm.server:ResponseGenerator._serve_single"),
    ],
)
def test_missing_upstream_attribute_fails_at_startup(
    command, attribute, model_directory, monkeypatch
):
    module_name, path = attribute.split(":")
    owner_name, _, name = path.rpartition(".")
    monkeypatch.delattr(pkgutil.resolve_name(f"{module_name}:{owner_name}"), name)
    with pytest.raises(RuntimeError, match=name):
        cli.main([command, "--model", model_directory])


@pytest.fixture
def text_path(tmp_path, rng):
    path = tmp_path / "text.txt"
    path.write_text(" ".join(f"w{word}" for word in rng.integers(0, 64, 400)))
    return str(path)


@pytest.mark.parametrize(
    "model_type", ["qwen3_next", "gpt_oss", "deepseek_v2", "deepseek_v41", "nemotron_h", "llama4"]
)
def test_verify_passes_a_correct_model(model_type, tmp_path, text_path, capsys):
    model = str(save_tiny_model(tmp_path / "model", model_type))
    cli.main(["verify", "--model", model, "--bits", "4", "--text", text_path, "--tokens", "12"])
    report = capsys.readouterr().out
    assert re.search(r"Worst error of [24] layers: \d.\de-0[5-8] in .*layers", report)
    assert "Top-1 agreement: 100.0% of 12 tokens" in report
    assert report.endswith("Passed.\n")


def test_verify_handles_global_scales_that_upstream_does_not_support():
    model = make_tiny_model("qwen3_moe", quantization={"mode": "nvfp4"})
    layer = model.layers[0]
    layer.self_attn.o_proj.global_scale = mx.array(9000.0)
    layer.mlp.switch_mlp.up_proj.global_scale = mx.full((EXPERTS,), 9000.0)
    with mx.stream(mx.cpu):
        mlx_moe.patch(model)
        result = compare_with_upstream(model, [range(12)])
    assert not result.failures
    assert abs(result.perplexity_increase) < 1e-4


def test_verify_rejects_a_streamed_model(quantized_directory):
    with pytest.raises(ValueError, match="needs the whole model"):
        compare_with_upstream(mlx_moe.load(quantized_directory, memory=MEMORY)[0], [range(12)])


def test_verify_stops_early_when_the_result_is_significant(model_directory, capsys):
    cli.main(["verify", "--model", model_directory])
    assert "of 128 tokens" in capsys.readouterr().out


@pytest.mark.parametrize("tokens", [1, 12], ids=["decoding", "prompts"])
def test_verify_fails_an_incorrect_layer(model_directory, text_path, tokens, monkeypatch, capsys):
    fused_moe = ops.fused_moe

    def run_with_relative_error(x, *arguments, **options):
        y = fused_moe(x, *arguments, **options)
        return y * 1.001 if x.shape[-1] == HIDDEN and x.size == tokens * HIDDEN else y

    monkeypatch.setattr(ops, "fused_moe", run_with_relative_error)
    with pytest.raises(SystemExit) as exit:
        cli.main(["verify", "--model", model_directory, "--text", text_path, "--tokens", "12"])
    assert exit.value.code == 1
    assert re.search("FAILED: model.layers.0.* outside the tolerance", capsys.readouterr().out)


def test_verify_fails_a_perplexity_increase(model_directory, text_path, monkeypatch, capsys):
    linear = layers.linear
    monkeypatch.setattr(layers, "linear", lambda x, projection: linear(x, projection) * 2)
    with mx.stream(mx.cpu), pytest.raises(SystemExit):
        cli.main(["verify", "--model", model_directory, "--bits", "4", "--text", text_path])
    assert capsys.readouterr().out.endswith("FAILED: perplexity rises by more than 1%.\n")


@pytest.mark.model
def test_granite_answers_a_question(capsys):
    question = "What is the capital of France?"
    cli.main(
        ["generate", "--model", MODEL, "--bits", "4", "--prompt", question, "--max-tokens", "12"]
    )
    assert "Paris" in capsys.readouterr().out
