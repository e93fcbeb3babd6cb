"""OpenAI's chat completions."""

from continuo.configs.errors import InvalidRequestError
from continuo.configs.limits import MAX_LOGPROBS
from continuo.entrypoints.http.bodies import ChatBody
from continuo.entrypoints.http.exchange import Json
from continuo.managers.conversation import Conversation
from continuo.managers.outputs import Delta, Logprob, Output
from continuo.managers.vocabulary import Vocabulary


def translate_chat(body: ChatBody, params: Json) -> tuple[list[Conversation], Json]:
    if not 0 <= body.top_logprobs <= MAX_LOGPROBS:
        raise InvalidRequestError(f"top_logprobs must be from 0 to {MAX_LOGPROBS}", "top_logprobs")
    if body.top_logprobs and not body.logprobs:
        raise InvalidRequestError("top_logprobs needs logprobs to be true", "top_logprobs")
    conversation = Conversation(
        body.messages, body.add_generation_prompt, body.continue_final_message, body.chat_template_kwargs
    )
    return [conversation], params | {"logprobs": body.top_logprobs if body.logprobs else None}


class ChatDialect:
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, vocabulary: Vocabulary, top_logprobs: int) -> None:
        self._vocabulary = vocabulary
        self._top_logprobs = top_logprobs

    def opening(self) -> Json:
        return {"delta": {"role": "assistant", "content": ""}, "logprobs": None}

    def content(self, index: int, part: Delta | Output) -> Json:
        logprobs = None
        if part.logprobs is not None:
            steps = zip(part.token_ids, part.logprobs, strict=True)
            logprobs = {"content": [self._step(*step) for step in steps], "refusal": None}
        if isinstance(part, Delta):
            return {"delta": {"content": part.text} if part.text else {}, "logprobs": logprobs}
        return {"message": {"role": "assistant", "content": part.text, "refusal": None}, "logprobs": logprobs}

    def _step(self, token_id: int, step: dict[int, Logprob]) -> Json:
        likeliest = sorted(step.items(), key=lambda item: item[1].rank)[: self._top_logprobs]
        return self._entry(token_id, step[token_id]) | {"top_logprobs": [self._entry(*item) for item in likeliest]}

    def _entry(self, token_id: int, entry: Logprob) -> Json:
        return {"token": entry.decoded_token, "logprob": entry.logprob, "bytes": list(self._vocabulary[token_id])}
