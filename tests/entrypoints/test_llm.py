"""Scripts that were written for vLLM's offline API."""

import asyncio
import logging

import httpx
import peft
import pytest
import torch
from transformers import AutoModelForSequenceClassification

from continuo import LLM, AsyncEngine, EngineError, PoolingParams, RequestOutput, SamplingParams
from continuo.inputs import TextPrompt, TokensPrompt
from continuo.lora.request import LoRARequest
from continuo.sampling_params import BeamSearchParams, RequestOutputKind, StructuredOutputsParams
from support.checkpoints import CORPUS, EOS, edit_json
from support.engines import largest_logprob_error, load_oracle, random_prompt
from support.sentence_models import base_checkpoint
from support.servers import serving
from support.templates import family_checkpoint

HELLO = [{"role": "user", "content": "hello"}]


def greedy(**params):
    return SamplingParams(**{"temperature": 0, "max_tokens": 6, "ignore_eos": True} | params)


@pytest.fixture(scope="module")
def llm(tiny):
    with LLM(model=tiny, dtype="float32", orchestrator="inline", max_model_len=64, enable_lora=True) as llm:
        yield llm


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    """A model whose template knows reasoning, and whose generation config is greedy."""
    folder = family_checkpoint(tmp_path_factory.mktemp("thinker"), "hermes")
    edit_json(folder / "generation_config.json", top_k=1, max_new_tokens=9)
    with LLM(folder, orchestrator="inline") as llm:
        yield llm


def test_generate_returns_vllms_shapes(llm):
    ids = llm.get_tokenizer().encode("the fox")
    prompts = ["the fox", TextPrompt(prompt="the fox"), TokensPrompt(prompt_token_ids=ids)]
    outputs = llm.generate(prompts, greedy(n=2, logprobs=1, prompt_logprobs=0), priority=[2, 1, 0])
    assert [output.prompt for output in outputs] == ["the fox", "the fox", None]
    assert len({output.request_id for output in outputs}) == 3
    for output in outputs:
        assert isinstance(output, RequestOutput)
        assert output.finished
        assert output.prompt_token_ids == ids
        assert output.prompt_logprobs[0] is None
        assert output.outputs == outputs[0].outputs
    completion = outputs[0].outputs[1]
    assert completion.finished()
    assert completion.finish_reason == "length"
    steps = zip(completion.token_ids, completion.logprobs, strict=True)
    assert completion.cumulative_logprob == sum(step[token].logprob for token, step in steps)


def test_a_prompt_may_have_vllms_other_keys(llm):
    def ask(**keys):
        return llm.generate({"prompt_token_ids": random_prompt(40)} | keys, greedy())[0]

    plain = ask()
    labelled = ask(prompt="label", multi_modal_data={}, multi_modal_uuids=None, mm_processor_kwargs=None)
    assert labelled.prompt == "label"
    assert labelled.outputs == plain.outputs
    assert [ask(cache_salt=salt).num_cached_tokens for salt in (None, "a", "a")] == [32, 0, 32]


def test_defaults_are_vllms(llm, thinker):
    def lengths(model, params):
        return len(model.generate([5] * 4, params)[0].outputs[0].token_ids)

    assert lengths(llm, SamplingParams(ignore_eos=True)) == 16
    assert lengths(llm, SamplingParams(ignore_eos=True, max_tokens=None).clone()) == 60
    defaults = thinker.get_default_sampling_params()
    assert defaults.top_k == 1
    assert defaults.temperature == 1
    defaults.ignore_eos = True
    assert lengths(thinker, defaults) == 9
    assert len({output.outputs[0].text for output in thinker.generate(["the"] * 3)}) == 1
    assert len({output.outputs[0].text for output in thinker.generate(["the"] * 3, SamplingParams())}) == 3


def test_a_script_gives_the_same_samples_on_each_run_and_logs_what_has_no_effect(tiny, caplog):
    def run():
        with LLM(tiny, orchestrator="inline", swap_space=4) as llm:
            return llm.generate("the")[0].outputs

    with caplog.at_level(logging.INFO, "continuo"):
        assert run() == run()
    assert caplog.text.count("--swap-space has no effect") == 2


