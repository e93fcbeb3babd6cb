"""The tokenizer manager: prompts and parameters in, checked requests out."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from tokenizers import Tokenizer

from continuo.configs.errors import InvalidRequestError
from continuo.configs.model import ModelDescription
from continuo.managers.chat_template import ChatTemplate
from continuo.managers.conversation import Conversation
from continuo.managers.messages import Request
from continuo.managers.sampling_params import Params, given_values
from continuo.managers.validation import Validator, too_long, well_formed

_CHARS_PER_TOKEN = 8  # more than ordinary text has
_ALWAYS_WHOLE = 1 << 16  # characters
_CUT_SLACK = 64  # a cut changes how the text beside it is tokenised


class TokenizerManager:
    """Safe to call from several threads."""

    def __init__(self, model: ModelDescription, tokenizer: Tokenizer, max_model_len: int) -> None:
        self._tokenizer, self._max_model_len = tokenizer, max_model_len
        self._validator = Validator(model, max_model_len)
        self._sequence_ids = itertools.count()
        spec = model.tokenizer
        self._template = ChatTemplate(spec.chat_template, spec.special_tokens) if spec and spec.chat_template else None
        self._has_text = spec is not None

    def prepare(self, prompts: Sequence[Any], params: Sequence[Params]) -> list[Request]:
        """Each prompt is text, token ids or a `Conversation`. One bad prompt refuses them all."""
        requests = []
        for index, (prompt, own_params) in enumerate(zip(prompts, params, strict=True)):
            try:
                token_ids = self._token_ids(prompt, "truncate_prompt_tokens" in given_values(own_params))
                requests.append(self._validator.request(token_ids, own_params, self._sequence_ids))
            except InvalidRequestError as error:
                where = f"prompt {index}: " if len(prompts) > 1 else ""
                param = "messages" if error.param == "prompt" and isinstance(prompt, Conversation) else error.param
                raise InvalidRequestError(well_formed(f"{where}{error}"), param, error.code) from None
        return requests

    def _token_ids(self, prompt: Any, truncates: bool) -> Any:
        if isinstance(prompt, Mapping) and set(prompt) == {"prompt_token_ids"}:
            return prompt["prompt_token_ids"]
        if isinstance(prompt, Mapping) and set(prompt) == {"prompt"}:
            prompt = prompt["prompt"]
        if isinstance(prompt, str | Conversation) and not self._has_text:
            raise InvalidRequestError("with --skip-tokenizer-init, a prompt must be token ids", "prompt")
        if isinstance(prompt, str):
            return self._encode_bounded(prompt, truncates, add_special_tokens=True)
        if not isinstance(prompt, Conversation):
            return prompt
        if self._template is None:
            raise InvalidRequestError(
                "this model has no chat template: send a plain prompt, or start it with --chat-template", "messages"
            )
        # The template writes any BOS.
        return self._encode_bounded(self._template.render(prompt), truncates, add_special_tokens=False)

    def _encode_bounded(self, text: str, truncates: bool, add_special_tokens: bool) -> Any:
        """Tries ever longer ends of a huge text first, so the cost follows the context's length and not the text's."""
        window = max(_CHARS_PER_TOKEN * self._max_model_len, _ALWAYS_WHOLE)
        while window < len(text):
            ids = self._encode(text[-window:], add_special_tokens)
            if len(ids) > self._max_model_len + _CUT_SLACK:
                if truncates:
                    return ids
                raise too_long(
                    f"{len(text)} characters, which is over {len(ids) - _CUT_SLACK} tokens", self._max_model_len
                )
            window *= 2
        return self._encode(text, add_special_tokens)

    def _encode(self, text: str, add_special_tokens: bool) -> Any:
        # Unlike `encode`, the batch form releases the GIL.
        return self._tokenizer.encode_batch_fast([well_formed(text)], add_special_tokens=add_special_tokens)[0].ids
