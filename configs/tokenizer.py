"""What the engine needs to know about a checkpoint's tokenizer."""

from typing import Any

import msgspec


class TokenizerSpec(msgspec.Struct, frozen=True, kw_only=True):
    serialized: str  # a `tokenizers.Tokenizer`, as JSON
    size: int = 0  # one more than its highest id
    split_special_tokens: bool = False
    chat_template: str | None = None
    tool_template: str | None = None  # if the model has another for conversations with tools
    response_template: dict[str, Any] | None = None  # how transformers would parse a reply
    why_no_template: str = "this model has no chat template"
    special_tokens: dict[str, str] = {}  # bos_token, eos_token and so on, for the template
    chat_control_tokens: tuple[str, ...] | None = None  # if the checkpoint lists those that are not special
    escapes_every_role: bool = False  # system and assistant messages cannot spell control tokens either
    doubles_first_space: bool = False  # SentencePiece adds its prefix space even before another
    cleans_spaces: bool = False  # decoding removes the space before punctuation
    fill_token: str | None = None  # where transformers would rearrange a prompt for infilling
