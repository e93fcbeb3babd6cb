"""`LLM`: vLLM's offline API, over an `Engine`."""

import itertools
import os
from collections.abc import Mapping, Sequence
from typing import Any, Self

from tqdm import tqdm

from continuo.configs.errors import EngineError, InvalidRequestError
from continuo.entrypoints.arguments import Messages, Prompt, Tags, conversation_list, prompt_list
from continuo.entrypoints.offline.adapters import LoRARequest, RequestedAdapters
from continuo.entrypoints.offline.arguments import (
    for_each_prompt,
    refuse_other_keywords,
    split_salt,
    text_or_ids,
    tokenization_options,
)
from continuo.entrypoints.offline.beam_search import BeamSearcher, BeamSearchOutput, BeamSearchSequence, Search
from continuo.entrypoints.offline.outputs import (
    ClassificationOutput,
    ClassificationRequestOutput,
    CompletionOutput,
    EmbeddingOutput,
    EmbeddingRequestOutput,
    RequestOutput,
    ScoringOutput,
    ScoringRequestOutput,
)
from continuo.entrypoints.offline.params import (
    BeamSearchParams,
    PoolingParams,
    default_params,
    set_fields,
    with_vllms_defaults,
)
from continuo.entrypoints.offline.whole_text import whole_text
from continuo.entrypoints.sync_engine import Engine
from continuo.entrypoints.sync_stream import Stream
from continuo.managers.chat.conversation import Conversation
from continuo.managers.messages import Request
from continuo.managers.outputs import Result
from continuo.managers.sampling_params import Params, SamplingParams, set_once
from continuo.managers.scoring import Scorer
from continuo.managers.validation import Fields, as_list

LoRARequests = LoRARequest | Sequence[LoRARequest | None] | None
Priorities = int | Sequence[int] | None
Options = Mapping[str, Any] | None


