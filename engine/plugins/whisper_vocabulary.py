"""Whisper's special tokens and languages. They come from the tokenizer, since a generation config may lack them."""

import re
from collections.abc import Sequence
from typing import Any

from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

from continuo.configs.errors import BadInputError

_MULTILINGUAL_VOCAB_SIZE = 51865  # an English-only model has one token fewer
# The ISO codes for which Whisper has another.
_WHISPERS_CODES = {"jv": "jw", "nb": "no", "fil": "tl", "iw": "he", "in": "id", "ji": "yi", "cmn": "zh"}


class Vocabulary:
    def __init__(self, tokenizer: Any, config: Any, generation_config: Any) -> None:
        self._tokenizer = tokenizer
        self._max_prompt_tokens: int = config.max_target_positions // 2  # 224, as in OpenAI's API
        self._ids: dict[str, int] = tokenizer.get_vocab()
        self.end = self._id_of("endoftext")
        self.start = self._id_of("startoftranscript")
        self.no_timestamps = self._id_of("notimestamps")
        self.no_speech = self.no_timestamps - 1  # tokenizers differ in this token's name
        self.first_timestamp = self.no_timestamps + 1
        self._start_of_prompt = self._id_of("startofprev")
        self._transcribe = self._id_of("transcribe")
        self.is_multilingual = getattr(
            generation_config, "is_multilingual", config.vocab_size >= _MULTILINGUAL_VOCAB_SIZE
        )
        codes = LANGUAGES if self.is_multilingual else ["en"]
        self.languages = {code: self._id_of(code) for code in codes if f"<|{code}|>" in self._ids}
        # A model that was tuned for one language names it.
        self._default_language: str | None = getattr(generation_config, "language", None)

    def _id_of(self, name: str) -> int:
        token = f"<|{name}|>"
        if token not in self._ids:
            raise BadInputError(f"its tokenizer is not Whisper's: it has no token {token}")
        return self._ids[token]

    def candidates(self, language: str | None, languages: Sequence[str]) -> list[str]:
        """Returns the codes of the languages that a request's speech may be in."""
        names = [language] if language else list(languages)
        if not names and self._default_language:
            names = [self._default_language.strip("<|>")]
        if not names or "auto" in map(str.lower, names):
            return list(self.languages)
        return [self._code_of(name) for name in names]

    def _code_of(self, language: str) -> str:
        name = language.strip().lower()
        code: str = TO_LANGUAGE_CODE.get(name) or re.split("[-_]", name)[0]
        code = _WHISPERS_CODES.get(code, code)
        if code not in self.languages:
            raise BadInputError(f"this model does not know the language {language[:40]!r}; give a code such as en")
        return code

    def task_ids(self, language: str) -> list[int]:
        """Returns the tokens that ask for a transcript in a language."""
        return [self.start, self.languages[language], self._transcribe] if self.is_multilingual else [self.start]

    def prompt_ids(self, prompt: str | None, keywords: Sequence[str]) -> list[int]:
        """Returns the tokens of a prompt and keywords. A long prompt keeps only its end, but keywords must all fit."""
        keyword_ids = self._encode(", ".join(keywords))
        if len(keyword_ids) > self._max_prompt_tokens:
            raise BadInputError(f"keywords has {len(keyword_ids)} tokens, and the limit is {self._max_prompt_tokens}")
        ids = (self._encode(prompt or "") + keyword_ids)[-self._max_prompt_tokens :]
        return [self._start_of_prompt, *ids] if ids else []

    def _encode(self, text: str) -> list[int]:
        if not text.strip():
            return []
        pieces = re.split(r"(?<=<)(?=\|)", " " + text.strip())  # so that no piece spells a special token
        return [token for ids in self._tokenizer(pieces, add_special_tokens=False).input_ids for token in ids]

    def text_of(self, tokens: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(tokens), skip_special_tokens=True))
