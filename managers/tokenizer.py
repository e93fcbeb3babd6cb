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
from continuo.managers.sampling_params import Params
from continuo.managers.validation import Validator, well_formed


class TokenizerManager:
    """Safe to call from several threads."""

    def __init__(self, model: ModelDescription, tokenizer: Tokenizer, max_model_len: int) -> None:
        self._tokenizer = tokenizer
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
                requests.append(self._validator.request(self._token_ids(prompt), own_params, self._sequence_ids))
            except InvalidRequestError as error:
                where = f"prompt {index}: " if len(prompts) > 1 else ""
                param = "messages" if error.param == "prompt" and isinstance(prompt, Conversation) else error.param
                raise InvalidRequestError(well_formed(f"{where}{error}"), param, error.code) from None
        return requests

    def _token_ids(self, prompt: Any) -> Any:
        if isinstance(prompt, Mapping) and set(prompt) == {"prompt_token_ids"}:
            return prompt["prompt_token_ids"]
        if isinstance(prompt, Mapping) and set(prompt) == {"prompt"}:
            prompt = prompt["prompt"]
        if isinstance(prompt, str | Conversation) and not self._has_text:
            raise InvalidRequestError("with --skip-tokenizer-init, a prompt must be token ids", "prompt")
        if isinstance(prompt, str):
            return self._encode(prompt, add_special_tokens=True)
        if not isinstance(prompt, Conversation):
            return prompt
        if self._template is None:
            raise InvalidRequestError(
                "this model has no chat template: send a plain prompt, or start it with --chat-template", "messages"
            )
        return self._encode(self._template.render(prompt), add_special_tokens=False)  # the template writes any BOS

    def _encode(self, text: str, add_special_tokens: bool) -> Any:
        # Unlike `encode`, the batch form releases the GIL.
        return self._tokenizer.encode_batch_fast([well_formed(text)], add_special_tokens=add_special_tokens)[0].ids
