"""Gives a chat reply's text as the model wrote it, since the engine takes reasoning and tool calls out of it."""

from msgspec.structs import replace

from continuo.managers.detokenizer.manager import DetokenizerManager
from continuo.managers.messages import Choice, Finish, TextOptions, TokenBatch
from continuo.managers.outputs import Output
from continuo.managers.vocabulary import Vocabulary


def whole_text(output: Output, options: TextOptions, vocabulary: Vocabulary) -> str:
    """Decodes an output's tokens again, with its request's options."""
    stop = output.stop_reason
    ends_with_stop_token = output.finish_reason in ("stop", "tool_calls") and not isinstance(stop, str)
    batch = TokenBatch(
        opened=[(Choice(0), replace(options, markers=(), reply=None, stop=()))],
        sequence_ids=[0] * len(output.token_ids),
        token_ids=output.token_ids,
        finishes={0: Finish("stop" if ends_with_stop_token else "length")},
    )
    pieces = [piece.text for piece in DetokenizerManager(vocabulary).process(batch).pieces]
    text = "".join(pieces)
    if not isinstance(stop, str):
        return text
    # The match that counts ends in the last token. Earlier ones were in the reasoning, or before min_tokens.
    start = text.find(stop, max(len(text) - len(pieces[-1]) - len(stop) + 1, 0))
    if start < 0:  # it is a special token, whose text is skipped
        return text
    return text[: start + len(stop)] if options.include_stop_str_in_output else text[:start]