def test_a_chats_text_is_all_that_the_model_wrote(thinker):
    tokenizer = thinker.get_tokenizer()
    think = tokenizer.convert_tokens_to_ids("<think>")
    (output,) = thinker.chat(HELLO, greedy(max_tokens=3, logit_bias={think: 100}))
    assert output.prompt == tokenizer.apply_chat_template(HELLO, tokenize=False, add_generation_prompt=True)
    assert output.outputs[0].text == "<think>" * 3
    whole = thinker.chat(HELLO, greedy(max_tokens=20))[0].outputs[0].text
    stop = whole[8:11]
    assert thinker.chat(HELLO, greedy(max_tokens=20, stop=stop))[0].outputs[0].text == whole.partition(stop)[0]
    ended = thinker.chat(HELLO, greedy(ignore_eos=False, skip_special_tokens=False, logit_bias={EOS: 100}))
    assert ended[0].outputs[0].text == ""


@pytest.mark.parametrize(("token_id", "reason"), [(EOS, None), (9, 9)])
def test_an_eos_is_no_stop_reason(llm, token_id, reason):
    (output,) = llm.generate("the", SamplingParams(logit_bias={token_id: 100}, stop_token_ids=[9]))[0].outputs
    assert output.finish_reason == "stop"
    assert output.stop_reason == reason


def test_structured_outputs(llm):
    params = SamplingParams(structured_outputs=StructuredOutputsParams(choice=["yes", "no"]))
    assert llm.generate("the", params)[0].outputs[0].text in ("yes", "no")


def test_lora_requests_load_their_adapters_and_match_peft(llm, tiny, two_adapters):
    requests = [LoRARequest("tuned", 1, two_adapters["a"]), None, LoRARequest("tuned", 2, two_adapters["b"])]
    outputs = llm.generate([random_prompt(40)] * 3, greedy(logprobs=3), lora_request=requests)
    for request, output in zip(requests, outputs, strict=True):
        oracle = peft.PeftModel.from_pretrained(load_oracle(tiny), request.path) if request else load_oracle(tiny)
        (completion,) = output.outputs
        completion.prompt_token_ids = output.prompt_token_ids
        assert largest_logprob_error(oracle, completion) < 1e-3
        assert output.lora_request == request
    (moved,) = llm.generate(random_prompt(40), greedy(), lora_request=LoRARequest("tuned", 1, two_adapters["b"]))
    assert moved.outputs[0].token_ids == outputs[2].outputs[0].token_ids
    many = [LoRARequest("step", number, two_adapters["a"]) for number in range(3, 10)]
    llm.generate(["the"] * 7, greedy(), lora_request=many)
    assert sorted(llm.engine.client.adapters) == [f"LoRARequest {number}" for number in (1, *range(3, 10))]


@torch.no_grad()
def test_beam_search_matches_transformers(llm, tiny):
    prompts = [random_prompt(20), random_prompt(7, seed=1)]
    params = BeamSearchParams(beam_width=3, max_tokens=5, ignore_eos=True)
    outputs = llm.beam_search([{"prompt_token_ids": prompt} for prompt in prompts], params)
    for prompt, output in zip(prompts, outputs, strict=True):
        options = {"num_beams": 3, "num_return_sequences": 3, "max_new_tokens": 5, "eos_token_id": None}
        wanted = load_oracle(tiny).generate(torch.tensor([prompt]), **options)
        assert [beam.tokens for beam in output.sequences] == wanted.tolist()
        assert output.sequences[0].text == llm.get_tokenizer().decode(wanted[0], skip_special_tokens=True)
    assert llm.beam_search(prompts, params, concurrency_limit=1) == outputs


def test_a_beam_ends_at_eos_or_at_the_end_of_the_context(llm, monkeypatch):
    (full,) = llm.beam_search(random_prompt(62), BeamSearchParams(2, 9, ignore_eos=True))
    assert [(len(beam.tokens), beam.finish_reason) for beam in full.sequences] == [(64, "length")] * 2
    likeliest = llm.generate("the", greedy())[0].outputs[0].token_ids[0]
    monkeypatch.setattr(llm.engine.client, "eos_token_ids", (likeliest,))
    best = llm.beam_search("the", BeamSearchParams(2, 4, length_penalty=0))[0].sequences[0]
    assert best.tokens == [*llm.engine.tokenize("the"), likeliest]
    assert best.finish_reason == "stop"


@pytest.mark.parametrize("level", [1, 2])
def test_sleep_and_wake_up(llm, level):
    before = llm.generate("the", greedy())[0].outputs
    llm.sleep(level=level)
    assert not llm.wake_up(tags=["weights"])
    with pytest.raises(EngineError, match="asleep"):
        llm.generate("the")
    assert llm.wake_up()
    assert llm.reset_prefix_cache()
    assert llm.generate("the", greedy())[0].outputs == before


