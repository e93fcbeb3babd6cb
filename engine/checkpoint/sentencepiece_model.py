"""Makes a tokenizer that was converted from tokenizer.model give SentencePiece's own ids."""

import json
from pathlib import Path
from typing import Any

from continuo.configs.errors import BadInputError
from continuo.engine.checkpoint.listing import read_optional_json

_SAMPLE = "The quick  brown fox,\tit's 12345 \uff21caf\u00e9s!\n\nA stream of \u65e5\u672c\u8a9e tokens "


def as_sentencepiece(tokenizer: Any, folder: Path) -> Any:
    """Returns a tokenizer that gives SentencePiece's ids: this one, or one that is rebuilt from tokenizer.model.

    transformers' Llama class assumes Llama's own settings, while its generic class reads them from the file.
    """
    if not _follows_sentencepiece(tokenizer, folder):
        return tokenizer
    from transformers import LlamaTokenizer, TokenizersBackend

    processor = _processor(folder)
    # `legacy` puts a prefix space after each special token. Without it, a space that is stripped there would be lost.
    strips_spaces = processor.encode(" a") == processor.encode("a")
    legacy = strips_spaces or getattr(tokenizer, "legacy", tokenizer.init_kwargs.get("legacy", True))
    options = {"legacy": legacy, "model_input_names": tokenizer.model_input_names, **tokenizer.special_tokens_map}
    sample = _SAMPLE
    for added in map(str, tokenizer.added_tokens_decoder.values()):  # which SentencePiece may not know
        sample = sample.replace(added, "")
    for tokenizer_class in (
        TokenizersBackend,
        LlamaTokenizer,
    ):  # older versions' generic class leaves out the prefix space
        candidate = tokenizer_class.from_pretrained(folder, **options)
        candidate.backend_tokenizer.post_processor = tokenizer.backend_tokenizer.post_processor
        _rank_merges_by_score(candidate.backend_tokenizer, processor)
        if strips_spaces and candidate.backend_tokenizer.pre_tokenizer is None:
            _add_rules_for_spaces(candidate.backend_tokenizer)
        if _plain_ids(candidate, sample) == processor.encode(sample):
            return candidate
    raise BadInputError(
        "transformers converts tokenizer.model to a tokenizer whose ids are not SentencePiece's; "
        "upgrade transformers, or add a tokenizer.json"
    )


def lacks_first_space(tokenizer: Any, folder: Path) -> bool:
    """Tells whether a tokenizer omits the prefix space that SentencePiece adds even before another space."""
    if not _follows_sentencepiece(tokenizer, folder):
        return False
    expected = _processor(folder).encode(" a")
    return bool(_plain_ids(tokenizer, " a") != expected and _plain_ids(tokenizer, "  a") == expected)


def _rank_merges_by_score(backend: Any, processor: Any) -> None:
    """Sorts BPE merges by score. Older versions of transformers sort by id, which merges runs of spaces too early."""
    from tokenizers.models import BPE

    model = json.loads(backend.to_str())["model"]
    if model["type"] != "BPE":
        return
    merges = sorted(map(tuple, model["merges"]), key=lambda pair: -processor.get_score(model["vocab"]["".join(pair)]))
    options = {name: model[name] for name in ("unk_token", "fuse_unk", "byte_fallback", "ignore_merges")}
    backend.model = BPE(model["vocab"], merges, **{name: value for name, value in options.items() if value})


def _add_rules_for_spaces(backend: Any) -> None:
    """Adds SentencePiece's default handling of spaces, which older versions of transformers leave out."""
    from tokenizers import Regex, decoders, normalizers, pre_tokenizers

    extra_spaces = normalizers.Replace(Regex("\\A\u2581+|\u2581+\\z|(?<=\u2581)\u2581+"), "")
    backend.normalizer = normalizers.Sequence([backend.normalizer, extra_spaces])
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="always", split=False)
    backend.decoder = decoders.Sequence([backend.decoder, decoders.Strip(" ", left=1)])


def _follows_sentencepiece(tokenizer: Any, folder: Path) -> bool:
    """Tells whether a tokenizer is meant to give the ids of tokenizer.model.

    Other classes renumber the pieces or change the text on purpose, and so does `add_prefix_space`.
    """
    if (folder / "tokenizer.json").is_file() or not (folder / "tokenizer.model").is_file():
        return False
    if read_optional_json(folder / "tokenizer_config.json").get("add_prefix_space") is False:
        return False
    with (folder / "tokenizer.model").open("rb") as file:
        is_protobuf = file.read(1) == b"\n"  # tiktoken's files have the same name
    return is_protobuf and type(tokenizer).__name__ in ("LlamaTokenizer", "TokenizersBackend")


def _processor(folder: Path) -> Any:
    from sentencepiece import SentencePieceProcessor

    return SentencePieceProcessor(model_proto=(folder / "tokenizer.model").read_bytes())


def _plain_ids(tokenizer: Any, text: str) -> Any:
    return tokenizer.backend_tokenizer.encode(text, add_special_tokens=False).ids
