"""Makes the checked request for a text or a pair of texts, of a model that pools."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from msgspec.structs import replace
from tokenizers import Tokenizer

from continuo.configs.errors import BadInputError, InvalidRequestError
from continuo.configs.model import ModelDescription
from continuo.configs.pooling import Side
from continuo.managers.chat.options import PromptOptions, Timestamp
from continuo.managers.encoding import encode_ids
from continuo.managers.messages import Request, Sampling
from continuo.managers.pooling import InputOptions, PoolingInput
from continuo.managers.pooling_template import pooling_template
from continuo.managers.pooling_tokens import Frame, Tokens, beginning_of, cut, encode_enough, pair_lengths
from continuo.managers.validation import Fields, Validator, as_list, too_long, well_formed

_TRUNCATE = "truncate_prompt_tokens"


class _Limit(NamedTuple):
    """How many tokens an input may have, and whether a longer one is cut."""

    tokens: int
    side: Side
    truncates: bool

    def check(self, length: int, fewest: int) -> None:
        """Refuses an input of `length` tokens that is too long and cannot be cut. `fewest` is the least of use."""
        if length <= self.tokens:
            return
        if not self.truncates:
            raise too_long(f"at least {length} tokens, and {_TRUNCATE} is unset", self.tokens)
        if self.tokens < fewest:
            raise InvalidRequestError(f"{_TRUNCATE} leaves no room for any text", _TRUNCATE)


class PoolingRequests:
    """Builds the requests of a model that pools."""

    def __init__(
        self,
        model: ModelDescription,
        tokenizer: Tokenizer,
        max_model_len: int,
        validator: Validator,
        options: PromptOptions,
    ) -> None:
        assert model.model_config.pooling
        pooling = model.model_config.pooling
        self._pooling = pooling
        self._reading = pooling.reading
        self._has_text = model.tokenizer is not None
        self._tokenizer = tokenizer
        self._max_model_len = max_model_len
        self._validator = validator
        self._template = pooling_template(pooling, model.tokenizer, tokenizer, options)
        # By the number of texts, and whether special tokens are added.
        self._frames = {(count, adds): Frame(tokenizer, count, adds) for count in (1, 2) for adds in (False, True)}
        if self._has_text and self._frames[2, False].num_texts < 2:
            raise BadInputError("the tokenizer has no token for the text 'a', which shows where its special tokens go")
        self._num_segments = model.model_config.num_segments
        self._has_token_types = self._reading.has_token_types and self._num_segments > 0
        num_texts = 2 if pooling.scores_pairs else 1
        highest_type = self._frames[num_texts, True].highest_type
        if self._has_token_types and highest_type >= self._num_segments:
            raise BadInputError(f"the tokenizer gives the token type {highest_type}, which type_vocab_size leaves out")

    def request(
        self, given: PoolingInput, params: dict[str, Any], sequence_ids: Iterator[int], now: Timestamp
    ) -> Request:
        """Checks and tokenises one input. Its request samples nothing, and ends with a vector."""
        given = given._replace(options=given.options._replace(now=now))
        limit = self._limit(given.options, params)
        if isinstance(given.first, str):
            tokens, pooled_from = self._from_texts(given, limit)
        else:
            tokens = self._from_ids(given, limit)
            pooled_from = 0
        ids = tokens.ids
        if self._pooling.trailing_pad_id is not None:
            last = _last_other_than(ids, self._pooling.trailing_pad_id)
            if self._pooling.methods == ("lasttoken",):
                ids = ids[: last + 1]
                pooled_from = 0
            else:
                pooled_from = last
        params = {name: value for name, value in params.items() if name != _TRUNCATE}
        request = self._validator.request(ids, params, sequence_ids, default_seed=0)
        if pooled_from >= len(ids):
            raise InvalidRequestError(
                "this model leaves its prompt out of pooling, and no other token is left", "prompt"
            )
        segments = tokens.segments if self._has_token_types else ()
        extras = replace(request.extras, segments=segments, pooled_from=pooled_from)
        return replace(request, sampling=Sampling(seed=0, max_tokens=1), extras=extras)

    def _limit(self, options: InputOptions, params: dict[str, Any]) -> _Limit:
        most = min(self._reading.lengths.get(options.task or "", self._max_model_len), self._max_model_len)
        asked = Fields(params).integer(_TRUNCATE, -1, -1)
        side = options.truncation_side or self._reading.truncation_side or "right"
        return _Limit(most if asked < 0 else min(asked, most), side, _TRUNCATE in params)

    def _from_ids(self, given: PoolingInput, limit: _Limit) -> Tokens:
        options = given.options
        for name, value in (("prompt_name", options.prompt_name), ("chat_template_kwargs", options.template_variables)):
            if value:
                raise InvalidRequestError(f"{name} needs text: token ids are taken as they are", name)
        ids = as_list("input", given.first, "text or a list of token ids")
        limit.check(len(ids), 1)
        checked = self._validator.token_ids("prompt", cut(ids, limit.tokens, limit.side))
        return self._frames[1, True].of_given_ids(checked) if self._has_token_types else Tokens(checked)

    def _from_texts(self, given: PoolingInput, limit: _Limit) -> tuple[Tokens, int]:
        """Returns the tokens, and how many of the first are left out of pooling."""
        if not self._has_text:
            raise InvalidRequestError("with --skip-tokenizer-init there is no text: send token ids", "prompt")
        options = given.options
        texts = [well_formed(text) for text in (given.first, given.second) if text is not None]
        for index, most in enumerate(options.text_limits):
            if most:
                texts[index] = beginning_of(self._tokenizer, texts[index], most)
        prompt = self._prompt(options)
        if len(texts) == 2 and self._has_token_types and self._frames[2, True].highest_type >= self._num_segments:
            raise InvalidRequestError("this model has no token type for a second text", "prompt")
        if self._template and (len(texts) == 2 or not self._pooling.labels):  # a scorer's template is for pairs
            return self._templated(texts, prompt, options, limit), 0
        for name, value in (("instruction", options.instruction), ("chat_template_kwargs", options.template_variables)):
            if value:
                raise InvalidRequestError(f"{name} is not supported: this model's input has no template", name)
        adds = self._reading.adds_special_tokens if options.add_special_tokens is None else options.add_special_tokens
        tokens = self._framed([prompt + texts[0], *texts[1:]], self._frames[len(texts), adds], limit)
        skips_prompt = prompt and not self._pooling.includes_prompt
        pooled_from = self._prompt_length(prompt, self._frames[1, adds]) if skips_prompt else 0
        return tokens, pooled_from

    def _prompt(self, options: InputOptions) -> str:
        """Returns the checkpoint's text that goes before an input, such as "query: "."""
        name = options.task if options.prompt_name is None else options.prompt_name
        return self._reading.default_prompt if name is None else self._reading.prompts.get(name, "")

    def _prompt_length(self, prompt: str, frame: Frame) -> int:
        ids = frame.around([self._encode(prompt)]).ids
        if ids and ids[-1] in self._reading.special_token_ids:  # that one comes after the input's text
            return len(ids) - 1
        return len(ids)

    def _framed(self, texts: list[str], frame: Frame, limit: _Limit) -> Tokens:
        """Tokenises one text or a pair, cuts it to the limit, and adds the special tokens."""
        encoded = [encode_enough(self._encode, text, limit.tokens, limit.side) for text in texts]
        counts = [len(ids) for ids in encoded]
        room = limit.tokens - frame.num_special_tokens
        limit.check(sum(counts) + frame.num_special_tokens, len(texts) + frame.num_special_tokens)
        if sum(counts) > room:
            lengths = pair_lengths(self._encode, texts, counts, room) if len(texts) == 2 else (room,)
            encoded = [cut(ids, length, limit.side) for ids, length in zip(encoded, lengths, strict=True)]
        return frame.around(encoded)

    def _templated(self, texts: list[str], prompt: str, options: InputOptions, limit: _Limit) -> Tokens:
        """Tokenises the texts inside the template. A cut keeps the tokens that the template ends with."""
        assert self._template
        if options.add_special_tokens:
            message = "add_special_tokens is not supported: this model's template writes them"
            raise InvalidRequestError(message, "add_special_tokens")
        ids = self._template.encode(texts, prompt, options, limit.tokens, limit.side)
        if len(ids) >= limit.tokens:
            suffix = self._template.suffix(prompt, options)
            limit.check(len(ids), len(suffix) + 1)
            ids = cut(ids, limit.tokens, limit.side)[: max(limit.tokens - len(suffix), 0)] + suffix
        return self._frames[1, False].around([ids])

    def _encode(self, text: str) -> list[int]:
        return encode_ids(self._tokenizer, text)


def _last_other_than(ids: list[int], pad_id: int) -> int:
    """Returns the index of the last token that is not padding, or 0."""
    return next((index for index in reversed(range(len(ids))) if ids[index] != pad_id), 0)
