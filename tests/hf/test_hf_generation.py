"""`cuda_moe.hf.generate` and `cuda-moe chat` give the tokens of transformers' loop."""

import io
import logging

import pytest
import torch
from support.backends import ALL_TORCH, needs_gpu, on_backends
from support.hf_helpers import run_command
from support.tiny_transformers import (  # noqa: F401
    FUSED_FAMILIES,
    make_family_model,
    make_tiny_model,
    one_thread,
    save_checkpoint,
)
from transformers import AutoModelForCausalLM

import cuda_moe
from cuda_moe.hf import compiled, decoding, generate
from cuda_moe.hf.modules.fused import FusedModel

PROMPT = torch.tensor([[1, 5, 9]])
PROMPTS = [[4, 8, 15, 16, 23, 42, 7], [3], [1, 5, 9]]


class Streamer(list):
    def put(self, tokens):
        self.extend(tokens.flatten().tolist())

    def end(self):
        self.append("end")


def assert_matches_upstream(model, max_tokens=12, temperature=0.0, **options):
    prompt, actual_stream, expected_stream = PROMPT.to(model.device), Streamer(), Streamer()
    torch.manual_seed(0)
    arguments = compiled.create_generate_options(prompt, max_tokens, temperature, expected_stream)
    expected = model.generate(prompt, **arguments, **options)
    torch.manual_seed(0)
    actual = generate(model, prompt, max_tokens, temperature, actual_stream, **options)
    assert torch.equal(actual, expected) and not actual.is_inference()
    assert actual_stream == expected_stream
    return expected[0].tolist()


def create_patched_model(architecture="qwen3_moe", device="cpu", **overrides):
    model = make_family_model(architecture, **overrides).to(device)
    cuda_moe.patch(model)
    model.generation_config.eos_token_id = None
    return model


def generate_upstream(model, tokens, max_tokens, **options):
    prompt = torch.tensor([tokens])
    arguments = compiled.create_generate_options(prompt, max_tokens, 0, None)
    return model.generate(prompt, **arguments | {"eos_token_id": None} | options)[0].tolist()


@pytest.fixture
def prompt_chunks(monkeypatch):
    """Each row's position, and the length, of each chunk of prompts that runs."""
    chunks, run_tokens = [], FusedModel.run_tokens

    def record_chunk(model, tokens, states, positions):
        chunks.append((*positions, tokens.shape[1]))
        return run_tokens(model, tokens, states, positions)

    monkeypatch.setattr(FusedModel, "run_tokens", record_chunk)
    return chunks


@on_backends(ALL_TORCH)
@pytest.mark.parametrize("architecture", FUSED_FAMILIES)
def test_unequal_prompts_match_upstream(backend, architecture, prompt_chunks, monkeypatch):
    monkeypatch.setattr(decoding, "PROMPT_CHUNK_TOKENS", 4)
    monkeypatch.setattr(decoding, "_MAX_PADDED_TOKENS", 14)
    model, upstream = (
        create_patched_model(architecture, backend.device),
        make_family_model(architecture),
    )
    stop_id = generate_upstream(upstream, PROMPTS[0], 3)[-1]
    expected = [generate_upstream(upstream, p, 6, eos_token_id=stop_id) for p in PROMPTS]
    prompt_chunks.clear()
    assert [row.tolist() for row in generate(model, PROMPTS, 6, eos_token_id=stop_id)] == expected
    assert prompt_chunks == [(0, -6, 4), (4, -2, 3), (0, 3)]
    assert generate(model, PROMPTS[2:], 6, eos_token_id=stop_id)[0].tolist() == expected[2]


def test_a_padded_tensor_gives_the_result_of_model_generate():
    model, prompt = create_patched_model(), torch.tensor([[0, 0, 3], [1, 5, 9]])
    options = {"attention_mask": (prompt > 0).long(), "pad_token_id": 2}
    options["eos_token_id"] = int(generate(model, prompt, 2, **options)[1, -1])
    expected = model.generate(prompt, max_new_tokens=5, **options)
    assert torch.equal(generate(model, prompt, 5, **options), expected)
    assert expected[1, -1] == 2


