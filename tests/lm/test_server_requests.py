"""How `mlx-moe serve` validates request bodies and headers."""

import copy
import json
import random
from collections import Counter

import pytest
from support.servers import CHAT_PATH, MESSAGES, PROMPT, TEXT_PATH, check_error, run_server
from support.tiny_mlx_models import save_tiny_model
from support.tiny_settings import VOCABULARY

from mlx_moe.lm.server.handler import MAX_BODY_BYTES
from mlx_moe.lm.server.provider import DEFAULT_CONTEXT_LENGTH, get_context_length
from mlx_moe.lm.server.schema import ApiError, ChatRequest, TextRequest

CONTEXT_LENGTH = 32
TOOLS = [{"type": "function", "function": {"name": "lookup"}}]


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("model")
    return save_tiny_model(directory, "qwen3_moe", max_position_embeddings=CONTEXT_LENGTH)


@pytest.fixture(scope="module")
def server(model_directory):
    with run_server("--model", model_directory) as server:
        yield server


@pytest.fixture(scope="module")
def expected_text(server):
    return server.complete_text()


INVALID_COMMON_FIELDS = {
    "model": ["other", "", 1],
    "adapters": ["other"],
    "draft_model": ["other"],
    "num_draft_tokens": [2, -1],
    "max_tokens": [0, -1, True, 1.5, "5", CONTEXT_LENGTH - 1, 10**30],
    "max_completion_tokens": [0, CONTEXT_LENGTH],
    "stop": [[None], [1], 1, {"a": 1}, ["a"] * 65, "a" * 1025],
    "stream": [1, "true"],
    "stream_options": [[], {"include_usage": "yes"}, {"other": True}],
    "seed": [2**64, 0.5],
    "temperature": [-1, 1e30, "1", True],
    "top_p": [1.5],
    "top_k": [VOCABULARY + 1, -2],
    "min_p": [2],
    "xtc_threshold": [0.6],
    "logit_bias": [{str(VOCABULARY): 1}, {"-1": 1}, {"a": 1}, {"1": None}, {"1": 1e30}, [1]],
    "repetition_penalty": [-1, 1e-40],
    "presence_penalty": [3],
    "frequency_context_size": [2**63],
    "logprobs": [21, "1"],
    "top_logprobs": [21],
    "n": [0, 2],
    "response_format": [{"type": "parse_json_object"}, {"type": "json_schema", "json_schema": {}}],
    "store": [True],
    "unknown_field": [1],
}
INVALID_FIELDS = {
    TEXT_PATH: {
        "prompt": [
            *(None, "", " ", 1, [], [[]], [PROMPT, PROMPT], [VOCABULARY], [-1], [1.0], [True]),
            "w1 " * CONTEXT_LENGTH,
        ],
        "best_of": [2],
        "echo": [True],
        "suffix": ["w3"],
        "messages": [MESSAGES],
    },
    CHAT_PATH: {
        "messages": [
            *(None, [], PROMPT, [PROMPT], [{"content": PROMPT}], [{"role": "user"}]),
            [{"role": "narrator", "content": PROMPT}],
            [{"role": "user", "content": 1}],
            [{"role": "user", "content": "w1 " * CONTEXT_LENGTH}],
            [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}],
            [{"role": "assistant", "tool_calls": [{"function": {"name": "a", "arguments": "{"}}]}],
        ],
        "tools": [TOOLS, [1], [{"type": "custom"}]],
        "tool_choice": ["required", TOOLS[0]],
        "functions": [[{"name": "lookup"}]],
        "role_mapping": [{"user": "w1"}],
        "chat_template_kwargs": [{"chat_template": "w1"}, {"tokenize": False}, []],
        "reasoning_effort": ["low"],
        "modalities": [["audio"]],
    },
}


@pytest.mark.parametrize(
    ("path", "field", "values"),
    [
        pytest.param(path, field, values, id=f"{path}-{field}")
        for path, fields in INVALID_FIELDS.items()
        for field, values in (INVALID_COMMON_FIELDS | fields).items()
    ],
)
def test_invalid_field_is_rejected(server, path, field, values):
    for value in values:
        assert check_error(server.post_completion(path, **{field: value}))["param"] == field


