"""A checkpoint with one mutation either loads or is rejected with a descriptive error.

For a longer run, set MOE_FUZZ_ROUNDS.
"""

import copy
import json
import math
import os

import mlx.core as mx
import numpy as np
import pytest
import torch
from support.quantized_checkpoints import (
    MODEL_WRITERS,
    DeepseekFp4,
    Gptq,
    Int8,
    rewrite_experts,
    to_mixtral_names,
    write_quantized_checkpoint,
)
from support.tiny_mlx_models import save_tiny_model

import cuda_moe
import mlx_moe
from moe_core.checkpoint.index import DTYPES

ROUNDS = int(os.environ.get("MOE_FUZZ_ROUNDS", "40"))
PACKAGES = mlx_moe, cuda_moe
EDGE_VALUES = [None, True, False, -1, 0, 1, 3, 16, 48, 2**31, 2**70, 0.5, 32.0, math.nan, math.inf]
EDGE_VALUES += [[32, 0], [1, 2**70], "auto-round", "fp8", {"model_type": "mixtral"}]
EDGE_VALUES += ["", "4", "group", "nvfp4", "\0", [], [[]], [4], {}, {"a": None}, {"weights": 1}]
OPTIONAL_KEYS = [
    *("text_config", "quantization", "quantization_config", "hidden_act", "swiglu_limit", "mode"),
    *("dynamic", "desc_act", "sym", "format", "sparsity_config", "actorder", "group_size"),
    *("weight_block_size", "block_structure", "extra_config", "packing_format", "quantized_layers"),
    *("llm_config", "thinker_config", "bits"),
]


def choose_item(rng, choices):
    return choices[rng.integers(len(choices))]


def list_objects(value):
    return [value, *(o for v in value.values() if isinstance(v, dict) for o in list_objects(v))]


def mutate_config(rng, config):
    owner = choose_item(rng, list_objects(config))
    own_keys = [*owner] if owner is not config else ["model_type", "num_experts_per_tok"]
    key = choose_item(rng, choose_item(rng, [own_keys, OPTIONAL_KEYS]))
    owner.pop(key, None)
    if rng.random() < 0.9:
        owner[key] = choose_item(rng, EDGE_VALUES)


