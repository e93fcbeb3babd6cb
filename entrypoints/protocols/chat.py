"""OpenAI's chat completions."""

from collections.abc import Callable
from typing import Any, ClassVar

from continuo.configs.errors import InvalidRequestError
from continuo.configs.fates import Fates, no_effect
from continuo.configs.limits import MAX_LOGPROBS
from continuo.entrypoints.protocols.bodies import Json, parse_body
from continuo.entrypoints.protocols.choices import ChoicesBody, ChoicesTranslation, by_rank
from continuo.entrypoints.protocols.service import Service
from continuo.managers.chat.conversation import Conversation
from continuo.managers.outputs import Delta, Logprob, Output, Result, ToolCall
from continuo.managers.vocabulary import Vocabulary


class ChatBody(ChoicesBody, kw_only=True):
    fates: ClassVar[Fates] = {"prompt": no_effect("messages is required, and is the whole prompt")}
    messages: list[Any]
    logprobs: bool = False
    top_logprobs: int = 0
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    tools: list[Any] | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None

    def conversation(self) -> Conversation:
        return Conversation(
            self.with_wanted_reasoning(self.messages),
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
            chat_template_kwargs=self.template_variables(),
            tools=self.tools,
            tool_choice=self.tool_choice,
            parallel_tool_calls=self.parallel_tool_calls,
        )


def check_top_logprobs(count: int) -> None:
    if not 0 <= count <= MAX_LOGPROBS:
        raise InvalidRequestError(f"top_logprobs must be from 0 to {MAX_LOGPROBS}", "top_logprobs")


def logprob_entries(
    part: Delta | Output, num_top: int, vocabulary: Vocabulary, label: Callable[[int], str]
) -> list[Json]:
    """Returns chat's entry for each token, with its `num_top` likeliest alternatives."""

    def entry(token_id: int, scored: Logprob) -> Json:
        return {"token": label(token_id), "logprob": scored.logprob, "bytes": list(vocabulary[token_id])}

    entries = []
    for token_id, step in zip(part.token_ids, part.logprobs or (), strict=False):
        top = [entry(*candidate) for candidate in by_rank(step)[:num_top]]
        entries.append(entry(token_id, step[token_id]) | {"top_logprobs": top})
    return entries


class Chat(ChoicesTranslation):
    body_type = ChatBody
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, parsed: Json, service: Service) -> None:
        body, params = parse_body(parsed, ChatBody)
        check_top_logprobs(body.top_logprobs)
        if body.top_logprobs and not body.logprobs:
            raise InvalidRequestError("top_logprobs needs logprobs to be true", "top_logprobs")
        body.set_budget(params)
        params["logprobs"] = body.top_logprobs if body.logprobs else None
        super().__init__(body, params, service)
        self.prompts = [body.conversation()]
        self._top_logprobs = body.top_logprobs
        self._name_prompts(body.rid)

    def opening(self) -> list[Json]:
        role = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return [self._chunk({"index": index, **role}) for index in self._unstarted]

    def whole(self) -> Json:
        prompt_logprobs = self._totals.results[0].prompt_logprobs
        if not (prompt_logprobs and self._choices_have_prompt_logprobs):
            return super().whole()
        self._choices_have_prompt_logprobs = False  # vLLM has them once, beside the choices
        return super().whole() | {"prompt_logprobs": prompt_logprobs}

    def _content(self, index: int, part: Delta | Output, prompt: Result | None) -> Json:
        logprobs = None
        if part.logprobs is not None:
            entries = logprob_entries(part, self._top_logprobs, self._vocabulary, self._label)
            logprobs = {"content": entries, "refusal": None}
        fields: Json = {"content": part.text} if part.text else {}
        if part.reasoning and self._shows_reasoning:
            fields["reasoning"] = fields["reasoning_content"] = part.reasoning
        if isinstance(part, Delta):
            if part.tool_calls:
                fields["tool_calls"] = [{"index": call.index} | _tool_call(call) for call in part.tool_calls]
            return {"delta": fields, "logprobs": logprobs}
        if part.tool_calls:
            fields["tool_calls"] = [_tool_call(call) for call in part.tool_calls]
        message = {"role": "assistant", "content": None if part.tool_calls else "", "refusal": None}
        return {"message": message | fields, "logprobs": logprobs}


def _tool_call(call: ToolCall) -> Json:
    if call.id is None:  # a later piece of a streamed call
        return {"function": {"arguments": call.arguments}}
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
