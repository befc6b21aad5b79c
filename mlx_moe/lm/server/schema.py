"""Request and error bodies, with every check that does not depend on the model."""

import codecs
from http import HTTPStatus
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import ConfigDict, FailFast, Field, field_validator
from pydantic_core import from_json

from moe_core.commands import format_one_line

MAX_MESSAGE_COUNT = 16384
MAX_TOP_LOGPROBS = 20

Count = Annotated[int, Field(ge=0, lt=2**31)]
Probability = Annotated[float, Field(ge=0, le=1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Bias = Annotated[float, Field(ge=-100, le=100)]
ShortText = Annotated[str, Field(max_length=1024)]
TokenIdKey = Annotated[str, Field(pattern=r"^[0-9]{1,10}$")]


class ApiError(Exception):
    """An HTTP error. `param` names the request field that caused it."""

    def __init__(
        self, message: str, param: str | None = None, status: int = 400, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        error_type = "server_error" if status >= 500 else "invalid_request_error"
        details = {"type": error_type, "param": param, "code": code}
        self.body = {"error": {"message": format_one_line(self), **details}}  # OpenAI's schema.


def make_server_error(
    cause: BaseException | str, status: int = HTTPStatus.INTERNAL_SERVER_ERROR
) -> ApiError:
    """Keeps only the message of `cause`, whose traceback would keep the model in memory."""
    return ApiError(str(cause) or type(cause).__name__, status=status)


class _Schema(pydantic.BaseModel):
    """Stops at the first error of each collection: listing all would hold the GIL for seconds."""

    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _keep_one_unknown_field(cls, fields: Any) -> Any:
        if cls.model_config["extra"] != "forbid" or not isinstance(fields, dict):
            return fields
        known_names = cls.model_fields.keys()
        unknown_name = next((name for name in fields if name not in known_names), None)
        return {name: fields[name] for name in (*known_names, unknown_name) if name in fields}


class _OpenSchema(_Schema):
    """An object whose other fields are passed to the chat template."""

    model_config = ConfigDict(extra="allow")


class TextPart(_OpenSchema):
    type: Literal["text"]
    text: str


class Function(_OpenSchema):
    name: str


class Tool(_OpenSchema):
    """A tool definition in `tools`, or a call to one in a message's `tool_calls`."""

    type: Literal["function"] = "function"
    function: Function


class Message(_OpenSchema):
    role: ShortText
    content: Annotated[list[TextPart], FailFast()] | None = None
    tool_calls: Annotated[list[Tool], FailFast()] | None = None

    @field_validator("content", mode="before")
    @classmethod
    def _wrap_text(cls, content: Any) -> Any:
        return [{"type": "text", "text": content}] if isinstance(content, str) else content


class StreamOptions(_Schema):
    include_usage: bool | None = None
    include_obfuscation: Literal[False] | None = None


class ResponseFormat(_Schema):
    type: Literal["text"]


class Request(_Schema):
    """The fields of both endpoints. One that is not implemented accepts only its neutral value."""

    model: str | None = None
    adapters: str | None = None
    draft_model: str | None = None
    num_draft_tokens: Annotated[int, Field(ge=0, le=64)] | None = None

    max_tokens: Annotated[Count, Field(ge=1)] | None = None
    max_completion_tokens: Annotated[Count, Field(ge=1)] | None = None
    stop: Annotated[list[ShortText], Field(max_length=64, fail_fast=True)] = []
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    logprobs: bool | Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)] = False
    top_logprobs: Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)] = 0

    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    temperature: Annotated[float, Field(ge=0, le=100)] = 0.0
    top_p: Probability = 1.0
    top_k: Count = 0
    min_p: Probability = 0.0
    xtc_probability: Probability = 0.0
    xtc_threshold: Annotated[float, Field(ge=0, le=0.5)] = 0.1

    logit_bias: Annotated[dict[TokenIdKey, Bias], FailFast()] = {}
    repetition_penalty: Annotated[float, Field(ge=0, le=100)] = 0.0
    repetition_context_size: Count = 20
    presence_penalty: Penalty = 0.0
    presence_context_size: Count = 20
    frequency_penalty: Penalty = 0.0
    frequency_context_size: Count = 20

    n: Annotated[int, Field(ge=1, le=1)] = 1
    response_format: ResponseFormat | None = None
    store: Literal[False] = False

    # Hints that cannot change a completion.
    user: str | None = None
    safety_identifier: str | None = None
    metadata: dict[str, Any] | None = None
    service_tier: str | None = None
    prediction: dict[str, Any] | None = None
    prompt_cache_key: str | None = None
    prompt_cache_options: dict[str, Any] | None = None
    prompt_cache_retention: str | None = None

    @field_validator("stop", mode="before")
    @classmethod
    def _wrap_stop(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @field_validator("repetition_penalty")
    @classmethod
    def _check_divisor(cls, penalty: float) -> float:
        if 0 < penalty < 0.01:  # Logits are divided by it, and would overflow.
            raise ValueError("must be 0 (disabled) or at least 0.01")
        return penalty

    @property
    def top_logprob_count(self) -> int | None:
        """The number of alternatives per token, or None if no logprobs are requested."""
        if isinstance(self.logprobs, bool):
            return self.top_logprobs or (0 if self.logprobs else None)
        return max(self.logprobs, self.top_logprobs)

    @classmethod
    def parse_body(cls, body: bytes, defaults: dict[str, Any]) -> Self:
        """Parses a JSON object. A field that is null or absent takes its value from `defaults`."""
        try:
            fields = from_json(body.removeprefix(codecs.BOM_UTF8), allow_inf_nan=False)
        except ValueError as error:
            raise ApiError(f"The request body is not valid JSON: {error}.") from None
        if not isinstance(fields, dict):
            raise ApiError("The request body must be a JSON object.")
        fields = {name: value for name, value in fields.items() if value is not None}
        try:
            return cls.model_validate(defaults | fields)
        except pydantic.ValidationError as errors:
            # A union reports one error per member. The most deeply nested is the most specific.
            details = max(reversed(errors.errors()), key=lambda error: len(error["loc"]))
        path = ".".join(map(str, details["loc"]))
        reason = (
            "The field is not supported" if details["type"] == "extra_forbidden" else details["msg"]
        )
        raise ApiError(f"Invalid {path[:200]}: {reason}.", str(details["loc"][0])[:200])


class TextRequest(Request):
    """The body of `POST /v1/completions`."""

    prompt: str | Annotated[list[Count], FailFast()]
    best_of: Annotated[int, Field(ge=1, le=1)] = 1
    echo: Literal[False] = False
    suffix: Literal[""] = ""

    @field_validator("prompt", mode="before")
    @classmethod
    def _unwrap_batch(cls, prompt: Any) -> Any:
        if not (isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)):
            return prompt
        if len(prompt) > 1:
            raise ValueError(f"a request takes one prompt, but this has {len(prompt)}")
        return prompt[0]


class ChatRequest(Request):
    """The body of `POST /v1/chat/completions`."""

    messages: Annotated[
        list[Message], Field(min_length=1, max_length=MAX_MESSAGE_COUNT, fail_fast=True)
    ]
    logprobs: bool = False
    tools: Annotated[list[Tool], FailFast()] = []
    tool_choice: Literal["auto", "none"] = "auto"
    parallel_tool_calls: bool = True
    role_mapping: Annotated[dict[str, ShortText], FailFast()] = {}
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: ShortText | None = None
    modalities: Annotated[list[Literal["text"]], FailFast()] = []
    verbosity: Literal["medium"] = "medium"

    @property
    def enabled_tools(self) -> list[dict[str, Any]] | None:
        if not self.tools or self.tool_choice == "none":
            return None
        return [tool.model_dump() for tool in self.tools]
