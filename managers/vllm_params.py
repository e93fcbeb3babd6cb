"""The fates of the keywords of vLLM's `SamplingParams` that are not parameters here."""

from collections.abc import Mapping
from typing import Any

from continuo.configs.errors import InvalidRequestError
from continuo.configs.fates import HONOURED, Fates, first_refusal, no_effect, refused

_FATES: Fates = {
    "detokenize": no_effect("the text is there in any case"),
    "flat_logprobs": no_effect("logprobs are read in the same way"),
    "skip_reading_prefix_cache": no_effect("a cache hit changes no answer"),
    **dict.fromkeys(("output_kind", "stream_interval", "skip_clone"), no_effect("it is about how results are passed")),
    "best_of": refused("ask for n outputs with logprobs, and keep the best", unless=(1,)),
    "bad_words": refused("use logit_bias, or bad_words_ids in a generation config", unless=([], ())),
    "logits_processors": refused("use logit_bias, allowed_token_ids or structured_outputs", unless=([], ())),
    "guided_decoding": refused("use structured_outputs"),
    "watermarking": refused(unless=(False,)),
    "routed_experts_prompt_start": refused(unless=(0,)),
    "extra_args": refused(unless=({},)),
    **dict.fromkeys(("logprob_token_ids", "prompt_logprob_token_ids", "prompt_logprob_start"), refused()),
    **dict.fromkeys(("repetition_detection", "trace_decode_token_ids"), refused()),
}


def without_vllm_keywords(values: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the other keywords, unless one of these asks for something that is not supported."""
    if refusal := first_refusal(values, _FATES, HONOURED):
        raise InvalidRequestError(refusal.message, refusal.name)
    return {name: value for name, value in values.items() if name not in _FATES}
