"""`mlx-moe serve` through the `openai` client."""

import itertools
import json
import math
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import mlx.core as mx
import pytest
from mlx_lm import generate
from support.servers import MESSAGES, PROMPT, run_server
from support.tiny_mlx_models import save_tiny_model
from support.tiny_settings import HIDDEN, LAYERS, VOCABULARY
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import mlx_moe

openai = pytest.importorskip("openai")

# The client deprecates its method for /v1/completions.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

TOOLS = [{"type": "function", "function": {"name": "lookup", "parameters": {"type": "object"}}}]
CALL = ["<tool_call>", '{"name":"lookup","arguments":{"a":1}}', "</tool_call>"]
SCRIPTED_TOKENS = ["?", "a", "b", "ab", "bc", "<", "<think>", "</think>", *CALL, "{}", "<eos>"]


@contextmanager
def open_client(*flags):
    with run_server(*flags) as server:
        base_url = "http://{}:{}/v1".format(*server.address)
        http_client = openai.DefaultHttpxClient(trust_env=False)
        options = {"api_key": "unused", "max_retries": 0, "http_client": http_client}
        with openai.OpenAI(base_url=base_url, **options) as client:
            yield client


@pytest.fixture(scope="module")
def model_name(tmp_path_factory):
    return str(save_tiny_model(tmp_path_factory.mktemp("model"), "qwen3_moe"))


@pytest.fixture(scope="module")
def expected_text(model_name):
    return generate(*mlx_moe.load(model_name, bits=2), PROMPT, max_tokens=5)


@pytest.fixture(scope="module")
def client(model_name):
    with open_client("--model", model_name, "--bits", "2", "--max-tokens", "5") as client:
        yield client


def test_only_the_served_model_is_listed(client, model_name):
    assert [model.id for model in client.models.list()] == [model_name]
    assert client.models.retrieve(model_name).id == model_name
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("other")


def test_concurrent_completions_match_generate(client, model_name, expected_text):
    def complete_chat(_):
        return client.chat.completions.create(model=model_name, messages=MESSAGES)

    with ThreadPoolExecutor() as pool:
        for completion in pool.map(complete_chat, range(3)):
            type(completion).model_validate(completion.to_dict())
            assert completion.choices[0].message.content == expected_text
            assert (completion.usage.prompt_tokens, completion.usage.completion_tokens) == (2, 5)
    completion = client.completions.create(model=model_name, prompt=PROMPT)
    assert completion.choices[0].text == expected_text


def test_streams_match_generate(client, model_name, expected_text):
    options = {"model": model_name, "stream": True}
    *chunks, last_chunk = client.chat.completions.create(
        messages=MESSAGES, stream_options={"include_usage": True}, **options
    )
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == expected_text
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * 4 + ["length"]
    assert (last_chunk.object, last_chunk.usage.total_tokens) == ("chat.completion.chunk", 7)
    chunks = client.completions.create(prompt=PROMPT, **options)
    assert "".join(chunk.choices[0].text for chunk in chunks) == expected_text


def test_unsupported_field_raises_bad_request(client, model_name):
    with pytest.raises(openai.BadRequestError) as error:
        client.chat.completions.create(model=model_name, messages=MESSAGES, n=2)
    assert (error.value.param, error.value.type) == ("n", "invalid_request_error")


def test_prompt_equal_to_a_cached_sequence(client, model_name):
    options = {"model": model_name, "logit_bias": {"7": 100}, "max_tokens": 2}
    client.completions.create(prompt="w8 w9 w10", **options)
    completion = client.completions.create(prompt="w8 w9 w10 w7 w7", **options)
    assert completion.choices[0].text == "w7 w7"
    assert completion.usage.prompt_tokens_details.cached_tokens > 0


def test_seed_fixes_the_sample_within_a_batch(client, model_name):
    def sample_text(seed):
        options = {"temperature": 1, "max_tokens": 12, "logit_bias": {str(VOCABULARY - 1): -100}}
        completion = client.completions.create(
            model=model_name, prompt=PROMPT, seed=seed, **options
        )
        return completion.choices[0].text

    expected = sample_text(1)
    with ThreadPoolExecutor() as pool:
        texts = list(pool.map(sample_text, [1, 1, -1, 2, None, None]))
    assert texts[:2] == [expected] * 2
    assert len(set(texts)) == 5


def test_logprobs_describe_the_sampled_tokens(client, model_name):
    options = {"model": model_name, "temperature": 1, "seed": 0}
    chat_options = options | {"messages": MESSAGES, "logprobs": True, "top_logprobs": 3}
    completion = client.chat.completions.create(**chat_options)
    type(completion).model_validate(completion.to_dict())
    entries = completion.choices[0].logprobs.content
    tokens = completion.choices[0].message.content.split()
    assert [entry.token for entry in entries] == tokens
    assert any(entry.token != entry.top_logprobs[0].token for entry in entries)
    for entry in entries:
        first, second, third = (top.logprob for top in entry.top_logprobs)
        assert 0 > first >= max(entry.logprob, second) >= second >= third > -math.inf
    chunks = client.chat.completions.create(stream=True, **chat_options)
    assert [e.token for chunk in chunks for e in chunk.choices[0].logprobs.content] == tokens
    logprobs = client.completions.create(prompt=PROMPT, logprobs=2, **options).choices[0].logprobs
    assert logprobs.tokens == tokens
    assert logprobs.token_logprobs == pytest.approx([entry.logprob for entry in entries], abs=1e-4)
    assert {len(alternatives) for alternatives in logprobs.top_logprobs} == {2}


