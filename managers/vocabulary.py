"""The bytes that each token stands for. With them, decoding needs no window of earlier tokens."""

import contextlib
import json
import re
from typing import Any

from tokenizers import Tokenizer, models

from continuo.configs.tokenizer import TokenizerSpec

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


def build_tokenizer(spec: TokenizerSpec | None) -> Tokenizer:
    """Loads a tokenizer that neither truncates nor pads."""
    if spec is None:
        return Tokenizer(models.BPE())  # it has no tokens, so every id decodes as nothing
    tokenizer = Tokenizer.from_str(spec.serialized)
    tokenizer.no_truncation()
    tokenizer.no_padding()
    tokenizer.encode_special_tokens = spec.split_special_tokens
    return tokenizer


def _byte_level_alphabet() -> dict[str, int]:
    """Maps byte-level BPE's characters to bytes. Printable bytes are themselves, and the others start at U+0100."""
    printable = [byte for byte in range(256) if chr(byte).isprintable() and byte != 0x20]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {chr(0x100 + i): byte for i, byte in enumerate(others)}


_ALPHABET = _byte_level_alphabet()


def _decoder_kinds(decoder: dict[str, Any]) -> set[str]:
    return {decoder["type"]}.union(*map(_decoder_kinds, decoder.get("decoders", ())))


class Vocabulary(dict[int, bytes]):
    """Maps a token id to its bytes in the middle of a text. An id with no token has none."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._added = tokenizer.get_added_tokens_decoder()
        self.special_ids = frozenset(token_id for token_id, token in self._added.items() if token.special)
        decoder = tokenizer.decoder
        self._kinds = _decoder_kinds(json.loads(decoder.__getstate__())) if decoder else set()

    def text(self, token_id: int) -> str:
        return self[token_id].decode(errors="replace")

    def label(self, token_id: int) -> str:
        """Returns a token's name in logprobs: its text, or its bytes in OpenAI's form if the text is ambiguous."""
        data = self[token_id]
        if not data:
            return f"token_id:{token_id}"
        with contextlib.suppress(UnicodeDecodeError):
            if not self._is_spare_byte(token_id):
                return data.decode()
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def name(self, token_id: int) -> str:
        """Returns a token as the tokenizer's files spell it."""
        return self._tokenizer.id_to_token(token_id) or ""

    def id_of(self, name: str) -> int | None:
        """Returns the id of the token that has this `name`, if there is one."""
        token_id: int | None = self._tokenizer.token_to_id(name)
        return token_id

    def _is_spare_byte(self, token_id: int) -> bool:
        """Returns whether this is a SentencePiece byte token for a character that also has an ordinary token."""
        if len(self[token_id]) != 1 or "ByteFallback" not in self._kinds:
            return False
        twin = self._tokenizer.token_to_id(self.text(token_id).replace(" ", "▁"))
        return twin not in (None, token_id)

    def __missing__(self, token_id: int) -> bytes:
        data = self._look_up(token_id)
        self[token_id] = data
        return data

    def _look_up(self, token_id: int) -> bytes:
        token: str | None = self._tokenizer.id_to_token(token_id)
        if token is None:
            return b""
        if token_id in self.special_ids:
            return str(self._added[token_id].content).encode()
        if "ByteLevel" in self._kinds:
            if token_id in self._added or not _ALPHABET.keys() >= set(token):
                return token.encode()
            return bytes(_ALPHABET[char] for char in token)
        if "ByteFallback" in self._kinds and (match := _BYTE_TOKEN.fullmatch(token)):
            return bytes.fromhex(match[1])
        decoder = self._tokenizer.decoder
        if decoder is None:
            return f" {token}".encode()
        # Decoders treat a text's first token specially, so decode this one after another.
        return str(decoder.decode(["a", token])).removeprefix(decoder.decode(["a"])).encode()