class LLM:
    """Runs scripts that were written for vLLM's class of this name. Call it from one thread at a time."""

    def __init__(self, model: str | os.PathLike[str] | None = None, **settings: Any) -> None:
        """Takes `Engine`'s keywords, and vLLM's. As in vLLM, `seed` is 0 unless given, so a script's runs agree."""
        if "random_seed" not in settings:
            settings.setdefault("seed", 0)
        self.engine = Engine(model, **settings)
        self._client = self.engine.client
        self._adapters = RequestedAdapters(self._client)
        self._request_ids = map(str, itertools.count())
        self._tokenizer: Any = None

    def get_tokenizer(self) -> Any:
        """Returns transformers' tokenizer for the model. Changing it does not change the engine's."""
        if self._tokenizer is None:
            self._tokenizer = self._client.transformers_tokenizer()
        return self._tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        return default_params(self._client.sampling_defaults)

    def get_world_size(self, include_dp: bool = True) -> int:
        return self._client.world_size(with_replicas=include_dp)

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: Params | Sequence[Params] = None,
        *,
        use_tqdm: Any = True,
        lora_request: LoRARequests = None,
        priority: Priorities = None,
        tokenization_kwargs: Options = None,
        **others: Any,
    ) -> list[RequestOutput]:
        """Completes one prompt or many. Returns a result for each, in order."""
        refuse_other_keywords(others)
        return self._complete(
            prompt_list(prompts), sampling_params, use_tqdm, lora_request, priority, tokenization_kwargs
        )

    def chat(
        self,
        messages: Messages | Sequence[Messages],
        sampling_params: Params | Sequence[Params] = None,
        use_tqdm: Any = True,
        lora_request: LoRARequests = None,
        priority: Priorities = None,
        *,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Options = None,
        tokenization_kwargs: Options = None,
        **others: Any,
    ) -> list[RequestOutput]:
        """Answers one conversation or many. An output's text is all that the model wrote, with reasoning and calls."""
        refuse_other_keywords(others)
        conversations = conversation_list(
            messages,
            {
                "add_generation_prompt": add_generation_prompt,
                "continue_final_message": continue_final_message,
                "tools": tools,
                "chat_template_kwargs": chat_template_kwargs,
            },
        )
        return self._complete(conversations, sampling_params, use_tqdm, lora_request, priority, tokenization_kwargs)

    def beam_search(
        self,
        prompts: Prompt | Sequence[Prompt],
        params: BeamSearchParams,
        lora_request: LoRARequests = None,
        use_tqdm: Any = False,
        concurrency_limit: int | None = None,
        priority: Priorities = None,
    ) -> list[BeamSearchOutput]:
        """Returns each prompt's best `beam_width` sequences. `concurrency_limit` prompts are searched at a time."""
        self._check_not_paused()
        searcher = BeamSearcher(self.engine, params)
        listed = prompt_list(prompts)
        limit = Fields({} if concurrency_limit is None else {"concurrency_limit": concurrency_limit})
        at_once = limit.integer("concurrency_limit", max(len(listed), 1), 1)
        requests = for_each_prompt("lora_request", lora_request, len(listed))
        priorities = for_each_prompt("priority", priority, len(listed))
        searches = []
        for prompt, request, lora, its_priority in zip(
            listed, requests, self._adapters.names_for(requests), priorities, strict=True
        ):
            beam = BeamSearchSequence(self._token_ids(prompt, lora), lora_request=request)
            searches.append(Search([beam], {"lora": lora, "priority": its_priority}))
        outputs = []
        with tqdm(desc="Beam search", unit="step", disable=None if use_tqdm else True) as progress:
            for start in range(0, len(searches), at_once):
                outputs += searcher.run(searches[start : start + at_once], progress.update)
        return outputs

    def embed(
        self, prompts: Prompt | Sequence[Prompt], *, use_tqdm: Any = True, **keywords: Any
    ) -> list[EmbeddingRequestOutput]:
        """Returns a vector for each prompt."""
        options = self._pooling_options(**keywords)
        options["normalize"] = options.pop("use_activation", None)
        results = self.engine.embed(list(map(text_or_ids, prompt_list(prompts))), use_tqdm=bool(use_tqdm), **options)
        return [
            EmbeddingRequestOutput(next(self._request_ids), EmbeddingOutput(result.embedding), result.prompt_token_ids)
            for result in results
        ]

    def classify(
        self, prompts: Prompt | Sequence[Prompt], *, use_tqdm: Any = True, **keywords: Any
    ) -> list[ClassificationRequestOutput]:
        """Returns each label's probability, for each prompt."""
        options = self._pooling_options(**keywords)
        results = self.engine.classify(list(map(text_or_ids, prompt_list(prompts))), use_tqdm=bool(use_tqdm), **options)
        return [
            ClassificationRequestOutput(
                next(self._request_ids), ClassificationOutput(item.probs), item.prompt_token_ids
            )
            for item in results
        ]

    def score(
        self, data_1: str | Sequence[str], data_2: str | Sequence[str], /, *, use_tqdm: Any = True, **keywords: Any
    ) -> list[ScoringRequestOutput]:
        """Scores one text against each of several, or two lists pair by pair."""
        scorer = Scorer(self._client.model_config, data_1, data_2, self._pooling_options(**keywords))
        stream = Stream(self.engine, scorer.inputs, scorer.params)
        stream._results(bool(use_tqdm))
        return [
            ScoringRequestOutput(next(self._request_ids), ScoringOutput(score), token_ids)
            for score, token_ids in scorer.scores(stream._handle.collector)
        ]

    def sleep(self, level: int = 1, mode: str = "abort") -> None:
        """Frees the weights and the KV cache until `wake_up`. Level 0 frees nothing, and only pauses."""
        if mode not in ("abort", "wait", "keep"):
            raise InvalidRequestError(f"mode must be abort, wait or keep, not {mode!r}", "mode")
        self._client.admin.sleep_at_level(level, "abort" if mode == "abort" else "drain")

    def wake_up(self, tags: Tags = None) -> bool:
        """Undoes `sleep`, for "weights", "kv_cache", "scheduling" or all. Returns whether all are now awake."""
        self._client.admin.wake_up(tags)
        return not (self._client.is_asleep or self._client.is_paused)

    def reset_prefix_cache(self, reset_running_requests: bool = False, reset_connector: bool = False) -> bool:
        """Empties the prefix cache. No request runs meanwhile and there is no connector, so neither flag matters."""
        self.engine.flush_cache()
        return True

    def close(self) -> None:
        self.engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _check_not_paused(self) -> None:
        """A request would wait for `wake_up`, which its own thread could never call."""
        if self._client.is_paused:
            raise EngineError("the engine is paused by sleep(level=0); call wake_up first")

    def _complete(
        self,
        prompts: Sequence[Any],
        sampling_params: Params | Sequence[Params],
        use_tqdm: Any,
        lora_request: LoRARequests,
        priority: Priorities,
        tokenization_kwargs: Options,
    ) -> list[RequestOutput]:
        self._check_not_paused()
        count = len(prompts)
        if sampling_params is None:
            sampling_params = self.get_default_sampling_params()
        truncation = tokenization_options(tokenization_kwargs, for_pooling=False)
        params = [
            with_vllms_defaults(given) | truncation
            for given in for_each_prompt("sampling_params", sampling_params, count)
        ]
        priorities = for_each_prompt("priority", priority, count)
        requests = for_each_prompt("lora_request", lora_request, count)
        for values, lora, its_priority in zip(params, self._adapters.names_for(requests), priorities, strict=True):
            set_once(values, "lora", lora, "lora_request")
            set_once(values, "priority", its_priority, "the keyword priority")
        plain_prompts = []
        for values, (prompt, salt) in zip(params, map(split_salt, prompts), strict=True):
            set_once(values, "cache_salt", salt, "the prompt's cache_salt")
            plain_prompts.append(prompt)
        stream = Stream(self.engine, plain_prompts, params)
        results = stream._results(bool(use_tqdm))
        return list(map(self._request_output, prompts, stream._handle.requests, requests, results))

    def _request_output(
        self, prompt: Any, request: Request, lora_request: LoRARequest | None, result: Result
    ) -> RequestOutput:
        if isinstance(prompt, Conversation):
            prompt_text: str | None = self.engine.detokenize(result.prompt_token_ids)
            texts = [whole_text(output, request.text, self._client.vocabulary) for output in result.outputs]
        else:
            prompt_text = prompt.get("prompt") if isinstance(prompt, Mapping) else result.prompt
            texts = [output.text for output in result.outputs]
        outputs = [CompletionOutput.of(*pair, lora_request) for pair in zip(result.outputs, texts, strict=True)]
        for output in outputs:
            if output.stop_reason in self._client.eos_token_ids:  # scripts tell an EOS by its having no reason
                output.stop_reason = None
        return RequestOutput(
            request_id=next(self._request_ids),
            prompt=prompt_text,
            prompt_token_ids=result.prompt_token_ids,
            prompt_logprobs=result.prompt_logprobs,
            outputs=outputs,
            lora_request=lora_request,
            num_cached_tokens=result.num_cached_tokens,
            prompt_logits=result.prompt_logits,
            prompt_hidden_states=result.prompt_hidden_states,
        )

    def _token_ids(self, prompt: Any, lora: str | None) -> list[int]:
        prompt = text_or_ids(prompt)
        if isinstance(prompt, str):
            return self.engine.tokenize(prompt, lora=lora)
        return list(as_list("a prompt of a beam search", prompt, "text or token ids"))

    def _pooling_options(
        self,
        pooling_params: PoolingParams | None = None,
        lora_request: LoRARequest | None = None,
        tokenization_kwargs: Options = None,
        truncate_prompt_tokens: int | None = None,
        cache_salt: str | None = None,
        **others: Any,
    ) -> dict[str, Any]:
        self._check_not_paused()
        refuse_other_keywords(others)
        if not isinstance(pooling_params, PoolingParams | None):
            raise InvalidRequestError("pooling_params must be one PoolingParams, for all the prompts", "pooling_params")
        options = tokenization_options(tokenization_kwargs, for_pooling=True) | set_fields(
            pooling_params or PoolingParams()
        )
        set_once(options, "truncate_prompt_tokens", truncate_prompt_tokens, "the keyword truncate_prompt_tokens")
        (lora,) = self._adapters.names_for([lora_request])
        return options | {"lora": lora, "cache_salt": cache_salt}
