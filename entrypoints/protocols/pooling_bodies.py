"""The bodies of the embeddings, rerank and classify routes, with a fate for each field that an API defines for them."""

from typing import Any, ClassVar, Literal

from continuo.configs.fates import HONOURED, Fates, no_effect, refused
from continuo.configs.pooling import Side
from continuo.entrypoints.protocols.bodies import Body, Json
from continuo.managers import pooling, sampling_params
from continuo.managers.structured.constraints import SPELLINGS

_NO_TOKENS = "this route generates no tokens"
_NO_MEDIA = no_effect("inputs are text")
_LABEL = no_effect("it is the caller's label for the request")

# Clients often send one set of options to every route. Those that ask for a part of a reply cannot be met here.
_SAMPLING: Fates = {
    **dict.fromkeys((*sampling_params.PARAM_NAMES, *sampling_params.ALIASES), no_effect(_NO_TOKENS)),
    **dict.fromkeys(("structured_outputs", *SPELLINGS), refused(_NO_TOKENS)),
    "n": refused(_NO_TOKENS, unless=(1,)),
    "logprobs": refused(_NO_TOKENS, unless=(False,)),
    "prompt_logprobs": refused(_NO_TOKENS),
    **dict.fromkeys(
        ("return_routed_experts", "return_logits", "return_hidden_states"), refused(_NO_TOKENS, unless=(False,))
    ),
}
_SHARED: Fates = {
    **_SAMPLING,
    **dict.fromkeys((*pooling.PARAM_NAMES, "lora_path", "extra_key"), HONOURED),
    "stream": refused(unless=(False,)),
    "padding": refused("nothing is padded", unless=("do_not_pad",)),
    "user": _LABEL,
    "request_id": _LABEL,
    "rid": _LABEL,
    "media_io_kwargs": _NO_MEDIA,
    "mm_processor_kwargs": _NO_MEDIA,
}
_ONLY_INPUT: Fates = {
    "messages": refused("send text as input"),
    "chat_template": refused("start the server with --chat-template"),
    "add_generation_prompt": refused("it is for messages", unless=(False,)),
    "continue_final_message": refused("it is for messages", unless=(False,)),
}
_EMBEDDINGS: Fates = {
    **_SHARED,
    **_ONLY_INPUT,
    "embed_dtype": refused("vectors are float32", unless=("float32",)),
    "endianness": refused("vectors are little-endian", unless=("native", "little")),
    "embed_override_token_id": refused(),
    "embed_overrides": refused(),
}


class _PoolingBody(Body, kw_only=True):
    truncation_side: Side | None = None
    add_special_tokens: bool | None = None
    prompt_name: str | None = None
    chat_template_kwargs: Json | None = None
    use_activation: bool | None = None


class EmbeddingsBody(_PoolingBody, kw_only=True):
    fates: ClassVar[Fates] = _EMBEDDINGS
    input: str | list[Any]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    normalize: bool | None = None
    input_type: str | None = None


class PluginEmbeddingsBody(EmbeddingsBody, kw_only=True):
    """The embeddings body for a plugin, which is given only the texts and `dimensions`."""

    fates: ClassVar[Fates] = {
        **_EMBEDDINGS,
        **dict.fromkeys(
            (*pooling.EmbedOptions.__optional_keys__ - {"dimensions"}, "use_activation", "lora_path"),
            refused("a plugin runs this model"),
        ),
        "add_special_tokens": refused("a plugin runs this model", unless=(True,)),
        "input_type": no_effect("a plugin reads queries and documents alike"),
        "priority": no_effect("a plugin takes its calls in order"),
        **dict.fromkeys(("cache_salt", "extra_key"), no_effect("no prefix is cached")),
    }


class ClassifyBody(_PoolingBody, kw_only=True):
    fates: ClassVar[Fates] = {
        **_SHARED,
        **_ONLY_INPUT,
        **dict.fromkeys(("softmax", "activation", "normalize"), refused("use use_activation")),
    }
    input: str | list[Any] | Json


class RerankBody(_PoolingBody, kw_only=True):
    fates: ClassVar[Fates] = {
        **_SHARED,
        "rank_fields": refused("a document's text is ranked", unless=([], ["text"])),
        "max_chunks_per_doc": no_effect("a document is one chunk, which any maximum allows"),
        "relevant_spans": refused(),
        "return_embeddings": refused(unless=(False,)),
        "max_doc_length": refused("use max_tokens_per_doc"),
        "normalize": refused("use use_activation"),
        "top_k": HONOURED,
    }
    query: str
    documents: str | list[Any]
    top_n: int | None = None
    top_k: int | None = None
    truncation: bool = True
    return_documents: bool = True
    max_tokens_per_query: int | None = None
    max_tokens_per_doc: int | None = None
    instruction: str | None = None
    instruct: str | None = None


class ScoreBody(_PoolingBody, kw_only=True):
    """vLLM has several pairs of names for the two sides."""

    fates: ClassVar[Fates] = {
        **_SHARED,
        **dict.fromkeys(("softmax", "activation", "normalize"), refused("use use_activation")),
        "label_token_ids": refused("use /v1/completions with logprobs"),
    }
    queries: str | list[Any] | None = None
    documents: str | list[Any] | None = None
    items: str | list[Any] | None = None
    text_1: str | list[Any] | None = None
    text_2: str | list[Any] | None = None
    data_1: str | list[Any] | None = None
    data_2: str | list[Any] | None = None
    max_tokens_per_query: int | None = None
    max_tokens_per_doc: int | None = None
    instruction: str | None = None
