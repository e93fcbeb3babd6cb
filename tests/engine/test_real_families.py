"""Larger real checkpoints, against transformers."""

import json

import pytest
from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoTokenizer, Idefics3Processor
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from support.engines import answers, inline, largest_logprob_error, load_oracle
from support.routes import assert_routes_match
from support.templates import tool
from support.vision import ask, largest_error

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
GPT2 = "openai-community/gpt2"
SMOLLM3 = "HuggingFaceTB/SmolLM3-3B"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
PROMPTS = [
    "The capital of France is",
    "A lighthouse keeper logs the weather and the ships that pass. " * 24 + "One night,",
]
GREEDY = {"temperature": 0, "max_tokens": 16, "logprobs": 5}


@pytest.mark.parametrize("model", [GPT2, GRANITE, SMOLLM3])
def test_logprobs_match(model, caplog):
    with inline(model, dtype="float32", kv_cache_tokens=1024) as engine:
        results = engine.generate(PROMPTS, GREEDY)
    oracle = load_oracle(model)
    assert max(largest_logprob_error(oracle, result) for result in results) < 1e-3
    assert "no use for" not in caplog.text


def test_granites_routed_experts_are_those_of_transformers():
    with inline(GRANITE, dtype="float32", kv_cache_tokens=1024, enable_return_routed_experts=True) as engine:
        results = engine.generate(PROMPTS, GREEDY | {"return_routed_experts": True})
    oracle = load_oracle(GRANITE)
    assert min(assert_routes_match(oracle, result) for result in results) > 0.999


def test_granite_gives_the_same_answer_and_calls_a_tool_in_its_own_format():
    params = GREEDY | {"temperature": 0.8, "seed": 1}
    with inline(GRANITE, enable_prefix_caching=False, max_num_batched_tokens=100, kv_cache_tokens=2048) as engine:
        assert (
            answers(engine.generate(PROMPTS * 2, params))
            == [engine.generate(prompt, params)[0].outputs for prompt in PROMPTS] * 2
        )
        messages = [{"role": "user", "content": "What is the weather in Oslo?"}]
        tools = [tool("get_weather", city={"type": "string"})]
        (result,) = engine.chat(messages, {"temperature": 0, "max_tokens": 60}, tools=tools)
    assert [(call.name, json.loads(call.arguments)) for call in result.tool_calls] == [
        ("get_weather", {"city": "Oslo"})
    ]


def test_smolvlm_sees_a_picture(caplog):
    image = Image.new("RGB", (640, 150), "white")
    ImageDraw.Draw(image).ellipse((260, 15, 380, 135), fill="red")
    messages = ask(image, "What colour is the circle?")
    with inline(SMOLVLM, dtype="float32") as engine:
        (result,) = engine.chat(messages, GREEDY)
    tokenizer = AutoTokenizer.from_pretrained(SMOLVLM)
    processor = Idefics3Processor(
        Idefics3ImageProcessorPil.from_pretrained(SMOLVLM), tokenizer, 64, tokenizer.chat_template
    )
    oracle = AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype="float32")
    assert largest_error(oracle, processor, messages, result) < 1e-3
    assert "red" in result.text.lower()
    assert "no use for" not in caplog.text
