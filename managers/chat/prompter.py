"""Turns a conversation into a prompt's text, and says how to read and constrain the reply."""

import dataclasses
from typing import NamedTuple

from tokenizers import Tokenizer

from continuo.configs.errors import InvalidRequestError
from continuo.configs.tokenizer import TokenizerSpec
from continuo.managers.chat.control_tokens import ControlTokens
from continuo.managers.chat.conversation import Conversation, Message, plain_messages, with_prefix
from continuo.managers.chat.escaping import Escaper
from continuo.managers.chat.formats import TOOL_FORMATS, reasoning_tags, tool_format_name
from continuo.managers.chat.options import PromptOptions
from continuo.managers.chat.reply_grammar import ReplyGrammar
from continuo.managers.chat.template import ChatTemplate, template_variables
from continuo.managers.chat.tool_prompt import ToolPrompt
from continuo.managers.chat.tools import Tool, Toolbox, toolbox
from continuo.managers.encoding import encode_ids
from continuo.managers.messages import ReplyFormat
from continuo.managers.vision.placeholders import Placeholders


class ChatPrompt(NamedTuple):
    text: str  # it may be escaped, so only `Prompter.encode` can tokenise it
    reply: ReplyFormat
    tools: Toolbox | None


class _TemplateInputs(NamedTuple):
    conversation: Conversation
    messages: list[Message]
    tools: list[Tool]


class Prompter:
    """Renders and tokenises conversations with one chat template. Safe to call from several threads."""

    def __init__(
        self, spec: TokenizerSpec, tokenizer: Tokenizer, options: PromptOptions, images: Placeholders | None
    ) -> None:
        assert spec.chat_template is not None
        self.marks = options.marks
        self._tokenizer = tokenizer
        self._template = ChatTemplate(spec.chat_template, spec.special_tokens, options, images)
        self._tool_template = self._template
        if spec.tool_template:
            self._tool_template = ChatTemplate(spec.tool_template, spec.special_tokens, options, images)

        tool_source = spec.tool_template or spec.chat_template
        self.tool_format = tool_format_name(options.tool_parser, tool_source)
        self.reasoning_tags = reasoning_tags(options.reasoning_parser, spec.chat_template)
        self._tool_markers = TOOL_FORMATS[self.tool_format].markers
        self._tool_prompt = ToolPrompt(self._tool_template, TOOL_FORMATS[self.tool_format])

        markers = (*self._tool_markers, *(self.reasoning_tags or ()))
        added_tokens = tokenizer.get_added_tokens_decoder()
        added_ids = {token.content: token_id for token_id, token in added_tokens.items()}
        marker_ids = {text: added_ids[text] for text in markers if text in added_ids}
        self.special_ids = {text: token_id for text, token_id in marker_ids.items() if added_tokens[token_id].special}
        # llguidance also takes any added token in angle brackets for a special one.
        bracketed_ids = {text: token_id for text, token_id in marker_ids.items() if text.startswith("<")}
        self.grammar = ReplyGrammar(self.special_ids | bracketed_ids)

        sources = [spec.chat_template, tool_source]
        image_tokens = images.control_tokens if images else ()
        self._controls = ControlTokens(spec, tokenizer, self.marks, sources, [*markers, *image_tokens])
        self._escaper = None if options.allow_control_tokens else Escaper(self._controls, sources, markers)
        self._escapes_every_role = spec.escapes_every_role

    def prompt(self, conversation: Conversation) -> ChatPrompt:
        """Checks a conversation, and returns its prompt's text with the format of the reply."""
        messages = plain_messages(conversation.messages, self.marks.image)
        tools = toolbox(conversation)
        conversation = with_prefix(conversation, messages)
        text, messages = self._render(conversation, messages, tools.offered if tools else [])
        reply_so_far = messages[-1]["content"] if conversation.continue_final_message else ""
        tags, is_open = self._reasoning_state(text, reply_so_far)
        tool_markers = self._tool_markers if tools else ()
        markers = (*tool_markers, *(tags or ()))
        reply = ReplyFormat(
            reasoning_tags=tags,
            begins_reasoning=is_open,
            tool_format=self.tool_format if tools else None,
            tool_names=tuple(function["name"] for function in tools.callable) if tools else (),
            parallel_calls=not tools or tools.is_parallel,
            has_only_calls=bool(tools and tools.is_required),
            hidden=tuple(marker for marker in markers if marker in self.special_ids),
        )
        return ChatPrompt(text, reply, tools)

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        """Tokenises the text of a `ChatPrompt`."""
        if self._escaper:
            return self._controls.encode(text, add_special_tokens)
        return encode_ids(self._tokenizer, text, add_special_tokens)

    def _reasoning_state(self, text: str, reply_so_far: str) -> tuple[tuple[str, str] | None, bool]:
        """Returns the reasoning tags, unless the prompt rules reasoning out, and whether the prompt has opened it."""
        if not self.reasoning_tags:
            return None, False
        opening, closing = self.reasoning_tags
        # Only the reply's own beginning counts: a user may quote a tag.
        if text.rstrip().endswith(opening) or (opening in reply_so_far and closing not in reply_so_far):
            return self.reasoning_tags, True
        if reply_so_far or text.rstrip().endswith(closing):
            return None, False
        return self.reasoning_tags, False

    def _render(
        self, conversation: Conversation, messages: list[Message], tools: list[Tool]
    ) -> tuple[str, list[Message]]:
        """Returns the prompt's text, and the messages as they stand in it."""
        uses_tools = tools or any("tool_calls" in message for message in messages)
        template = self._tool_template if uses_tools else self._template
        given = _TemplateInputs(conversation, messages, tools)
        safe = self._escaped(given)
        rendering = template.render(safe.conversation, *self._tool_prompt.arrange(safe.messages, safe.tools))
        if not self._escaper or safe is given:
            return rendering.text, messages
        # A template that measures or sorts texts can tell that they were escaped, and a clean prompt must not change.
        try:
            plain = template.render_like(rendering, conversation, *self._tool_prompt.arrange(messages, tools))
        except InvalidRequestError:
            return rendering.text, safe.messages
        return self._escaper.choose(plain, rendering.text), safe.messages

    def _escaped(self, given: _TemplateInputs) -> _TemplateInputs:
        """Returns the inputs escaped, or `given` itself if nothing in it could be part of a control token."""
        escaper = self._escaper
        if not escaper:
            return given
        variables = template_variables(given.conversation)
        safe_variables = dict(zip(variables, escaper.escape(list(variables.values())), strict=True))
        safe_variables |= {name: value for name, value in variables.items() if name.endswith("_token")}
        messages = escaper.escape_messages(given.messages, self._escapes_every_role)
        tools = escaper.escape(given.tools)
        if (messages, tools, safe_variables) == (given.messages, given.tools, variables):
            return given
        conversation = dataclasses.replace(given.conversation, chat_template_kwargs=safe_variables)
        return _TemplateInputs(conversation, messages, tools)
