"""The metrics and the report that both `verify` commands share."""

import numpy as np
import pytest

from moe_core import reference
from moe_core.integration.verify import Verification, read_passages, split_into_windows


def make_experts(rng, *count):
    matrices = (rng.standard_normal((*count, 8, 8), np.float32) for _ in range(3))
    return reference.Experts(*map(reference.Projection, matrices))


def make_verification(rng, error=0.0):
    result, routed = Verification(np.asarray), make_experts(rng, 4)
    shared = {"shared": make_experts(rng), "shared_gate": rng.standard_normal(8, np.float32)}
    x, scores = rng.standard_normal((7, 8), np.float32), rng.random((7, 2), np.float32)

    def run(*inputs):
        return (reference.fused_moe(*inputs, routed, **shared) * (1 + error)).astype(np.float32)

    result.add_layer("layer", run, routed, x, rng.integers(-1, 5, (7, 2)), scores, **shared)
    return result


def add_tokens(result, baseline, patched):
    """Takes each model's probabilities of the target token, in a vocabulary of two."""
    logits = (np.log(np.stack([p, 1 - p], axis=1)) + 3 for p in map(np.array, (baseline, patched)))
    result.add_logits([0] * (len(baseline) + 1), *logits)
    return result


def test_report_format(rng):
    result = add_tokens(make_verification(rng), [0.25, 0.25], [0.8, 0.3125])
    assert result.layer_errors["layer"][0] < 1e-7
    assert str(result).splitlines()[1:] == [
        "Top-1 agreement: 50.0% of 2 tokens",
        "Perplexity: 4.000 baseline, 2.000 patched (-50.00%, standard error 33.23%)",
        "Passed.",
    ]


@pytest.mark.parametrize(
    ("error", "probability", "failures"),
    [
        (1e-5, 0.5 / 1.009, []),
        (0, 0.9, []),
        (0, 0.5 / 1.011, ["perplexity rises by more than 1%"]),
        (0, np.nan, ["a perplexity is not finite"]),
        (1e-4, 0.5, ["layer is outside the tolerance of the reference"]),
        (np.nan, 0.5, ["layer is outside the tolerance of the reference"]),
    ],
)
def test_failure_reasons(rng, error, probability, failures):
    assert add_tokens(make_verification(rng, error), [0.5], [probability]).failures == failures


def test_a_model_with_nothing_patched_does_not_pass():
    result = add_tokens(Verification(np.asarray), [0.5], [0.5])
    assert str(result).endswith("FAILED: no expert layer was patched.")


def test_a_noisy_result_needs_more_text(rng):
    result, noisy = make_verification(rng), 0.5 * np.exp([0.1, -0.1] * 64)
    assert not add_tokens(result, [0.5] * 128, noisy).is_conclusive
    for _ in range(7):
        add_tokens(result, [0.5] * 128, noisy)
    assert result.is_conclusive


def test_windows_score_each_token_once():
    passages = [list(range(300)), [], [7], [1, 2, 3]]
    for tokens in (None, 1, 128, 129, 300):
        windows = split_into_windows(passages, tokens)
        assert [t for window in windows for t in window[1:]] == [*range(1, 300), 2, 3][:tokens]
    assert [window[0] for window in windows] == [0, 0, 0, 1]
    for tokens, cause in [(0, "must be positive"), (302, "has 301 tokens to score")]:
        with pytest.raises(ValueError, match=cause):
            split_into_windows(passages, tokens)
    with pytest.raises(ValueError, match="has 0 tokens"):
        split_into_windows([[7]], None)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_passages_ignore_a_byte_order_mark_and_line_endings(tmp_path, encoding, newline):
    (path := tmp_path / "text.txt").write_text("Café\n--- \nTwo\n", encoding, newline=newline)
    assert read_passages(path) == ["Café\n", "Two\n"]


def test_a_text_that_is_not_utf8_is_named(tmp_path):
    (path := tmp_path / "text.txt").write_text("Café", "cp1252")
    with pytest.raises(OSError, match=r"text\.txt is not valid UTF-8"):
        read_passages(path)


def test_the_built_in_text_has_passages():
    assert [len(passage) > 1000 for passage in read_passages()] == [True] * 6
