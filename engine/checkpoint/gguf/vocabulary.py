"""Writes tokenizer.json and tokenizer_config.json from a GGUF model's `tokenizer.` keys."""

import functools
import json
from typing import Annotated, Any, Literal

import msgspec
from gguf import TokenType

from continuo.configs.errors import BadInputError
from continuo.engine.checkpoint.gguf.header import shown
from continuo.engine.checkpoint.gguf.metadata import GGUFModel, Json, Keys
from continuo.engine.checkpoint.gguf.pre_tokenizers import PRE_TOKENIZERS
from continuo.engine.checkpoint.tokenizer_keys import FROM_GGUF

_Score = Annotated[float, msgspec.Meta(le=1e38)]  # which NaN is not

_ADVICE = "; --tokenizer takes the source model's in its place"
_SPACE = "\u2581"
_LONGEST_PIECE = 512  # SentencePiece trains none that is longer
_NAMED_TOKENS = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding", "sep": "seperator", "mask": "mask"}
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}  # for a file that does not state them
_INFILL_TOKENS = ("fim_pre", "fim_suf", "fim_mid", "fim_pad", "fim_rep", "fim_sep", "prefix", "suffix", "middle")
# A file names one EOS token, where a generation config may list several. llama.cpp knows the others by their texts.
_END_TOKENS = frozenset({
    "</s>", "<eos>", "<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>",
    "<|return|>", "<|call|>", "<end_of_turn>", "<turn|>", "<|tool_response>", "<end_of_utterance>", "<EOT>",
    "<｜end\u2581of\u2581sentence｜>", "[e~[",
})  # fmt: skip
# Older converters gave some of those the wrong type, so the text decides. These two are also ordinary text.
_ENDS_ONLY_AS_CONTROL = frozenset({"</s>", "<eos>"})
_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": False}


