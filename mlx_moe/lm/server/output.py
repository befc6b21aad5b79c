"""Decodes generated tokens into content, reasoning and tool calls, in OpenAI's response schemas."""

import logging
import math
import time
import uuid
from dataclasses import dataclass, field
from typing import Any

from mlx_lm import server
from mlx_lm.generate import TextStateMachine, make_text_state_machine

from mlx_moe.lm.server.generation import Job
from mlx_moe.lm.server.schema import ChatRequest, Request, TextRequest

_MIN_LOGPROB = -9999.0  # OpenAI's value for an impossible token. JSON has no -inf.


@dataclass
class Output:
    """A part of a completion: all of it, or one event of a stream."""

    content: str = ""
    reasoning: str = ""
    tool_calls: list[dict[str, Any]] = field(default_factory=list)
    responses: list[server.Response] = field(default_factory=list)


class OutputParser:
    """Matches stop sequences in the text, since a model can spell one with any tokens."""

    def __init__(self, request: Request, job: Job) -> None:
        tokenizer = job.info.tokenizer
        self.output = Output()
        self.token_count = 0
        self.finish_reason: str | None = None
        self._tokenizer, self._detokenizer = tokenizer, tokenizer.detokenizer
        stop_transitions = {"normal": [(stop, None) for stop in request.stop]}
        self._stop_state = TextStateMachine(stop_transitions).make_state()
        # A text completion keeps its reasoning and tool call markers.
        machine, self._tools, self._allows_parallel_calls = TextStateMachine(), None, True
        if isinstance(request, ChatRequest):
            machine, self._tools = make_text_state_machine(tokenizer), request.enabled_tools
            self._allows_parallel_calls = request.parallel_tool_calls
        self._marker_state = machine.make_state(job.initial_state)
        self._format_calls = server.ToolCallFormatter(
            tokenizer.tool_parser, self._tools, request.stream
        )
        self._tool_text: str | None = None
        self._has_tool_call = False

    def take_output(self) -> Output:
        """Returns the output since the previous call."""
        output, self.output = self.output, Output()
        return output

    def add_token(self, response: server.Response) -> None:
        """Sets `finish_reason` if the completion ends with this token."""
        self.token_count += 1
        finish_reason = response.finish_reason
        if response.token not in self._tokenizer.eos_token_ids:
            self._detokenizer.add_token(response.token)
            self.output.responses.append(response)
        if finish_reason is not None:
            self._detokenizer.finalize()
        self._stop_state, text, state_name = TextStateMachine.step(
            self._stop_state, self._detokenizer.last_segment
        )
        if state_name is None:
            finish_reason = "stop"
        elif finish_reason is not None:
            text += TextStateMachine.flush(self._stop_state)[1]
        self._marker_state, segments = TextStateMachine.split(self._marker_state, text)
        if finish_reason is not None:
            _, text, state_name = TextStateMachine.flush(self._marker_state)
            segments.append((state_name, text))
        for state_name, text in segments:
            if state_name == "tool":
                self._tool_text = (self._tool_text or "") + text
                continue
            self._end_tool_call(self._tokenizer.tool_call_end or "")
            if self._has_tool_call and not self._allows_parallel_calls:
                finish_reason = "stop"
                break
            if state_name == "reasoning":
                self.output.reasoning += text
            else:
                self.output.content += text
        if finish_reason is not None:
            self._end_tool_call("")
            is_tool_call = finish_reason == "stop" and self._has_tool_call
            self.finish_reason = "tool_calls" if is_tool_call else finish_reason

    def _end_tool_call(self, end_marker: str) -> None:
        """A call that is malformed, or that the request did not enable, is returned as content."""
        if (text := self._tool_text) is None:
            return
        self._tool_text, calls = None, []
        try:
            if self._tools:
                calls = [call for call in self._format_calls([text]) if call["function"]["name"]]
        except Exception as error:  # The parsers expect well-formed text, and raise any type.
            logging.warning("A tool call could not be parsed: %r", error)
        if calls:
            self.output.tool_calls += calls if self._allows_parallel_calls else calls[:1]
            self._has_tool_call = True
        else:
            self.output.content += f"{self._tokenizer.tool_call_start or ''}{text}{end_marker}"


class ResponseFormatter:
    def __init__(self, request: Request, job: Job, model_name: str) -> None:
        self._request, self._job = request, job
        self._text_offset = 0
        self._is_first_output = True
        id_prefix, object_type = "cmpl", "text_completion"
        if isinstance(request, ChatRequest):
            id_prefix = "chatcmpl"
            object_type = "chat.completion.chunk" if request.stream else "chat.completion"
        self._common_fields = {
            "id": f"{id_prefix}-{uuid.uuid4()}",
            "object": object_type,
            "created": int(time.time()),
            "model": request.model or model_name,
        }

    def format_output(self, output: Output, finish_reason: str | None) -> dict[str, Any]:
        choice: dict[str, Any] = {"index": 0, "finish_reason": finish_reason, "logprobs": None}
        if isinstance(self._request, TextRequest):
            choice["text"] = output.content
        else:
            message: dict[str, Any] = {"content": output.content}
            if self._is_first_output:  # Clients concatenate the strings of a stream's deltas.
                message["role"], self._is_first_output = "assistant", False
            if output.reasoning:
                message["reasoning"] = output.reasoning
            if output.tool_calls:
                message |= {"content": output.content or None, "tool_calls": output.tool_calls}
            choice["delta" if self._request.stream else "message"] = message
        if self._request.top_logprob_count is not None:
            choice["logprobs"] = self._format_logprobs(output)
        return self._common_fields | {"choices": [choice]}

    def format_usage(self, completion_token_count: int) -> dict[str, Any]:
        prompt_token_count = len(self._job.prompt)
        usage = {
            "prompt_tokens": prompt_token_count,
            "completion_tokens": completion_token_count,
            "total_tokens": prompt_token_count + completion_token_count,
            "prompt_tokens_details": {"cached_tokens": self._job.context.prompt_cache_count},
        }
        return self._common_fields | {"choices": [], "usage": usage}

    def _format_logprobs(self, output: Output) -> dict[str, Any]:
        entries = []
        for response in output.responses:
            alternatives = [self._format_token(t["id"], t["logprob"]) for t in response.top_tokens]
            alternatives.sort(key=lambda entry: -entry["logprob"])
            entry = self._format_token(response.token, response.logprob)
            entries.append(entry | {"top_logprobs": alternatives})
        if isinstance(self._request, ChatRequest):
            return {"content": entries}
        text_offsets = []
        for entry in entries:
            text_offsets.append(self._text_offset)
            self._text_offset += len(entry["token"])
        return {
            "tokens": [entry["token"] for entry in entries],
            "token_logprobs": [entry["logprob"] for entry in entries],
            "top_logprobs": [
                {top["token"]: top["logprob"] for top in entry["top_logprobs"]} for entry in entries
            ],
            "text_offset": text_offsets,
        }

    def _format_token(self, token_id: int, logprob: float) -> dict[str, Any]:
        text = self._job.info.tokenizer.decode([token_id])
        return {
            "id": token_id,
            "token": text,
            # A token that holds part of a UTF-8 character decodes to U+FFFD.
            "bytes": None if "\ufffd" in text else list(text.encode()),
            "logprob": logprob if math.isfinite(logprob) else _MIN_LOGPROB,
        }