def test_a_request_after_sleep_at_level_0_fails_and_does_not_hang(llm):
    llm.sleep(level=0)
    for call in (llm.generate, llm.embed, lambda text: llm.beam_search(text, BeamSearchParams(1, 1))):
        with pytest.raises(EngineError, match="call wake_up first"):
            call("the")
    assert llm.wake_up(tags=["scheduling"])
    assert llm.generate("the", greedy())[0].outputs[0].finish_reason == "length"


def test_embed_and_score_by_similarity(tiny):
    with LLM(tiny, convert="embed", orchestrator="inline") as llm:
        vectors = torch.tensor([output.outputs.embedding for output in llm.embed([{"prompt": "a"}, *CORPUS[:2]])])
        assert vectors[0].tolist() == llm.engine.embed("a")[0].embedding
        assert llm.embed("a", pooling_params=PoolingParams(dimensions=8))[0].outputs.hidden_size == 8
        assert len(llm.embed(CORPUS[0], tokenization_kwargs={"truncate_prompt_tokens": 3})[0].prompt_token_ids) == 3
        one_to_many = [output.outputs.score for output in llm.score("a", CORPUS[:2])]
        pairwise = [output.outputs.score for output in llm.score(["a", CORPUS[0]], CORPUS[:2])]
    similarities = (vectors @ vectors.T).tolist()
    assert one_to_many == pytest.approx(similarities[0][1:], abs=1e-5)
    assert pairwise == pytest.approx([similarities[0][1], similarities[1][2]], abs=1e-5)


@torch.no_grad()
def test_a_cross_encoder_scores_and_classifies_in_python_and_over_http(tmp_path):
    folder = base_checkpoint(tmp_path, "bert", AutoModelForSequenceClassification)
    oracle = AutoModelForSequenceClassification.from_pretrained(folder)
    with LLM(folder, dtype="float32", orchestrator="inline") as llm:
        pairs = llm.get_tokenizer()(["a", "the"], CORPUS[:2], padding=True, return_tensors="pt")
        scores = [output.outputs.score for output in llm.score(["a", "the"], CORPUS[:2])]
        assert scores == pytest.approx(oracle(**pairs).logits.sigmoid().flatten().tolist(), abs=1e-4)
        assert llm.classify("a")[0].outputs.probs == llm.engine.classify("a")[0].probs
    engine = AsyncEngine(folder, dtype="float32", orchestrator="inline")
    with serving(engine) as url, httpx.Client(base_url=url) as http:
        for path, first, second in (("/score", "text_1", "text_2"), ("/v1/score", "queries", "documents")):
            reply = http.post(path, json={first: ["a", "the"], second: CORPUS[:2]}).json()
            assert [item["score"] for item in reply["data"]] == scores
        assert "2 queries and 3 documents" in http.post("/score", json={"data_1": ["a", "b"], "items": CORPUS[:3]}).text
        assert http.post("/score", json={"text_1": "a"}).json()["error"]["param"] == "documents"
    asyncio.run(engine.close())


def test_what_cannot_be_done_is_refused_by_name(llm):
    assert SamplingParams(detokenize=False, output_kind=RequestOutputKind.FINAL_ONLY, best_of=1) == SamplingParams()
    cases = {
        "bad_words is not supported": lambda: SamplingParams(bad_words=["a"]),
        "chat_template is not supported: give it to LLM": lambda: llm.chat(HELLO, chat_template="{{ x }}"),
        "padding in tokenization_kwargs": lambda: llm.generate("a", tokenization_kwargs={"padding": True}),
        "lora_request has 1 entries": lambda: llm.generate(["a", "b"], lora_request=[None]),
        "must be a LoRARequest": lambda: llm.generate("a", lora_request="tuned"),
        "lora_int_id 1": lambda: llm.generate(["a", "b"], lora_request=[LoRARequest("a", 1, p) for p in "xy"]),
        "beam_width must be an integer from 1 to 10": lambda: llm.beam_search("a", BeamSearchParams(11, 1)),
        "level must be": lambda: llm.sleep(level=3),
        "--worker-extension-cls is not supported": lambda: LLM("m", worker_extension_cls="a.B"),
    }
    for message, call in cases.items():
        with pytest.raises(ValueError, match=message):
            call()
