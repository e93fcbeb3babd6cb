"""Says what one template's replies look like, and what a prompt's reply may hold."""

from collections.abc import Collection

from msgspec.structs import replace
from tokenizers import Tokenizer

from continuo.configs.errors import InvalidRequestError
from continuo.configs.tokenizer import TokenizerSpec
from continuo.managers.chat.options import PromptOptions
from continuo.managers.chat.tools import Toolbox
from continuo.managers.replies.format import ANY_VALUE, ExpectedReply, ReplyFormat, ValueTypes
from continuo.managers.replies.grammar import ReplyGrammar
from continuo.managers.replies.patterns import SPACE, trigger
from continuo.managers.replies.probes import Probes
from continuo.managers.replies.selection import FormatSources, select_format
from continuo.managers.replies.value_types import value_types

_NESTED_LEVELS = 4  # of a schema, that a format whose values nest gets types for


class Expectations:
    def __init__(
        self,
        probes: Probes,
        source: str,
        spec: TokenizerSpec,
        tokenizer: Tokenizer,
        eos_token_ids: Collection[int],
        options: PromptOptions,
    ) -> None:
        added = tokenizer.get_added_tokens_decoder()
        sources = FormatSources(
            template=source,
            response_template=spec.response_template,
            added_tokens={token.content for token in added.values()},
            eos_tokens=[added[token_id].content for token_id in eos_token_ids if token_id in added],
            tool_parser=options.tool_parser,
            reasoning_parser=options.reasoning_parser,
        )
        self.format = select_format(probes, sources)
        patterns = "\0".join(self.format.patterns)
        used = {token_id: token for token_id, token in added.items() if token.content in patterns}
        self.markers = {token.content: token_id for token_id, token in used.items() if not token.content.isspace()}
        self.special_ids = {text: token_id for text, token_id in self.markers.items() if added[token_id].special}
        # llguidance also takes any added token in angle brackets for a special one.
        bracketed = {text: token_id for text, token_id in self.markers.items() if text[0] + text[-1] == "<>"}
        self.grammar = ReplyGrammar(self.special_ids | bracketed)
        self.tags = self._tags(probes.prompt() or "")

    def _tags(self, generation_prompt: str) -> list[str]:
        """Returns the markers that stand inside a reply's text, and that cannot end a turn or begin one."""
        if self.format.text_openings:
            return []
        reasoning = self.format.reasoning
        own = (reasoning.opening, reasoning.closing) if reasoning else ()
        between_turns = self.format.turn_end + generation_prompt
        in_calls = "".join(call.start + call.tail for call in self.format.calls)
        return [text for text in self.markers if text in own or (text in in_calls and text not in between_turns)]

    def require_calls(self) -> None:
        """Refuses tools, if the model's calls would come back as text."""
        if not self.format.calls:
            message = (
                "this model's chat template has tools, but does not show how the model writes a call, so its calls "
                "could not be read; start the server with --tool-call-parser, or with another --chat-template"
            )
            raise InvalidRequestError(message, "tools", "unsupported_parameter")

    def has_opened_reasoning(self, prompt: str, reply_so_far: str) -> bool:
        reasoning = self.format.reasoning
        if not reasoning:
            return False
        opening = reasoning.opening.strip(SPACE)
        # Only the reply's own beginning counts: a user may quote a tag.
        is_continued = opening in reply_so_far and trigger(reasoning.closing) not in reply_so_far
        return is_continued or prompt.rstrip(SPACE).endswith(opening)

    def expected(self, prompt: str, reply_so_far: str, tools: Toolbox | None, streams_calls: bool) -> ExpectedReply:
        """`reply_so_far` is the text of a final message that the reply continues."""
        own = self.format if tools else replace(self.format, calls=())
        end = prompt[-1024:].rstrip(SPACE)
        begins_reasoning = self.has_opened_reasoning(end, reply_so_far)
        has_opened_text = any(end.endswith(opening.rstrip(SPACE)) for opening in own.text_openings)
        begins_text = not begins_reasoning and (bool(reply_so_far) or has_opened_text)
        # Where the answer is a message of its own, the closing also stands before the reply.
        has_closed = bool(own.reasoning and not own.text_openings and end.endswith(own.reasoning.closing))
        if begins_text:
            own = replace(own, reasoning=None)
        patterns = "\0".join(own.patterns)
        return ExpectedReply(
            format=own,
            begins_reasoning=begins_reasoning,
            has_closed_reasoning=has_closed,
            begins_text=begins_text,
            tools={function["name"]: _types(own, function) for function in tools.callable} if tools else {},
            parallel_calls=not tools or tools.is_parallel,
            has_only_calls=bool(tools and tools.is_required),
            streams_calls=streams_calls,
            hidden=tuple(text for text in self.special_ids if text in patterns),
        )


def _types(own: ReplyFormat, function: dict[str, object]) -> ValueTypes:
    """Returns the types of a tool's arguments, if the format needs them to read bare text."""
    forms = [form for call in own.calls if call.arguments and not call.arguments.quote for form in call.arguments.forms]
    if not forms:
        return ANY_VALUE
    schema = function.get("parameters")
    return value_types(schema, schema, _NESTED_LEVELS if any(form.nests for form in forms) else 1)
