"""Gives a request its `thinking_token_budget`: once that is spent, the next token closes the reasoning."""

from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace
from tokenizers import Tokenizer

from continuo.configs.errors import InvalidRequestError
from continuo.managers.messages import Request
from continuo.managers.token_rules import ThinkingBudget, TokenRules
from continuo.managers.validation import thinking_budget

_NAME = "thinking_token_budget"


def with_thinking_budget(request: Request, params: Mapping[str, Any], tokenizer: Tokenizer, is_chat: bool) -> Request:
    """Returns the request with a token rule for its budget, if it has one that can take effect."""
    tokens = thinking_budget(params)
    if tokens is None:
        return request
    if not is_chat:
        raise InvalidRequestError(f"{_NAME} needs chat messages", _NAME, "unsupported_parameter")
    reply = request.reply
    sampling = request.sampling
    # A tag that is the reply's very last token would leave no room for an answer.
    if not (reply and reply.reasoning_tags) or tokens >= sampling.max_tokens - 1:
        return request
    opening_id, closing_id = map(tokenizer.token_to_id, reply.reasoning_tags)
    if opening_id is None or closing_id is None:
        message = f"{_NAME} (budget_tokens) is not supported by this model, whose reasoning tags are not single tokens"
        raise InvalidRequestError(message, _NAME, "unsupported_parameter")
    budget = ThinkingBudget(tokens, None if reply.begins_reasoning else opening_id, closing_id)
    rules = replace(sampling.rules or TokenRules(), thinking=budget)
    return replace(request, sampling=replace(sampling, rules=rules))