@pytest.mark.parametrize(
    "fields",
    [
        {"prompt": [PROMPT]},
        {"prompt": [1, 2]},
        {"prompt": [[1, 2]]},
        {"model": "default_model"},
        dict.fromkeys(TextRequest.model_fields.keys() - {"prompt", "max_tokens"}),
        {"n": 1, "best_of": 1, "echo": False, "user": "a", "response_format": {"type": "text"}},
        {"stop": ["", "not in the vocabulary"], "logit_bias": {}, "stream_options": {}},
        {"temperature": 1, "top_p": 0},
        {"temperature": 1, "top_p": 1e-60},
        {"temperature": 1e-60},
        {"temperature": 1, "top_k": 1},
        {"top_k": VOCABULARY, "seed": -1},
        {"max_tokens": 1, "max_completion_tokens": 5},
    ],
    ids=lambda fields: ",".join(sorted(fields))[:40],
)
def test_equivalent_request_gives_the_same_text(server, expected_text, fields):
    assert server.complete_text(**fields) == expected_text


@pytest.mark.parametrize("field", ["logit_bias", "role_mapping", "stream_options", None])
def test_validation_stops_at_the_first_invalid_entry(field):
    entries = {f"key_{index}": [] for index in range(100)}
    with pytest.raises(ValueError, match=r"^1 validation error"):
        ChatRequest.model_validate(
            {"messages": MESSAGES} | ({field: entries} if field else entries)
        )


def test_default_max_tokens_is_limited_by_the_context(server):
    response = server.post_completion(max_tokens=None, logit_bias={"1": 100}).json
    assert response["usage"]["total_tokens"] == CONTEXT_LENGTH
    assert response["choices"][0]["finish_reason"] == "length"
    error = check_error(server.post_completion(prompt="w1 " * 30_000))
    assert error["code"] == "context_length_exceeded"


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"text_config": {"max_position_embeddings": 8}}, 8),
        ({"n_positions": 8, "rope_scaling": None}, 8),
        ({}, DEFAULT_CONTEXT_LENGTH),
        (
            {
                "max_position_embeddings": 10,
                "rope_scaling": {
                    "rope_type": "yarn",
                    "factor": 4.0,
                    "original_max_position_embeddings": 8,
                },
            },
            32,
        ),
    ],
)
def test_context_length_is_read_from_the_config(config, expected):
    assert get_context_length(config) == expected


@pytest.mark.parametrize(
    "body",
    [
        *(b"", b"{", b"[]", b"null", b"\xff", b"[" * 100_000),
        b'{"prompt": "\\ud800"}',
        b'{"prompt": "w1", "temperature": NaN}',
        b'{"prompt": "w1", "temperature": 1e999}',
        b'{"prompt": "w1", "seed": ' + b"1" * 5000 + b"}",
    ],
    ids=lambda body: repr(body[:40]),
)
def test_malformed_body_is_rejected(server, body):
    check_error(server.send_request("POST", TEXT_PATH, body))


def test_body_size_limit(server):
    body = b'{"prompt": "w1", "max_tokens": 1}'.ljust(MAX_BODY_BYTES)
    assert server.send_request("POST", TEXT_PATH, body).status == 200
    error = check_error(server.send_request("POST", TEXT_PATH, body + b" "))
    assert str(MAX_BODY_BYTES) in error["message"]
    for length in ("-1", "many", str(10**15)):
        check_error(server.send_request("POST", TEXT_PATH, b"", {"Content-Length": length}))
    check_error(server.send_request("POST", TEXT_PATH, iter([b"{}"])), 411)


def test_unknown_endpoint_is_rejected(server):
    check_error(server.send_request("GET", "/v1/models/other"), 404)
    check_error(server.send_request("POST", "/v1/embeddings", b"{}"), 404)
    check_error(server.send_request("DELETE", "/v1/models"), 501)


def test_another_checkpoint_is_never_loaded(server, expected_text, tmp_path):
    other_directory = str(save_tiny_model(tmp_path, "qwen3_moe", seed=1))
    for field in ("model", "draft_model", "adapters"):
        error = check_error(server.post_completion(**{field: other_directory}))
        assert error["code"] == "model_not_found"
    assert server.complete_text() == expected_text