def test_adapter_applies_under_every_model_name(model_name, tmp_path):
    lora = {"rank": 2, "scale": 20.0, "dropout": 0, "keys": ["self_attn.v_proj"]}
    config = {"num_layers": LAYERS, "lora_parameters": lora}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    weights = {
        f"model.layers.{index}.self_attn.v_proj.{name}": mx.random.normal(
            shape, key=mx.random.key(0)
        )
        for index in range(LAYERS)
        for name, shape in (("lora_a", (HIDDEN, 2)), ("lora_b", (2, HIDDEN)))
    }
    mx.save_safetensors(tmp_path / "adapters.safetensors", weights)
    base_text, adapted_text = (
        generate(*mlx_moe.load(model_name, adapter_path=path), PROMPT, max_tokens=5)
        for path in (None, str(tmp_path))
    )
    assert adapted_text != base_text
    with open_client("--model", model_name, "--adapter-path", tmp_path) as client:
        for name in (model_name, "default_model", None):
            completion = client.completions.create(model=name, prompt=PROMPT, max_tokens=5)
            assert completion.choices[0].text == adapted_text


def test_draft_model_does_not_change_repeated_requests(model_name, expected_text, tmp_path):
    draft_directory = save_tiny_model(tmp_path, "qwen3", seed=1)
    flags = ["--model", model_name, "--bits", "2", "--draft-model", draft_directory]
    with open_client(*flags) as client:
        for _ in range(3):
            completion = client.completions.create(model=model_name, prompt=PROMPT, max_tokens=5)
            assert completion.choices[0].text == expected_text


@pytest.fixture(scope="module")
def scripted_client(tmp_path_factory):
    """Its tokenizer has tool call and reasoning markers, and fewer tokens than the model."""
    directory = save_tiny_model(tmp_path_factory.mktemp("scripted"), "qwen3_moe")
    vocabulary = {token: index for index, token in enumerate(SCRIPTED_TOKENS)}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="?"))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.WhitespaceSplit(), decoders.Fuse()
    template = "{# <tool_call> tool_call.name #}{% for m in messages %}{{ m.content }} {% endfor %}"
    template += "{% if reasoning_effort == 'high' %}<think>{% endif %}"
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<eos>", chat_template=template
    ).save_pretrained(directory)
    with open_client("--model", directory) as client:
        yield client


@pytest.fixture(params=[False, True], ids=["json", "stream"])
def complete_script(request, scripted_client, monkeypatch):
    """Returns the choice of a chat completion in which the sampler emits `tokens`."""

    def complete_chat(tokens, **options):
        token_ids = map(SCRIPTED_TOKENS.index, itertools.chain(tokens, itertools.repeat("<eos>")))
        monkeypatch.setattr(
            "mlx_lm.server.make_sampler", lambda *_, **__: lambda _: mx.array([next(token_ids)])
        )
        options = {"model": "default_model", "messages": MESSAGES} | options
        if not request.param:
            return scripted_client.chat.completions.create(**options).choices[0]
        with scripted_client.chat.completions.stream(**options) as stream:
            return stream.get_final_completion().choices[0]

    return complete_chat


@pytest.mark.parametrize(
    ("tokens", "stop", "expected"),
    [
        (["a", "b", "a"], "b", "a"),
        (["ab", "ab", "bc", "a"], "bb", "aba"),
        (["b", "a", "b", "a"], ["x", "ab"], "b"),
        (["b", "a"], "ab", "ba"),
        (["?", "a"], "unknown", "?a"),
        (["a", "<"], None, "a<"),
    ],
)
def test_stop_sequences_match_text(complete_script, tokens, stop, expected):
    choice = complete_script(tokens, stop=stop)
    assert (choice.message.content, choice.finish_reason) == (expected, "stop")


def test_reasoning_is_separated_from_content(complete_script):
    message = complete_script(["a", "</think>", "b"], reasoning_effort="high").message
    assert (message.reasoning, message.content) == ("a", "b")


@pytest.mark.parametrize(("is_parallel", "call_count"), [(True, 2), (False, 1)])
def test_tool_calls_are_parsed(complete_script, is_parallel, call_count):
    choice = complete_script(CALL * 2, tools=TOOLS, parallel_tool_calls=is_parallel)
    calls = choice.message.tool_calls
    assert choice.finish_reason == "tool_calls"
    functions = [(call.function.name, json.loads(call.function.arguments)) for call in calls]
    assert functions == [("lookup", {"a": 1})] * call_count
    result = {"role": "tool", "tool_call_id": calls[0].id, "content": "a"}
    messages = [*MESSAGES, choice.message, result]
    assert complete_script(["b"], tools=TOOLS, messages=messages).message.content == "b"


@pytest.mark.parametrize(
    ("tokens", "tool_choice"),
    [(CALL, "none"), ([CALL[0], "a"], "auto"), ([CALL[0], "{}", CALL[2]], "auto")],
)
def test_unusable_tool_call_is_returned_as_content(complete_script, tokens, tool_choice):
    choice = complete_script(tokens, tools=TOOLS, tool_choice=tool_choice)
    assert (choice.message.content, choice.finish_reason) == ("".join(tokens), "stop")
    assert not choice.message.tool_calls


def test_padding_token_ids_are_not_sampled(scripted_client):
    logit_bias = {str(SCRIPTED_TOKENS.index("<eos>")): -100}
    options = {"model": "default_model", "messages": MESSAGES, "temperature": 1, "max_tokens": 20}
    completion = scripted_client.chat.completions.create(
        logit_bias=logit_bias, logprobs=True, **options
    )
    assert max(entry.id for entry in completion.choices[0].logprobs.content) < len(SCRIPTED_TOKENS)
    with pytest.raises(openai.BadRequestError, match="vocabulary size"):
        scripted_client.chat.completions.create(logit_bias={str(VOCABULARY - 1): 1}, **options)
