"""LoRA adapters, with peft as the oracle."""

import asyncio
import json

import openai
import peft
import pytest
import torch

from continuo import AsyncEngine, Engine
from continuo.entrypoints.cli.main import main
from support.checkpoints import edit_json, make_adapter, make_checkpoint
from support.engines import answers, children, inline, largest_logprob_error, load_oracle, random_prompt, stats
from support.families import CONFIGS
from support.servers import serving

GREEDY = {"temperature": 0, "max_tokens": 8, "ignore_eos": True, "logprobs": 5}
PATTERNS = {"rank_pattern": {"up_proj": 20}, "alpha_pattern": {r"layers\.1\.self_attn\.v_proj": 40}}


@pytest.fixture(scope="module")
def adapters(tiny, tmp_path_factory):
    configs = {
        "every": {"target_modules": "all-linear", "r": 5, **PATTERNS},
        "some": {"target_modules": ["k_proj", "down_proj", "lm_head"], "r": 8, "use_rslora": True},
    }
    return {
        name: make_adapter(tmp_path_factory.mktemp(name), load_oracle(tiny), **config)
        for name, config in configs.items()
    }


def adapted(folder, adapter):
    return peft.PeftModel.from_pretrained(load_oracle(folder), adapter).eval() if adapter else load_oracle(folder)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    "settings", [{}, {"model_impl": "transformers"}, {"kernels": "triton", "enforce_eager": True}], ids=str
)
def test_adapters_in_one_batch_each_match_peft(tiny, adapters, settings):
    names = ["some", None, "every"]
    is_slow = "kernels" in settings
    params = [GREEDY | {"lora": name, "max_tokens": 1 if is_slow else 8} for name in names]
    with inline(tiny, dtype="float32", lora_modules=adapters, kv_cache_tokens=1024, **settings) as engine:
        results = engine.generate([random_prompt(2 if is_slow else 40)] * 3, params)
    for name, result in zip(names, results, strict=True):
        assert largest_logprob_error(adapted(tiny, adapters.get(name)), result) < 1e-3
        assert (largest_logprob_error(load_oracle(tiny), result) > 0.05) == bool(name)


@pytest.mark.parametrize(
    ("family", "modules"),
    [
        ("phi3", "all-linear"),
        ("gpt2", "all-linear"),
        ("granitemoe", ["q_proj", "o_proj"]),
        ("mixtral", ["q_proj", "gate"]),
    ],
)
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_fused_transposed_and_sparse_models(tmp_path, family, modules):
    folder = make_checkpoint(tmp_path / "model", family, **CONFIGS[family])
    adapter = make_adapter(tmp_path / "adapter", load_oracle(folder), target_modules=modules)
    with inline(folder, dtype="float32", lora_modules=f"a={adapter}") as engine:
        (result,) = engine.generate(random_prompt(200), GREEDY | {"lora": "a"})
    assert largest_logprob_error(adapted(folder, adapter), result) < 1e-3


@pytest.mark.parametrize("quantization", [None, "int8"])
def test_mixed_adapters_change_no_answer_and_share_no_prefix(tiny, adapters, quantization):
    prompt = random_prompt(100)
    names = [None, "every", "some"]
    params = [{"lora": name, "seed": 1, "max_tokens": 80, "ignore_eos": True, "logprobs": 2} for name in names]
    with inline(tiny, quantization=quantization, lora_modules=adapters) as engine:
        alone = [engine.generate(prompt, request)[0] for request in params]
        assert [result.num_cached_tokens for result in alone] == [0, 0, 0]
        assert [result.num_cached_tokens for result in engine.generate([prompt] * 3, params)] == [96] * 3
    with inline(tiny, quantization=quantization) as engine:
        assert answers(engine.generate(prompt, params[0])) == answers(alone[:1])
    tight = {"kv_cache_tokens": 400, "max_num_batched_tokens": 23, "speculative_config": {"model": tiny}}
    with inline(tiny, quantization=quantization, lora_modules=adapters, async_scheduling=True, **tight) as engine:
        assert answers(engine.generate([prompt] * 6, params * 2)) == answers(alone) * 2
        assert stats(engine).preemptions


@pytest.mark.slow
def test_an_adapter_outlives_its_worker(tiny, adapters):
    params = {"lora": "some", "seed": 1, "max_tokens": 900, "ignore_eos": True}
    with Engine(tiny, lora_modules=adapters) as engine:
        stream = engine.stream("the", params)
        tokens = next(stream).token_ids
        children(engine)["worker"].kill()
        later_tokens = [token for delta in stream for token in delta.token_ids]
        assert tokens + later_tokens == engine.generate("the", params)[0].token_ids


def test_a_requests_model_chooses_the_adapter(tiny, adapters, capsys):
    engine = AsyncEngine(tiny, orchestrator="inline", served_model_name="base", lora_modules=adapters)
    with serving(engine) as url, openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0) as client:
        assert [(model.id, model.parent) for model in client.models.list()] == [
            ("base", None),
            ("every", "base"),
            ("some", "base"),
        ]
        replies = [client.completions.create(model=name, prompt="the", temperature=0) for name in ("base", *adapters)]
        with pytest.raises(openai.NotFoundError, match="every"):
            client.completions.create(model="other", prompt="the")
        with pytest.raises(openai.BadRequestError, match="must be the name of an adapter"):
            client.completions.create(model="base", prompt="the", extra_body={"lora": "other"})
    asyncio.run(engine.close())
    assert [reply.model for reply in replies] == ["base", *adapters]
    assert len({reply.choices[0].text for reply in replies}) == 3
    flags = ["--orchestrator", "inline", "--temperature", "0", "--max-tokens", "16", "--lora", "some", "--lora-modules"]
    assert main(["generate", str(tiny), "the", *flags, *(f"{name}={path}" for name, path in adapters.items())]) == 0
    assert capsys.readouterr().out.strip() == replies[2].choices[0].text.strip()


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"use_dora": True}, "use_dora is not supported"),
        ({"modules_to_save": ["norm"]}, "tensors that cannot be applied, such as"),
    ],
)
def test_an_adapter_is_applied_whole_or_refused(tiny, tmp_path, config, message):
    make_adapter(tmp_path, load_oracle(tiny), **{"target_modules": ["q_proj"]} | config)
    with pytest.raises(ValueError, match=f"'a'.*{message}"):
        inline(tiny, lora_modules={"a": tmp_path})


def test_mistakes_are_explained(tiny, tmp_path):
    other = load_oracle(make_checkpoint(tmp_path / "other", hidden_size=48), torch.float32)
    adapter = make_adapter(tmp_path / "adapter", other, target_modules=["q_proj"])
    cases = {"a": "NAME=PATH", f"a={adapter}": "made for another model", f"a={tiny}": "adapter_config.json"}
    for given, message in (cases | {("a=x", "a=y"): "has already", f"{tiny}=x": "has already"}).items():
        with pytest.raises(ValueError, match=message):
            inline(tiny, lora_modules=given)
    with pytest.raises(ValueError, match="it is a LoRA adapter"):
        inline(adapter)
    edit_json(adapter / "adapter_config.json", peft_type="IA3")
    (tmp_path / "settings.yaml").write_text(f"lora-modules:\n  a: {json.dumps(str(adapter))}")
    with pytest.raises(ValueError, match="'IA3'"):
        inline(tiny, config=tmp_path / "settings.yaml")