@on_backends(ALL_TORCH)
def test_the_generation_config_and_seed_control_sampling(backend, caplog):
    caplog.set_level(logging.INFO, "cuda_moe")
    model = create_patched_model(device=backend.device)
    model.generation_config.repetition_penalty = 1.5
    greedy = assert_matches_upstream(model, 8)
    assert greedy != assert_matches_upstream(model, 8, repetition_penalty=0.2)

    def sample_sequence(seed, **options):
        torch.manual_seed(seed)
        return generate(model, PROMPT, 8, 2.0, **options)[0].tolist()

    assert sample_sequence(0) == sample_sequence(0) != sample_sequence(1)
    assert sample_sequence(0, top_p=0.0) == sample_sequence(0, min_p=1.0) == greedy
    model.generation_config.top_k = 1
    assert sample_sequence(0) == greedy
    assert not caplog.messages


@pytest.mark.parametrize("is_configured", [False, True])
def test_other_options_use_transformers(is_configured, caplog):
    caplog.set_level(logging.INFO, "cuda_moe")
    model = create_patched_model()
    options = {"suppress_tokens": assert_matches_upstream(model, 1)[3:]}
    if is_configured:
        model.generation_config.update(**options)
    tokens = assert_matches_upstream(model, 3, **{} if is_configured else options)
    assert tokens[3] not in options["suppress_tokens"]
    assert "lacks the option suppress_tokens" in caplog.text
    rows = generate(model, PROMPTS[1:], 2, num_beams=2, num_return_sequences=2)
    assert [row[:-2].tolist() for row in rows] == [PROMPTS[1]] * 2 + [PROMPTS[2]] * 2


@pytest.mark.parametrize(
    ("architecture", "overrides", "reason"),
    [
        ("olmoe", {"clip_qkv": 0.5}, "clip_qkv"),
        ("mixtral", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "'dynamic'"),
    ],
)
def test_other_settings_use_transformers(architecture, overrides, reason, caplog):
    caplog.set_level(logging.INFO, "cuda_moe")
    expected = generate_upstream(make_family_model(architecture, **overrides), PROMPTS[2], 4)
    assert (
        generate(create_patched_model(architecture, **overrides), PROMPT, 4)[0].tolist() == expected
    )
    assert reason in caplog.text


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        (PROMPT, {"max_tokens": 510}, "3 tokens plus max_tokens=510 exceeds .* length of 512"),
        (PROMPT, {"max_tokens": 0}, "max_tokens must be a positive integer"),
        (PROMPT, {"temperature": float("nan")}, "temperature must be"),
        (PROMPT, {"top_p": 1.5}, "top_p must be"),
        (PROMPT, {"repetition_penalty": 0}, "repetition_penalty must be"),
        (PROMPT, {"do_sample": True}, "do_sample is not an option"),
        (PROMPT, {"top_q": 1}, "top_q"),
        (PROMPT, {"attention_mask": PROMPT * 0}, "excludes every token"),
        (PROMPT, {"attention_mask": PROMPT.T}, r"attention_mask has shape \(3, 1\)"),
        (PROMPT[0], {}, r"in shape \(3,\)"),
        ([[1], []], {}, "non-empty"),
        ([[1], [2, 64]], {}, "Prompt 1 has token id 64"),
        (PROMPTS, {"reuse_cache": True}, "needs one prompt"),
    ],
)
def test_invalid_requests_are_rejected(prompt, options, message, shared_model):
    with pytest.raises(ValueError, match=message):
        generate(shared_model, prompt, **{"max_tokens": 2} | options)


@pytest.fixture(scope="module")
def shared_model():
    return create_patched_model()


def test_a_cache_that_does_not_fit_is_rejected_before_any_work(monkeypatch, prompt_chunks):
    model = create_patched_model()
    prompt_chunks.clear()
    monkeypatch.setattr(decoding, "get_free_memory", lambda: 20_000)
    with pytest.raises(ValueError, match=r"cache for 3 x 107 tokens needs .* has 20.* free"):
        generate(model, PROMPTS, 100)
    assert not prompt_chunks
    assert generate(model, PROMPT, 4).shape == (1, 7)


@on_backends(ALL_TORCH)
@pytest.mark.parametrize("architecture", ["gpt_oss", "qwen3_next"])
def test_reuse_cache_skips_shared_tokens(backend, architecture, prompt_chunks, monkeypatch):
    monkeypatch.setattr(decoding, "MIN_CAPACITY", 4)  # The second call then grows the cache.
    monkeypatch.setattr(decoding, "_SNAPSHOT_MARGIN", 5)
    model, upstream = (
        create_patched_model(architecture, backend.device),
        make_family_model(architecture),
    )
    first = generate_upstream(upstream, PROMPTS[0], 1)
    second = [*first, 11, 12, 13, 14]
    other_token = (generate_upstream(upstream, second, 1)[-1] + 1) % 64
    prompts = [PROMPTS[0], second, [*second, other_token, 1], [4, 8, 1]]
    starts = [0, 7, 12, 2] if architecture == "gpt_oss" else [0, 7, 7, 0]
    for index, (prompt, start) in enumerate(zip(prompts, starts, strict=True)):
        options = {"eos_token_id": first[-1]} if index == 0 else {}  # The step after it is queued.
        prompt_chunks.clear()
        [actual] = generate(model, [prompt], 4, reuse_cache=True, **options)
        assert actual.tolist() == generate_upstream(upstream, prompt, 4, **options)
        assert prompt_chunks[0][0] == start


