"""The `cuda-moe` command."""

from unittest import mock

import pytest
from support.backends import needs_gpu

from cuda_moe.cli import main


@needs_gpu
def test_bench_prints_a_row_for_each_case(capsys):
    main(["bench", "--shapes", "256,128,8,2", "--formats", "mxfp4", "--tokens", "1", "100"])
    rows = [line for line in capsys.readouterr().out.splitlines() if "mxfp4" in line]
    assert [row.split(" | ")[2] for row in rows] == ["1", "100"]


@needs_gpu
def test_bench_refuses_a_shape_that_the_format_cannot_hold():
    with pytest.raises(SystemExit, match="groups of 64"):
        main(["bench", "--shapes", "100,128,8,2"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--shapes", "unknown"], "qwen3-30b"),
        (["--shapes", "64,64,2,3"], "more experts"),
        (["--tokens", "0"], "positive"),
    ],
)
def test_bad_options_are_explained(capsys, options, message):
    with pytest.raises(SystemExit):
        main(["bench", *options])
    assert message in capsys.readouterr().err


def test_bench_says_that_it_needs_a_gpu():
    with (
        mock.patch("torch.cuda.is_available", return_value=False),
        pytest.raises(SystemExit, match="no NVIDIA GPU"),
    ):
        main(["bench"])
