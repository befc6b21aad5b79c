"""The sampler, and the kernel that unpacks a gated delta layer's inputs."""

import numpy as np
import pytest
import torch
from support.backends import ALL_TORCH, needs_gpu, on_backends
from transformers.generation import logits_process

from cuda_moe import step
from cuda_moe.step import Sampler, SamplingSettings

SETTINGS = [
    SamplingSettings(),
    SamplingSettings(repetition_penalty=1.7),
    SamplingSettings(0.7),
    SamplingSettings(0.7, top_k=20, top_p=0.8, repetition_penalty=1.1),
    SamplingSettings(1.0, top_k=50),
    SamplingSettings(1.5, top_p=0.95),
    SamplingSettings(1.0, min_p=0.05),
    SamplingSettings(2.0, top_k=3000, top_p=0.9, min_p=0.01),
    SamplingSettings(1e4, top_k=2),
    SamplingSettings(1e-9, top_p=0.5),
]


def sample_tokens(logits, settings, device, prompt=(0,), stop_ids=()):
    """Samples each row once, and returns the tokens and the sampler."""
    embedding = torch.arange(logits.shape[1] * 3.0, device=device).view(-1, 3)
    sampler = Sampler(len(logits), embedding, 0.5)
    sampler.reset_state([np.array(prompt)] * len(logits), settings, stop_ids)
    sampler.sample_tokens(logits.to(device, copy=True))
    sampler.positions.cpu()  # Waits for the kernels.
    return [sampler.read_token(row, len(prompt)) for row in range(len(logits))], sampler


@pytest.mark.parametrize("settings", SETTINGS[1:-1], ids=str)
def test_filters_match_transformers(settings, rng):
    logits, seen = torch.from_numpy(3 * rng.standard_normal((1, 4000), np.float32)), np.arange(999)
    processors = [
        logits_process.RepetitionPenaltyLogitsProcessor(settings.repetition_penalty),
        logits_process.TemperatureLogitsWarper(settings.temperature or 1.0),
        logits_process.TopKLogitsWarper(settings.top_k or 4000),
        logits_process.TopPLogitsWarper(settings.top_p),
        logits_process.MinPLogitsWarper(settings.min_p),
    ]
    expected = logits_process.LogitsProcessorList(processors)(torch.tensor(seen)[None], logits)
    actual = step.filter_logits(logits[0].numpy(), np.isin(np.arange(4000), seen), settings)
    np.testing.assert_allclose(actual / (settings.temperature or 1), expected[0], rtol=1e-6)


@on_backends(ALL_TORCH)
def test_samples_follow_the_filtered_softmax(backend):
    logits, count = torch.tensor([0.0, 2, 1, -1, 1.5]), 1000
    tokens, _ = sample_tokens(
        logits.repeat(count, 1), SamplingSettings(2.0, 4, seed=1), backend.device
    )
    expected = count * (logits / 2).index_fill(0, torch.tensor(3), -torch.inf).softmax(0).numpy()
    assert np.all(np.abs(np.bincount(tokens) - expected) <= 3.5 * np.sqrt(expected))


@on_backends(ALL_TORCH)
def test_a_stop_token_disables_its_row(backend):
    logits = torch.tensor([[0.0, 3, 3, 1], [0, 0, 0, 1]])
    tokens, sampler = sample_tokens(logits, SamplingSettings(), backend.device, (2, 2), [3, 99])
    assert tokens == [1, 3]
    assert sampler.hidden.tolist() == [[[1.5, 2, 2.5]], [[4.5, 5, 5.5]]]
    sampler.sample_tokens(-logits.to(backend.device))
    assert (sampler.positions.tolist(), sampler.slots.tolist()) == ([3, -1], [0, -1])


@on_backends(ALL_TORCH)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_logits_that_are_not_finite_give_valid_tokens(backend):
    logits = (
        torch.tensor([torch.nan, -torch.inf, torch.inf, -torch.inf]).repeat(300, 1).T.contiguous()
    )
    logits[3, 200] = 0
    for settings in SETTINGS:
        tokens, _ = sample_tokens(logits, settings, backend.device)
        assert all(0 <= token < 300 for token in tokens) and tokens[3] == 200


@needs_gpu
@pytest.mark.parametrize("vocabulary_size", [5, 49155, 151936])
def test_the_sampling_kernels_match_the_definition(vocabulary_size, rng):
    spreads = np.geomspace(0.5, 8, 16, dtype=np.float32)[:, None]
    logits = torch.from_numpy(spreads * rng.standard_normal((16, vocabulary_size), np.float32))
    prompt = logits.argmax(1)[::2].tolist()
    for seed, settings in enumerate(SETTINGS):
        settings = settings._replace(seed=2**52 + seed)
        actual, expected = (sample_tokens(logits, settings, d, prompt) for d in ("cuda", "cpu"))
        assert actual[0] == expected[0], settings
        for name in ("hidden", "flags", "positions"):
            assert torch.equal(getattr(actual[1], name).cpu(), getattr(expected[1], name))


def create_delta_inputs():
    torch.manual_seed(0)
    x, columns = 10 * torch.randn(2, 3, 300).bfloat16(), torch.randperm(300, dtype=torch.int32)
    return x, columns, torch.randn(6), torch.randn(6).bfloat16()


@needs_gpu
def test_the_delta_input_kernel_matches_the_definition():
    inputs = create_delta_inputs()
    actual = step.unpack_delta_inputs(*(tensor.cuda() for tensor in inputs))
    torch.testing.assert_close(actual, step.unpack_delta_inputs(*inputs), check_device=False)


def test_a_dry_run_compiles_the_kernels_without_launching_them(monkeypatch):
    from support.fake_gpu import FakeGpu, runtime

    sampler, inputs = Sampler(2, torch.zeros(151936, 8).bfloat16(), 1.0), create_delta_inputs()
    gpu = FakeGpu(monkeypatch, architecture=80)

    def run_kernels():
        sampler.sample_tokens(torch.zeros(2, 151936))
        step.unpack_delta_inputs(*inputs)

    with runtime.compile_without_launching():
        run_kernels()
    assert not gpu.launches
    with monkeypatch.context() as patches:
        patches.delattr(runtime.jit, "get_cubin")
        run_kernels()
    assert gpu.compile_kernels() == {"summarize_logits", "select_token", "unpack_delta_inputs"}