@pytest.mark.parametrize("origin", ["https://app.example", "http://localhost:3000", "null"])
def test_web_origins_are_forbidden_by_default(server, origin):
    headers = {"Origin": origin, "Content-Type": "text/plain"}
    for response in (
        server.post_completion(headers=headers),
        server.send_request("OPTIONS", TEXT_PATH, headers=headers),
        server.send_request("GET", "/v1/models", headers=headers),
    ):
        check_error(response, 403)
        assert not any(name.startswith("Access-Control") for name in response.headers)


def test_host_header_is_checked(server):
    for host, status in {
        "localhost:80": 200,
        "[::1]:80": 200,
        "app.example": 403,
        "localhost.app.example:80": 403,
    }.items():
        assert server.send_request("GET", "/v1/models", headers={"Host": host}).status == status


def test_flags_allow_origins_and_hosts(model_directory):
    origin = "https://app.example"
    flags = ["--allowed-origins", f"https://a.example,{origin}", "--allowed-hosts", "app.example"]
    with run_server("--model", model_directory, *flags) as server:
        headers = {"Origin": origin, "Access-Control-Request-Headers": "authorization"}
        preflight = server.send_request("OPTIONS", TEXT_PATH, headers=headers)
        response = server.post_completion(headers={"Origin": origin, "Host": "app.example"})
        check_error(server.post_completion(headers={"Origin": origin[:-1]}), 403)
    assert (preflight.status, response.status) == (204, 200)
    assert preflight.headers["Access-Control-Allow-Headers"] == "authorization"
    assert response.headers["Access-Control-Allow-Origin"] == origin


FUZZ_VALUES = [
    *(None, True, False, 0, 1, 2, -1, VOCABULARY - 1, VOCABULARY, 2**31, 2**64, 0.5, 1e-300, 1e300),
    *("", "w1", "\0", "é😀", "text", "none", "system", "{{ 1 }}"),
    *([], [1], [""], [None], [[1]], {}, {"1": 1}, {"type": "text"}, MESSAGES, TOOLS),
]


def mutate_value(value, rng):
    """Replaces `value`, or one of the values nested in it."""
    if value and isinstance(value, list | dict) and rng.random() < 0.8:
        key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        value[key] = mutate_value(value[key], rng)
        return value
    return copy.deepcopy(rng.choice(FUZZ_VALUES))


def generate_fuzz_case(rng):
    """Returns a path, a body, and whether the body satisfies the endpoint's schema."""
    call = {"id": "1", "type": "function", "function": {"name": "lookup", "arguments": "{}"}}
    messages = [
        {"role": "system", "content": [{"type": "text", "text": "w3"}]},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "user", "content": PROMPT},
    ]
    path, schema, prompt = rng.choice(
        [
            (TEXT_PATH, TextRequest, {"prompt": [1, 2]}),
            (CHAT_PATH, ChatRequest, {"messages": messages}),
        ]
    )
    fields = prompt | {"max_tokens": 2, "stream": rng.random() < 0.3}
    fields |= {"temperature": rng.choice([0, 1]), "stop": ["w9"], "logit_bias": {"5": 1}}
    for _ in range(rng.randint(1, 2)):
        name = rng.choice([*schema.model_fields, *list(prompt) * 10])
        fields[name] = mutate_value(fields.get(name), rng)
    body = bytearray(json.dumps(fields).encode())
    if rng.random() < 0.1:
        body[rng.randrange(len(body))] = rng.randrange(256)
    try:
        schema.parse_body(bytes(body), {})
    except ApiError:
        return path, body, False
    return path, body, True


def test_fuzzed_bodies_get_200_or_400(server, expected_text, caplog):
    rng, status_counts = random.Random(0), Counter()
    for _ in range(1500):
        path, body, is_valid = generate_fuzz_case(rng)
        if not is_valid and rng.random() < 0.9:  # Favor bodies that reach the model.
            continue
        response = server.send_request("POST", path, body)
        status_counts[response.status] += 1
        if response.status != 200:
            check_error(response)
        elif response.headers["Content-Type"] == "text/event-stream":
            assert response.text.endswith("data: [DONE]\n\n"), body
        else:
            assert response.json["choices"][0]["finish_reason"] in ("stop", "length"), body
    assert min(status_counts[200], status_counts[400]) > 50
    assert not [record for record in caplog.records if record.levelname == "ERROR"]
    assert server.get_health_status() == 200
    assert server.complete_text() == expected_text
