"""Reads a checkpoint's generation config: its sampling defaults, and the tokens that end a sequence."""

import math
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec.structs import replace

from continuo.configs.errors import BadInputError
from continuo.configs.fates import HONOURED, Fates, first_refusal, no_effect, refused
from continuo.configs.files import read_json
from continuo.configs.model import ModelDescription
from continuo.managers.sampling_params import given_values
from continuo.managers.validation import Fields, check_defaults

_Count = Annotated[int, msgspec.Meta(ge=0)]
_Word = Annotated[list[_Count], msgspec.Meta(min_length=1)]


class _Honoured(msgspec.Struct, omit_defaults=True):
    """The keys of a generation config that are honoured, with their types."""

    do_sample: bool | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    max_new_tokens: _Count | None = None
    min_new_tokens: _Count | None = None
    min_length: int = 0
    stop_strings: str | list[str] = []
    suppress_tokens: list[int] = []
    begin_suppress_tokens: list[int] = []
    bad_words_ids: list[_Word] = []
    sequence_bias: list[tuple[_Word, float]] = []
    no_repeat_ngram_size: int = 0
    forced_bos_token_id: _Count | None = None
    forced_eos_token_id: _Count | list[_Count] | None = None


GENERATION_KEYS: Fates = {
    **dict.fromkeys([*_Honoured.__struct_fields__, "eos_token_id"], HONOURED),
    **dict.fromkeys(["num_beams", "typical_p", "guidance_scale", "encoder_repetition_penalty"], refused(unless=(1,))),
    **dict.fromkeys(["epsilon_cutoff", "eta_cutoff", "penalty_alpha"], refused(unless=(0,))),
    "encoder_no_repeat_ngram_size": refused(unless=(0,)),
    **dict.fromkeys(["token_healing", "force_bos_token_to_be_generated"], refused(unless=(False,))),
    **dict.fromkeys(["top_h", "exponential_decay_length_penalty", "watermarking_config", "max_time"], refused()),
    **dict.fromkeys(["dola_layers", "constraints", "force_words_ids", "assistant_ensemble_weight"], refused()),
    **dict.fromkeys(
        ["early_stopping", "length_penalty", "num_beam_groups", "diversity_penalty", "low_memory"],
        no_effect("only beam search and contrastive search read it, and they are refused"),
    ),
    **dict.fromkeys(
        ["use_cache", "cache_implementation", "cache_config", "max_cache_len", "prefill_chunk_size"],
        no_effect("it is about transformers' own cache"),
    ),
    **dict.fromkeys(
        ["compile_config", "disable_compile", "continuous_batching_config"], no_effect("it is about speed")
    ),
    **dict.fromkeys(
        [
            "use_mtp", "is_assistant", "num_assistant_tokens", "num_assistant_tokens_schedule", "speculation_type",
            "assistant_confidence_threshold", "assistant_early_exit", "assistant_lookbehind", "target_lookbehind",
            "prompt_lookup_num_tokens", "max_matching_ngram_size",
        ],
        no_effect("it is about drafts, which the model checks"),
    ),
    **dict.fromkeys(
        [
            "num_return_sequences", "output_attentions", "output_hidden_states", "output_scores", "output_logits",
            "return_dict_in_generate",
        ],
        no_effect("a request says what it wants back"),
    ),
    **dict.fromkeys(
        ["bos_token_id", "pad_token_id", "decoder_start_token_id"], no_effect("no prompt is empty or padded")
    ),
    # Old tools wrote 20 here, and others a training length. It would cut a chat's answers shorter with each turn.
    "max_length": no_effect("it changes no token. The context bounds a prompt and its output, as in vLLM"),
    "renormalize_logits": no_effect("it shifts all logits alike"),
    "remove_invalid_values": no_effect("logits that are not numbers fail the request"),
    **dict.fromkeys(["transformers_version", "_from_model_config", "_commit_hash"], no_effect("it is a record")),
}  # fmt: skip
_UNLISTED = no_effect("transformers' generate does not read it")
_OUR_NAMES = {"max_new_tokens": "max_tokens", "stop_strings": "stop"}
_MAY_BE_OVERRIDDEN = (
    *("temperature", "top_k", "top_p", "min_p", "max_new_tokens", "max_tokens"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
)
_REFUSAL = "refusal"  # the only key of `sampling_defaults`, if they cannot be honoured


def with_generation_config(model: ModelDescription, folder: Path, config: Any, tokenizer: Any) -> ModelDescription:
    """Adds the EOS ids and the sampling defaults. A refusal is only recorded, for `with_checked_defaults` to raise.

    `config` and `tokenizer` are transformers' own. The tokenizer is None with --skip-tokenizer-init.
    """
    file_name, stated = _read_stated(folder)
    eos_ids = set(_as_list(stated.get("eos_token_id")))
    for source in (tokenizer, config, config.get_text_config()):
        eos_ids.update(_as_list(getattr(source, "eos_token_id", None)))
    known_ids = sorted(i for i in eos_ids if isinstance(i, int) and 0 <= i < model.model_config.vocab_size)
    model = replace(model, eos_token_ids=tuple(known_ids))
    try:
        model = replace(model, sampling_defaults=_defaults(stated, model))
        check_defaults(model)
    except ValueError as error:
        return replace(model, sampling_defaults={_REFUSAL: f"in {file_name}, {error}"})
    return model


def with_checked_defaults(model: ModelDescription, generation_config: str) -> ModelDescription:
    """Applies --generation-config to the model that is served. A draft model's defaults are never read."""
    if generation_config == "vllm" or model.model_config.pooling:
        return replace(model, sampling_defaults={})
    if refusal := model.sampling_defaults.get(_REFUSAL):
        raise BadInputError(f"{refusal}. To serve the model without these defaults, give --generation-config vllm")
    return model


def with_overridden_defaults(model: ModelDescription, overrides: dict[str, Any] | None) -> ModelDescription:
    """Applies --override-generation-config. As in vLLM, its max_new_tokens is also a limit on every request."""
    if not overrides or model.model_config.pooling:
        return model
    try:
        for name in overrides.keys() - set(_MAY_BE_OVERRIDDEN):
            raise BadInputError(f"{name} cannot be set; the keys are {', '.join(_MAY_BE_OVERRIDDEN)}")
        given = given_values(overrides)
        if "max_tokens" in given:
            given["max_tokens_limit"] = given["max_tokens"]
        model = replace(model, sampling_defaults=model.sampling_defaults | given)
        Fields(given).integer("max_tokens", 1, 1)
        check_defaults(model)
    except ValueError as error:
        raise BadInputError(f"in --override-generation-config, {error}") from None
    return model


def _read_stated(folder: Path) -> tuple[str, dict[str, Any]]:
    """Returns the name of the file that transformers takes generation keys from, and the keys that are not null."""
    path = folder / "generation_config.json"
    if path.is_file():
        layers = [read_json(path)]
    else:
        path = folder / "config.json"
        config = read_json(path)
        inner = next(filter(None, map(config.get, ["decoder", "generator", "text_config"])), None)
        layers = [inner, config] if isinstance(inner, dict) else [config]
    return path.name, {name: value for layer in layers for name, value in layer.items() if value is not None}


def _defaults(values: dict[str, Any], model: ModelDescription) -> dict[str, Any]:
    """Returns the sampling defaults that the file states. transformers' fallbacks, such as top_k 50, are left out."""
    if refusal := first_refusal(values, GENERATION_KEYS, _UNLISTED):
        raise BadInputError(refusal.message)
    stated = msgspec.convert(values, _Honoured, strict=False)
    vocab_size = model.model_config.vocab_size
    if stated.do_sample is False:
        stated.temperature = 0.0
    stated.do_sample = None
    # transformers ignores these ids where the model has no such token, and never bans EOS as a bad word.
    stated.suppress_tokens = [i for i in stated.suppress_tokens if 0 <= i < vocab_size]
    stated.begin_suppress_tokens = [i for i in stated.begin_suppress_tokens if 0 <= i < vocab_size]
    stated.bad_words_ids = [
        word for word in stated.bad_words_ids if len(word) > 1 or word[0] not in model.eos_token_ids
    ]
    if stated.forced_eos_token_id is not None:
        stated.forced_eos_token_id = _as_list(stated.forced_eos_token_id)
    _check_token_ids(stated, vocab_size)
    stated.bad_words_ids += [word for word, bias in stated.sequence_bias if bias == -math.inf]
    stated.sequence_bias = [(word, bias) for word, bias in stated.sequence_bias if bias != -math.inf]
    if any(len(word) > 1 or not math.isfinite(bias) for word, bias in stated.sequence_bias):
        raise BadInputError("sequence_bias is supported only as a finite bias on one token, or as minus infinity")
    if stated.stop_strings and model.tokenizer is None:
        raise BadInputError("stop_strings needs the tokenizer, which --skip-tokenizer-init leaves out")
    return {_OUR_NAMES.get(name, name): value for name, value in msgspec.to_builtins(stated).items()}


def _check_token_ids(stated: _Honoured, vocab_size: int) -> None:
    named = {
        "bad_words_ids": [token_id for word in stated.bad_words_ids for token_id in word],
        "sequence_bias": [token_id for word, _ in stated.sequence_bias for token_id in word],
        "forced_bos_token_id": _as_list(stated.forced_bos_token_id),
        "forced_eos_token_id": _as_list(stated.forced_eos_token_id),
    }
    for name, token_ids in named.items():
        if max(token_ids, default=0) >= vocab_size:
            raise BadInputError(f"{name} has the id {max(token_ids)}, and the model has {vocab_size} tokens")


def _as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]