class Vocabulary:
    def __init__(self, model: GGUFModel) -> None:
        self._model = model
        self._keys = Keys(model.all_values, "tokenizer.")
        self._kind = self._keys.get("ggml.model", str, "none")
        stored: list[str] = self._keys.get("ggml.tokens", list[str], [])
        self._stored_count = len(stored)
        self._types: list[int] = self._for_each_token("ggml.token_type", int, [TokenType.NORMAL] * len(stored))
        self._tokens = self._without_padding(stored)

    def stop_ids(self) -> list[int]:
        """Returns the ids of the tokens that end a reply."""
        ids = {self._id_of(name) for name in ("eos", "eot", "eom")}
        ends = {self._tokens[index]: index for index in self._special_ids if self._tokens[index] in _END_TOKENS}
        if "<|return|>" in ends:  # in Harmony, <|end|> ends one message of a reply
            ends.pop("<|end|>", None)
        return sorted(index for index in {*ids, *ends.values()} if index is not None)

    def files(self) -> dict[str, bytes]:
        keys = self._keys
        keys.expect("ggml.model", "gpt2", "llama", "gemma4", advice=_ADVICE)
        if self._kind == "none" or not self._tokens:
            raise BadInputError(f"it has no tokenizer{_ADVICE}")
        for name in ("ggml.normalizer.lowercase", "ggml.normalizer.strip_accents", "ggml.remove_extra_whitespaces"):
            keys.expect(name, False, advice=_ADVICE)
        tokenizer = self._byte_level() if self._kind == "gpt2" else self._with_byte_fallback()
        tokenizer |= {"version": "1.0", "added_tokens": self._added_tokens()}
        config = {
            FROM_GGUF: True,
            "clean_up_tokenization_spaces": keys.get("ggml.clean_spaces", bool, False),
            "chat_template": self._templates(),
            **self._named_tokens(),
        }
        keys.skip(*(f"ggml.{name}_token_id" for name in (*_INFILL_TOKENS, "cls", "eot", "eom")))
        keys.skip("ggml.scores", "ggml.merges", "ggml.pre")  # each kind of tokenizer reads those that it needs
        keys.skip("ggml.add_sep_token")  # it goes between a pair of texts, which only a reranker takes
        keys.skip("ggml.suppress_tokens")  # generation.py reads it
        keys.check_all_read(_ADVICE)
        named = {"tokenizer.json": tokenizer, "tokenizer_config.json": config}
        return {name: json.dumps(values, ensure_ascii=False).encode() for name, values in named.items()}

    def _without_padding(self, tokens: list[str]) -> list[str]:
        """Returns the tokens, less those that only pad the vocabulary to the embedding's size."""
        while tokens and self._types[len(tokens) - 1] == TokenType.UNUSED and tokens[-1].startswith("[PAD"):
            tokens.pop()
        return [token or f"[EMPTY_{index}]" for index, token in enumerate(tokens)]

    @functools.cached_property
    def _ids(self) -> dict[str, int]:
        ids = {token: index for index, token in enumerate(self._tokens)}
        if len(ids) != len(self._tokens):
            repeated = next(token for index, token in enumerate(self._tokens) if ids[token] != index)
            raise BadInputError(f"its vocabulary has the token {shown(repeated)} twice{_ADVICE}")
        return ids

    @functools.cached_property
    def _special_ids(self) -> set[int]:
        # Gemma 4's converter stores some control tokens as user-defined, so that llama.cpp prints them.
        kinds = {TokenType.CONTROL, TokenType.UNKNOWN, *([TokenType.USER_DEFINED] if self._kind == "gemma4" else [])}
        ends = _END_TOKENS - _ENDS_ONLY_AS_CONTROL
        return self._ids_of_types(kinds) | {index for index, token in enumerate(self._tokens) if token in ends}

    def _ids_of_types(self, kinds: set[TokenType]) -> set[int]:
        return {index for index in range(len(self._tokens)) if self._types[index] in kinds}

    def _for_each_token(self, name: str, kind: Any, *default: Any) -> Any:
        values = self._keys.get(name, list[kind], *default)
        if len(values) != self._stored_count:
            raise BadInputError(f"its tokenizer.{name} has {len(values)} values for {self._stored_count} tokens")
        return values

    def _id_of(self, name: str) -> int | None:
        default = _SENTENCEPIECE_IDS.get(name) if self._kind == "llama" else None
        token_id: int | None = self._keys.get(f"ggml.{name}_token_id", int, default)
        return token_id if token_id is not None and 0 <= token_id < len(self._tokens) else None  # -1 stands for none

    def _byte_level(self) -> Json:
        keys = self._keys
        name = keys.get("ggml.pre", str, "default")
        if name not in PRE_TOKENIZERS:
            raise BadInputError(f"its pre-tokenizer {shown(name)}, in tokenizer.ggml.pre, is not supported{_ADVICE}")
        pre = PRE_TOKENIZERS[name]
        keys.skip("ggml.add_space_prefix")  # the converter chose the name by what the source really does
        splits = [
            {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
            for pattern in pre.patterns
        ]
        return {
            "normalizer": {"type": "NFC"} if keys.get("ggml.normalizer.nfc", bool, pre.is_nfc) else None,
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, _BYTE_LEVEL]},
            "model": self._bpe(self._stored_merges()) | {"ignore_merges": pre.ignores_merges},
            "post_processor": self._post_processor(pre.adds_bos),
            "decoder": _BYTE_LEVEL,
        }

    def _with_byte_fallback(self) -> Json:
        """SentencePiece's BPE, and Gemma 4's, which differs in that its merges are stored."""
        keys = self._keys
        is_sentencepiece = self._kind == "llama"
        scheme = "always" if keys.get("ggml.add_space_prefix", bool, is_sentencepiece) else "never"
        if scheme == "always":
            scheme = keys.get("ggml.metaspace.prepend_scheme", Literal["always", "first", "never"], scheme)
        keys.skip("ggml.metaspace.prepend_scheme")
        normalizers: list[Json] = [{"type": "NFC"}] if keys.get("ggml.normalizer.nfc", bool, False) else []
        if scheme == "always":
            normalizers.append({"type": "Prepend", "prepend": _SPACE})
        normalizers.append({"type": "Replace", "pattern": {"String": " "}, "content": _SPACE})
        only_first = {"type": "Metaspace", "replacement": _SPACE, "prepend_scheme": "first", "split": False}
        decoders: list[Json] = [{"type": "Replace", "pattern": {"String": _SPACE}, "content": " "}]
        decoders += [{"type": "ByteFallback"}, {"type": "Fuse"}]
        if scheme != "never":
            decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
        unknown = self._id_of("unknown")
        options = {
            "byte_fallback": True,
            "fuse_unk": True,
            "unk_token": None if unknown is None else self._tokens[unknown],
        }
        return {
            "normalizer": {"type": "Sequence", "normalizers": normalizers},
            "pre_tokenizer": only_first if scheme == "first" else None,
            "model": self._bpe(self._merges_by_score() if is_sentencepiece else self._stored_merges()) | options,
            "post_processor": self._post_processor(adds_bos=True),
            "decoder": {"type": "Sequence", "decoders": decoders},
        }

    def _bpe(self, merges: list[tuple[str, str]]) -> Json:
        return {"type": "BPE", "vocab": self._ids, "merges": merges}

    def _stored_merges(self) -> list[tuple[str, str]]:
        ids = self._ids
        merges = []
        for merge in self._keys.get("ggml.merges", list[str]):
            left, _, right = merge.partition(" ")
            if left not in ids or right not in ids or left + right not in ids:
                raise BadInputError(f"its merge {shown(merge)} has a token that is not in its vocabulary{_ADVICE}")
            merges.append((left, right))
        return merges

    def _merges_by_score(self) -> list[tuple[str, str]]:
        """SentencePiece joins the neighbours that make the piece of the highest score, and of those the leftmost."""
        ids = self._ids
        pieces = sorted(self._ids_of_types({TokenType.NORMAL}))
        scores = self._for_each_token("ggml.scores", _Score, [0.0] * self._stored_count)
        if len({scores[index] for index in pieces}) == 1:
            # A converter that had only tokenizer.json. Pieces are in the order of their scores, but for runs of spaces.
            scores = [-index if token.strip(_SPACE) else -len(ids) for index, token in enumerate(self._tokens)]
        ranked = [
            (-scores[index], -length, token[:length], token[length:])
            for index in pieces
            for token in [self._tokens[index]]
            for length in range(1, min(len(token), _LONGEST_PIECE))
            if token[:length] in ids and token[length:] in ids
        ]
        return [(left, right) for _, _, left, right in sorted(ranked)]

    def _post_processor(self, adds_bos: bool) -> Json:
        """Adds the BOS and EOS tokens that the file asks for."""
        ends: dict[str, list[int]] = {}
        for name, default in (("bos", adds_bos), ("eos", False)):
            token_id = self._id_of(name)
            is_added = self._keys.get(f"ggml.add_{name}_token", bool, default and token_id is not None)
            is_added |= name == "bos" and self._kind == "gemma4"  # published files say no, and llama.cpp overrules them
            if is_added and token_id is None:
                raise BadInputError(f"it has add_{name}_token, and no valid tokenizer.ggml.{name}_token_id{_ADVICE}")
            ends[name] = [token_id] if is_added and token_id is not None else []

        def around(sequence: str, type_id: int) -> list[Json]:
            bos, eos = (
                [{"SpecialToken": {"id": self._tokens[i], "type_id": type_id}} for i in ends[end]] for end in ends
            )
            return [*bos, {"Sequence": {"id": sequence, "type_id": type_id}}, *eos]

        texts = {self._tokens[index]: index for ids in ends.values() for index in ids}
        return {
            "type": "TemplateProcessing",
            "single": around("A", 0),
            "pair": around("A", 0) + around("B", 1),
            "special_tokens": {text: {"id": text, "ids": [index], "tokens": [text]} for text, index in texts.items()},
        }

    def _added_tokens(self) -> list[Json]:
        # Phi-3's tokens take the white space that follows them, which no key says.
        is_phi3 = self._model.architecture == "phi3" and self._kind == "llama"
        return [
            {
                "id": index,
                "content": self._tokens[index],
                "special": index in self._special_ids,
                "rstrip": is_phi3 and self._tokens[index] not in ("<unk>", "<s>", "<|endoftext|>"),
                **dict.fromkeys(["single_word", "lstrip", "normalized"], False),
            }
            for index in sorted(self._special_ids | self._ids_of_types({TokenType.USER_DEFINED}))
        ]

    def _named_tokens(self) -> dict[str, str]:
        """Returns bos_token and the like. An ordinary token is left out, since naming it would make it special."""
        ids = {name: self._id_of(stored_name) for name, stored_name in _NAMED_TOKENS.items()}
        return {
            f"{name}_token": self._tokens[index]
            for name, index in ids.items()
            if index is not None and self._types[index] != TokenType.NORMAL
        }

    def _templates(self) -> list[Json] | None:
        keys = self._keys
        keys.skip("chat_templates")  # the names of those that follow
        names = [name for name in keys.values if name.partition(".")[0] == "chat_template"]
        return [
            {"name": name.partition(".")[2] or "default", "template": keys.get(name, str)} for name in names
        ] or None
