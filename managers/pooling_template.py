"""Puts a text, or a query and a document, into a chat template, as sentence-transformers does."""

from collections.abc import Mapping, Sequence
from typing import Any

from tokenizers import Tokenizer

from continuo.configs.errors import BadInputError, InvalidRequestError
from continuo.configs.pooling import Pooling, Side, Templating
from continuo.configs.tokenizer import TokenizerSpec
from continuo.managers.chat.control_tokens import ControlTokens
from continuo.managers.chat.escaping import Escaper
from continuo.managers.chat.options import PromptOptions
from continuo.managers.chat.template import compile_template
from continuo.managers.encoding import encode_ids
from continuo.managers.pooling import InputOptions
from continuo.managers.pooling_tokens import encode_enough
from continuo.managers.validation import well_formed

_ROLES = {1: ("user",), 2: ("query", "document")}
_SIGNS_OF_PARTS = ("content[0]", ".type", "'type'", '"type"', "message.content[")
_INSTRUCTION_VARIABLES = ("instruction", "instruct")  # vLLM's and SGLang's


class PoolingTemplate:
    """Renders and tokenises a pooling model's inputs. A `prompt` is the checkpoint's, and goes in a system message."""

    def __init__(
        self,
        templating: Templating,
        spec: TokenizerSpec,
        tokenizer: Tokenizer,
        num_texts: int,
        options: PromptOptions,
    ) -> None:
        assert spec.chat_template
        self._template = compile_template(spec.chat_template)
        self._tokenizer = tokenizer
        self._controls = ControlTokens(spec, tokenizer, options.marks, [spec.chat_template])
        self._escaper = None if options.allow_control_tokens else Escaper(self._controls, [spec.chat_template])
        self._roles = _ROLES[num_texts]
        self._restores_suffix = templating.restores_suffix
        self._variables: dict[str, Any] = {"tools": None, "documents": None, "add_generation_prompt": False}
        self._variables["strftime_now"] = options.started.strftime
        self._variables |= spec.special_tokens | templating.variables
        self._takes_parts = templating.content_format == "structured" or (
            templating.content_format == "auto" and any(sign in spec.chat_template for sign in _SIGNS_OF_PARTS)
        )

    def check_reads_every_text(self, prompt: str) -> None:
        """Refuses a template that drops one of the texts. One made for chat may skip roles that it does not know."""
        texts = ["first"] * len(self._roles)
        for index, role in enumerate(self._roles):
            changed = [*texts[:index], "another", *texts[index + 1 :]]
            if self._render(changed, prompt, {}) == self._render(texts, prompt, {}):
                raise BadInputError(f"the chat template drops the {role!r} message, which holds an input")

    def encode(self, texts: Sequence[str], prompt: str, options: InputOptions, most: int, side: Side) -> list[int]:
        """Returns the whole input's tokens, or more than `most` from the end that is kept."""
        return encode_enough(self._encode, self._text(texts, prompt, options), most, side)

    def suffix(self, prompt: str, options: InputOptions) -> list[int]:
        """Finds the tokens that end every input, which truncation must keep."""
        if not self._restores_suffix:
            return []
        samples = (self._text([filler] * len(self._roles), prompt, options) for filler in ("0", "1 2 3 4"))
        first, second = map(self._encode, samples)
        pairs = zip(reversed(first), reversed(second), strict=False)
        length = next((index for index, (one, other) in enumerate(pairs) if one != other), 0)
        return first[len(first) - length :]

    def _text(self, texts: Sequence[str], prompt: str, options: InputOptions) -> str:
        """Renders an input so that nothing from the caller becomes a control token in `_encode`."""
        plain = self._render(texts, *self._context(prompt, options))
        escaper = self._escaper
        if not escaper:
            return plain
        variables = {name: escaper.escape(value) for name, value in (options.template_variables or {}).items()}
        escaped = options._replace(instruction=escaper.escape(options.instruction), template_variables=variables)
        safe = self._render(escaper.escape(list(texts)), *self._context(prompt, escaped))
        return escaper.choose(plain, safe)

    def _context(self, prompt: str, options: InputOptions) -> tuple[str, dict[str, Any]]:
        """Returns the system message and the call's variables. An instruction goes wherever the template reads one."""
        variables = dict(options.template_variables or {})
        if options.now:
            variables.setdefault("strftime_now", options.now.strftime)
        if options.task and "task" not in self._variables:
            variables.setdefault("task", options.task)
        if options.instruction is None:
            return prompt, variables
        texts = ["text"] * len(self._roles)
        one, other = (variables | dict.fromkeys(_INSTRUCTION_VARIABLES, text) for text in ("first", "another"))
        if self._render(texts, prompt, one) != self._render(texts, prompt, other):
            return prompt, variables | dict.fromkeys(_INSTRUCTION_VARIABLES, options.instruction)
        if self._render(texts, "first", variables) != self._render(texts, "another", variables):
            return options.instruction, variables
        raise InvalidRequestError("instruction is not supported: this model's template reads none", "instruction")

    def _render(self, texts: Sequence[str], prompt: str, variables: Mapping[str, Any]) -> str:
        turns = [("system", prompt)] if prompt else []
        turns += zip(self._roles, texts, strict=True)
        messages = [
            {"role": role, "content": [{"type": "text", "text": text}] if self._takes_parts else text}
            for role, text in turns
        ]
        try:
            return well_formed(self._template.render({**self._variables, **variables, "messages": messages}))
        except Exception as error:  # a template is a program, and can fail in any way
            raise InvalidRequestError(f"the chat template refused this input: {error}", "prompt") from None

    def _encode(self, text: str) -> list[int]:
        if self._escaper:
            return self._controls.encode(text, add_special_tokens=False)
        return encode_ids(self._tokenizer, text)


def pooling_template(
    pooling: Pooling, spec: TokenizerSpec | None, tokenizer: Tokenizer, options: PromptOptions
) -> PoolingTemplate | None:
    """Returns the template that a model's texts go into, or None if it has none."""
    templating = pooling.reading.templating
    if templating is None or spec is None:
        return None
    try:
        if not spec.chat_template:
            raise BadInputError("modality_config puts inputs into a chat template, and the model has none")
        num_texts = 2 if pooling.scores_pairs else 1
        template = PoolingTemplate(templating, spec, tokenizer, num_texts, options)
        template.check_reads_every_text(pooling.reading.default_prompt)
    except ValueError:
        if templating.is_optional:
            return None
        raise
    return template