def mutate_header(rng, header):
    """Keeps each entry's byte size consistent, so that header validation alone cannot reject it."""
    names = [name for name in header if "experts" in name or "switch_mlp" in name]
    chosen = choose_item(rng, names)
    # The same tensor of every expert, since a single mismatch is rejected early.
    siblings = [name for name in names if name.split(".")[-2:] == chosen.split(".")[-2:]]
    old, dtype = header[chosen], choose_item(rng, list(DTYPES))
    size, remainder = divmod(
        old["data_offsets"][1] - old["data_offsets"][0], DTYPES[dtype].itemsize
    )
    shape = old["shape"]
    changes = [
        {"shape": [math.prod(shape)]},
        {"shape": shape[::-1]},
        {"shape": [1, *shape]},
        {"shape": [*shape, 1]},
        {"shape": [*shape[:-1], 0], "data_offsets": [0, 0]},
        {"shape": [0, *shape[1:]], "data_offsets": [0, 0]},
        {"shape": [], "data_offsets": [0, DTYPES[old["dtype"]].itemsize]},
        {"dtype": dtype, "shape": [*shape[:-1], (size + remainder) // math.prod(shape[:-1])]},
        {choose_item(rng, list(old)): choose_item(rng, EDGE_VALUES)},
        None,
    ]
    change, suffix = (
        choose_item(rng, changes),
        choose_item(rng, ["", "", "bias", "weight", "scales", "g_idx", "scale", "scale_inv"]),
    )
    for name in choose_item(rng, [[chosen], siblings, siblings]):
        if change is not None:
            header[name] |= change
        elif (entry := header.pop(name)) and suffix:
            header[f"{name.rpartition('.')[0]}.{suffix}"] = entry


def write_mutations(directory, rng, count):
    """Rewrites the checkpoint without a mutation, as a control, then `count` times with one."""
    weights_path, config_path = directory / "model.safetensors", directory / "config.json"
    data, config = weights_path.read_bytes(), json.loads(config_path.read_text())
    end = 8 + int.from_bytes(data[:8], "little")
    for round_index in range(count + 1):
        new_config, header = copy.deepcopy(config), json.loads(data[8:end])
        if round_index:
            mutate, target = choose_item(
                rng, [(mutate_config, new_config), (mutate_header, header)]
            )
            mutate(rng, target)
        text = json.dumps(header).encode()
        weights_path.unlink()  # An array of the previous round may still be reading it.
        weights_path.write_bytes(len(text).to_bytes(8, "little") + text + data[end:])
        config_path.write_text(json.dumps(new_config))
        yield


def run_all_experts(directory):
    store = mlx_moe.ExpertStore(directory, "1MB")
    for layer in map(store.layer, store.layers):
        x, ids = mx.ones((layer.num_experts, layer.slots.hidden)), mx.arange(layer.num_experts)
        mx.eval(mlx_moe.expert_outputs(x, ids[:, None], layer))


@pytest.fixture(
    params=[
        "unquantized",
        "mlx",
        *MODEL_WRITERS,
        DeepseekFp4(),
        Int8(8),
        Gptq(activation_order=True),
    ],
    ids=str,
)
def directory(request, tmp_path, rng):
    quantization = {"bits": 4} if request.param == "mlx" else None
    directory = save_tiny_model(
        tmp_path / "model", "mixtral", dtype=mx.float16, quantization=quantization
    )
    if not isinstance(request.param, str):
        rewrite_experts(directory, "switch_mlp.", to_mixtral_names)
        directory, _ = write_quantized_checkpoint(directory, request.param, rng)
    with mx.stream(mx.cpu), np.errstate(all="ignore"):
        yield directory


@pytest.mark.filterwarnings("ignore:.*decoded to float32")
def test_store_runs_or_rejects_each_mutation(directory, rng):
    next(mutations := write_mutations(directory, rng, ROUNDS))
    run_all_experts(directory)
    errors = []
    for _ in mutations:
        try:
            run_all_experts(directory)
        except (OSError, ValueError) as error:
            errors.append(str(error))
    assert 0 < len(errors) < ROUNDS
    assert not [text for text in errors if not text.startswith(("[", str(directory)))]


@pytest.mark.filterwarnings("ignore")
def test_load_runs_or_rejects_each_mutation(directory, rng):
    def compute_logits(memory, package=mlx_moe):
        if package is cuda_moe:
            model, _ = cuda_moe.load(directory, memory=memory, device="cpu")
            return model(torch.tensor([[1, 2]])).logits.float().numpy()
        model, _ = mlx_moe.load(directory, memory=memory)
        return np.array(model(mx.array([[1, 2]])).astype(mx.float32))

    expected = compute_logits(None)
    assert np.isfinite(expected).all()
    next(mutations := write_mutations(directory, rng, ROUNDS // 4))
    for memory in (None, "1MB"):
        np.testing.assert_array_equal(compute_logits(memory), expected)
    np.testing.assert_allclose(compute_logits(None, cuda_moe), expected, atol=0.05)
    rejected_count = 0
    for _ in mutations:
        try:
            actual = compute_logits(choose_item(rng, [None, "1MB"]), choose_item(rng, PACKAGES))
        except (OSError, ValueError, TypeError) as error:
            assert not isinstance(error, TypeError) or str(error).startswith("[")
            rejected_count += 1
        else:
            assert actual.shape == expected.shape
    assert rejected_count > 0


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"quantization": 4}, "quantization must be an object but is 4"),
        ({"quantization": {"lm_head": {"group_size": 0}}}, "group_size of lm_head, .* is 0"),
        ({"hidden_size": 4096}, "bits of model.* is 0"),
        ({"num_hidden_layers": "2"}, "mlx-lm cannot build a model .* TypeError"),
    ],
)
def test_settings_that_mlx_lm_does_not_validate(tmp_path, changes, cause):
    path = save_tiny_model(tmp_path, "mixtral", quantization={"bits": 4}) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(ValueError, match=cause):
        mlx_moe.load(tmp_path)


def test_an_unknown_option_raises_type_error(tmp_path):
    with pytest.raises(TypeError, match="memroy"):
        mlx_moe.load(save_tiny_model(tmp_path), memroy="1GB")
