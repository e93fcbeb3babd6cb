"""Turns a text into token ids without holding up other threads."""

from tokenizers import Tokenizer


def encode_ids(tokenizer: Tokenizer, text: str, add_special_tokens: bool = False) -> list[int]:
    """Returns a text's token ids. It uses the batch form, which unlike `encode` releases the GIL."""
    ids: list[int] = tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
    return ids
