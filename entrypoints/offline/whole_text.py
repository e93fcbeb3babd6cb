"""Gives a chat reply's text as the model wrote it, since the engine takes reasoning and tool calls out of it."""

from msgspec.structs import replace

from continuo.managers.detokenizer.manager import DetokenizerManager
from continuo.managers.messages import Choice, Finish, TextOptions, TokenBatch
from continuo.managers.outputs import Output
from continuo.managers.vocabulary import Vocabulary


def whole_text(output: Output, options: TextOptions, vocabulary: Vocabulary) -> str:
    """Decodes an output's tokens again, with its request's stop strings and options."""
    ends_with_stop_token = output.finish_reason in ("stop", "tool_calls") and not isinstance(output.stop_reason, str)
    batch = TokenBatch(
        opened=[(Choice(0), replace(options, markers=()))],
        sequence_ids=[0] * len(output.token_ids),
        token_ids=output.token_ids,
        finishes={0: Finish("stop" if ends_with_stop_token else "length")},
    )
    return "".join(piece.text for piece in DetokenizerManager(vocabulary).process(batch).pieces)
