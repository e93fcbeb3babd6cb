"""Reads replies with the parser, and makes a real engine say a given text."""

import contextlib
import json
from unittest import mock

from msgspec.structs import replace

from continuo.managers.replies.parser import ReplyParser
from continuo.managers.token_rules import TokenRules
from continuo.managers.tokenizer import TokenizerManager
from support.checkpoints import EOS


def parsed(expected, chunks, is_cut=False):
    """Returns the parts of a reply, with neighbours of one kind joined."""
    parser = ReplyParser(expected)
    parts = [part for chunk in chunks for part in parser.feed(chunk)] + parser.feed("", is_last=True, is_cut=is_cut)
    joined = []
    for kind, text in parts:
        if joined and kind != "call" and joined[-1][0] == kind:
            joined[-1] = (kind, joined[-1][1] + text)
        else:
            joined.append((kind, text))
    return joined


def meaning(parts):
    """Returns the reasoning, the answer and the calls. Arguments are JSON with sorted keys, since True == 1."""
    reasoning, answer = ("".join(text for own, text in parts if own == kind) for kind in ("reasoning", "text"))
    names, arguments = ([text for own, text in parts if own == kind] for kind in ("call", "arguments"))
    return reasoning, answer, canonical(zip(names, map(json.loads, arguments), strict=True))


def canonical(calls):
    return [(name, json.dumps(arguments, sort_keys=True)) for name, arguments in calls]


@contextlib.contextmanager
def saying(engine, text):
    """Forces every reply to be `text` and an EOS token, where a grammar allows. Yields a list of the prompts."""
    prompts = []
    script = [*engine.client.tokenizer.tokenize(text, add_special_tokens=False), EOS] if text else [EOS]
    prepare = TokenizerManager._request

    def scripted(*arguments):
        request = yield from prepare(*arguments)
        prompts.append(request.prompt_token_ids)
        forced = tuple((len(request.prompt_token_ids) + at, (token_id,)) for at, token_id in enumerate(script))
        rules = replace(request.sampling.rules or TokenRules(), forced_at=forced)
        return replace(request, sampling=replace(request.sampling, rules=rules))

    with mock.patch.object(TokenizerManager, "_request", scripted):
        yield prompts