def test_an_interrupted_call_leaves_nothing_to_reuse(prompt_chunks):
    class InterruptingStreamer(Streamer):
        def put(self, tokens):
            if tokens.ndim == 1:
                raise KeyboardInterrupt

    model = create_patched_model("qwen3_next")
    expected = generate(model, PROMPTS[:1], 2)[0]
    with pytest.raises(KeyboardInterrupt):
        generate(model, PROMPT, 3, streamer=InterruptingStreamer())
    prompt_chunks.clear()
    generate(model, expected[None], 1, reuse_cache=True)
    assert prompt_chunks == [(0, 9)]


def test_chat_keeps_its_cache_between_turns(tmp_path, monkeypatch, capsys, prompt_chunks):
    upstream = AutoModelForCausalLM.from_pretrained(save_checkpoint(tmp_path))
    first = generate_upstream(upstream, [2, 1, 5], 3)
    second = generate_upstream(upstream, [*first, 9], 3)
    lines = ["w1 w5", "", "w1 " * 600, "w9", "r", "w1 w5"]
    monkeypatch.setattr("sys.stdin", io.StringIO("\n".join(lines)))
    run_command("chat", tmp_path, "--max-tokens", "3", "--system-prompt", "w2")
    output, errors = capsys.readouterr()
    replies = [*first[-3:], *second[-3:], *first[-3:]]
    assert output.replace(">>", "").split() == [f"w{token}" for token in replies]
    assert "has 606 tokens, but the model's context length is 512" in errors
    assert prompt_chunks[-3:] == [(0, 3), (5, 2), (2, 1)]


@pytest.mark.filterwarnings("error::FutureWarning")
@pytest.mark.parametrize("temperature", [0.0, 0.8])
def test_the_compiled_loop_applies_the_generation_config(temperature):
    model = make_tiny_model("qwen3_moe")
    model.generation_config.update(repetition_penalty=1.3, eos_token_id=None)
    assert compiled._can_replay_step(model)
    sequence = assert_matches_upstream(model, 12, temperature)
    assert len(assert_matches_upstream(model, 1, temperature)) == 4
    model.generation_config.eos_token_id = sequence[7]
    assert len(assert_matches_upstream(model, 12, temperature)) <= 8


@pytest.mark.parametrize("architecture", ["deepseek_v3", "glm4_moe"])
def test_a_patched_step_compiles_as_one_graph_and_recompiles_once(architecture):
    model, graphs = make_tiny_model(architecture), []
    cuda_moe.patch(model)
    assert compiled._can_replay_step(model)
    assert_matches_upstream(model, 5)
    torch.compiler.reset()
    step = torch.compile(
        compiled._compute_logits,
        fullgraph=True,
        backend=lambda graph, _: graphs.append(graph) or graph,
    )
    for length in (8, 8, 9, 30):
        compiled._compute_logits(model, PROMPT, cache := compiled._create_cache(model, length))
        for token in PROMPT.T:
            step(model, token[None].clone(), cache)
    assert len(graphs) == 2


@pytest.mark.parametrize("architecture", ["gpt_oss", "qwen3_next"])
def test_other_caches_keep_transformers_loop(architecture):
    model = make_tiny_model(architecture)
    assert not compiled._can_replay_step(model)
    assert_matches_upstream(model)


@needs_gpu
@pytest.mark.parametrize("memory", [None, "40kB"])
def test_one_graph_serves_every_call(memory, tmp_path, monkeypatch):
    model, _ = cuda_moe.load(save_checkpoint(tmp_path), bits=4, dense_bits=4, memory=memory)
    model.generation_config.eos_token_id, replays = None, []
    replay = torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda g: replays.append(g) or replay(g))
    assert_matches_upstream(model, 12)
    generate(model, PROMPTS[:1], 5, 0.8)
    assert (len(replays), len(set(replays))) == (10 + 4, 1)
