"""Gives a request its `thinking_token_budget`: once that is spent, the reasoning is closed."""

from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace
from tokenizers import Tokenizer

from continuo.configs.errors import InvalidRequestError
from continuo.managers.encoding import encode_ids
from continuo.managers.messages import Request
from continuo.managers.replies.patterns import trigger
from continuo.managers.token_rules import ThinkingBudget, TokenRules
from continuo.managers.validation import thinking_budget

_NAME = "thinking_token_budget"


def refuse_thinking_budget(params: Mapping[str, Any]) -> None:
    """Refuses a budget for a plain prompt."""
    if thinking_budget(params) is not None:
        raise InvalidRequestError(f"{_NAME} needs chat messages", _NAME, "unsupported_parameter")


def with_thinking_budget(
    request: Request, params: Mapping[str, Any], tokenizer: Tokenizer, thinks: bool | None
) -> Request:
    """Returns the request with a token rule that closes the reasoning once its budget is spent.

    A request that wants no reasoning has a budget of 0, in case the template cannot switch it off.
    """
    asked = thinking_budget(params)
    tokens = 0 if thinks is False else asked
    reply = request.reply
    sampling = request.sampling
    # A tag that is the reply's very last token would leave no room for an answer.
    if tokens is None or not (reply and reply.format.reasoning) or tokens >= sampling.max_tokens - 1:
        return request
    if reply.has_closed_reasoning:
        return request
    reasoning = reply.format.reasoning
    closing_ids = _ids(tokenizer, reasoning.closing)
    if tokenizer.token_to_id(trigger(reasoning.closing)) != closing_ids[0]:  # its end could not be seen in the tokens
        if asked is None:
            return request
        message = f"{_NAME} (budget_tokens) is not supported by this model, whose reasoning tags are not single tokens"
        raise InvalidRequestError(message, _NAME, "unsupported_parameter")
    opening_ids = () if reply.begins_reasoning else _ids(tokenizer, reasoning.opening.rstrip())
    budget = ThinkingBudget(tokens, opening_ids, closing_ids)
    rules = replace(sampling.rules or TokenRules(), thinking=budget)
    return replace(request, sampling=replace(sampling, rules=rules))


def _ids(tokenizer: Tokenizer, text: str) -> tuple[int, ...]:
    """Tokenises a text that stands inside a reply, where a tokenizer adds no space before it."""
    whole = tokenizer.token_to_id(text)
    return (whole,) if whole is not None else tuple(encode_ids(tokenizer, text, add_special_tokens=False))
