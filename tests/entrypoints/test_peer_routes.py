"""The routes and metrics that clients, routers and dashboards of vLLM and SGLang use."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families
from transformers import AutoTokenizer

import continuo
from continuo import AsyncEngine
from continuo.managers.infill import infill_format
from support.checkpoints import TEMPLATE, make_checkpoint
from support.engines import wait_until
from support.servers import serving, stub_catalog

FIM = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|file_sep|>"]
GREEDY = {"prompt": "the", "temperature": 0, "max_tokens": 6, "ignore_eos": True}
KEY = {"Authorization": "Bearer second"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = make_checkpoint(tmp_path_factory.mktemp("coder"))
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(FIM)
    tokenizer.save_pretrained(folder)
    engine = AsyncEngine(
        folder,
        orchestrator="inline",
        enable_admin=True,
        api_key=["first", "second"],
        served_model_name=["coder", "alias"],
        root_path="/llm/",
        metrics_prefix="vllm",
        kv_cache_tokens=2048,
    )
    with serving(engine) as url:
        yield engine, url
    asyncio.run(engine.close())


@pytest.fixture
def http(server):
    with httpx.Client(base_url=server[1], headers=KEY, timeout=60) as client:
        yield client


def complete(http, **fields):
    return http.post("/v1/completions", json=GREEDY | fields)


def text_of(reply):
    return reply.json()["choices"][0]["text"]


def samples(http):
    families = text_string_to_metric_families(http.get("/metrics").text)
    return {sample.name.removeprefix("vllm:"): sample for family in families for sample in family.samples}


def test_routes_that_describe_the_server(http):
    assert http.get("/version").json() == {"version": continuo.__version__}
    assert http.get("/ping").status_code == http.post("/ping").status_code == 200
    assert http.get("/get_world_size?include_dp=false").json() == {"world_size": 1}
    assert "include_dp" in http.get("/get_world_size?include_dp=2").json()["error"]["message"]
    info = http.get("/tokenizer_info").json()
    assert info["chat_template"] == TEMPLATE
    assert info["eos_token"] == "</s>"


def test_every_key_and_name_works_with_the_root_path_and_without(http, server):
    for path in ("/v1/models", "/llm/v1/models"):
        for key, status in (("first", 200), ("second", 200), ("first second", 401)):
            assert http.get(path, headers={"Authorization": f"Bearer {key}"}).status_code == status
    assert httpx.get(f"{server[1]}/llm/health").status_code == 200
    assert httpx.get(f"{server[1]}/llm/ping").status_code == 401
    assert http.get("/llm/openapi.json").json()["servers"] == [{"url": "/llm"}]
    assert [(card["id"], card["parent"]) for card in http.get("/v1/models").json()["data"]] == [
        ("coder", None),
        ("alias", None),
    ]
    assert http.post("/llm/v1/completions", json=GREEDY | {"model": "alias"}).json()["model"] == "coder"


def test_routes_that_change_the_engine_need_the_flag_and_refuse_pages(http):
    paths = ["/v1/load_lora_adapter", "/v1/unload_lora_adapter", "/pause_generation", "/reset_prefix_cache", "/sleep"]
    closed = stub_catalog(enable_tokenizer_info_endpoint=False, disable_fastapi_docs=True)
    with serving(closed) as url, httpx.Client(base_url=url) as plain:
        for path in paths:
            assert plain.post(path, json={}).status_code == 404
            assert http.post(path, json={}, headers={"Origin": "https://a.example"}).status_code == 403
        assert plain.get("/tokenizer_info").status_code == plain.get("/openapi.json").status_code == 404


def test_adapters_come_and_go(http, server, two_adapters):
    def load(name, source, **fields):
        return http.post("/v1/load_lora_adapter", json={"lora_name": name, "lora_path": str(source)} | fields)

    assert load("tuned", two_adapters["a"]).json() == {"success": True, "loaded_adapters": ["tuned"]}
    assert http.get("/v1/models/tuned").json()["parent"] == "coder"
    first = text_of(complete(http, model="tuned"))
    assert "load_inplace" in load("tuned", two_adapters["b"]).json()["error"]["message"]
    assert load("tuned", two_adapters["b"], load_inplace=True).status_code == 200
    assert len({first, text_of(complete(http, model="tuned")), text_of(complete(http))}) == 3

    with ThreadPoolExecutor() as pool:
        http.post("/pause_generation")
        reply = pool.submit(complete, http, model="tuned")
        wait_until(lambda: server[0].client.sequence_counts()["resumable"])
        labels = samples(http)["lora_requests_info"].labels
        http.post("/continue_generation")
        assert reply.result().status_code == 200
    assert labels == {
        "model_name": "coder",
        "max_lora": "1",
        "running_lora_adapters": "",
        "waiting_lora_adapters": "tuned",
    }

    for name in ("coder", "alias", "", "a,b", "a\nb"):
        assert load(name, two_adapters["a"], load_inplace=True).json()["error"]["param"] == "lora_name"
    missing = load("other", two_adapters["a"] / "gone")
    assert missing.status_code == 400
    assert str(two_adapters["a"]) not in missing.text
    unloads = [http.post("/v1/unload_lora_adapter", json={"lora_name": "tuned"}) for _ in range(2)]
    assert [reply.status_code for reply in unloads] == [200, 404]
    assert complete(http, model="tuned").status_code == 404


@pytest.mark.parametrize(
    ("pause", "body", "resume", "reason"),
    [
        ("/pause_generation", {}, "/continue_generation", "abort"),
        ("/pause_generation", {"mode": "retract"}, "/continue_generation", "length"),
        ("/pause?mode=wait", None, "/resume", "length"),
        ("/pause?wait_for_inflight_requests=true", None, "/resume", "length"),
        ("/sleep?level=0", None, "/wake_up", "abort"),
    ],
)
def test_a_pause_ends_running_requests_and_holds_later_ones(http, server, pause, body, resume, reason):
    client = server[0].client
    with ThreadPoolExecutor() as pool:
        running = pool.submit(complete, http, max_tokens=1000, n=64 if reason == "abort" else 1, temperature=1)
        wait_until(lambda: client.sequence_counts()["resumable"] or running.done())
        assert http.post(pause, json=body).status_code == 200
        assert running.result().json()["choices"][-1]["finish_reason"] == reason
        held = pool.submit(complete, http)
        wait_until(lambda: client.sequence_counts()["resumable"] == 1)
        assert http.post("/reset_prefix_cache").json() == {"success": True}
        assert http.get("/is_paused").json() == {"is_paused": True}
        assert samples(http)["num_requests_waiting"].value == 1
        assert not held.done()
        http.post(resume)
        assert text_of(held.result()) == text_of(complete(http))
        assert samples(http)["num_requests_waiting"].value == 0


def test_sleep_and_the_prefix_cache_by_vllms_names(http):
    def cached():
        return complete(http, prompt=list(range(5, 45))).json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    cached()
    assert cached() == 32
    http.post("/reset_prefix_cache")
    assert cached() == 0
    assert http.post("/sleep?level=3").status_code == 400
    http.post("/sleep?level=2")
    assert complete(http).status_code == 503
    assert http.post("/wake_up?tags=weights").json()["status"] == "sleeping"
    http.post("/wake_up?tags=kv_cache")
    assert http.get("/is_sleeping").json() == {"is_sleeping": False}
    assert cached() == 0


def test_the_metrics_of_lengths_and_of_the_cache(http):
    before = samples(http)
    complete(http, prompt=[5] * 30, n=2, max_tokens=7)
    after = samples(http)
    for name, total in (("request_prompt_tokens", 60), ("request_generation_tokens", 14)):
        assert after[f"{name}_count"].value - before[f"{name}_count"].value == 2
        assert after[f"{name}_sum"].value - before[f"{name}_sum"].value == total
    labels = after["cache_config_info"].labels
    assert int(labels["block_size"]) * int(labels["num_gpu_blocks"]) == 2048


def test_a_suffix_makes_the_models_own_prompt_for_the_middle(http):
    written_out = complete(http, prompt="<|fim_prefix|>the<|fim_suffix|> fox<|fim_middle|>").json()
    filled = complete(http, suffix=" fox").json()
    assert filled["choices"] == written_out["choices"]
    assert filled["usage"]["prompt_tokens"] == written_out["usage"]["prompt_tokens"]
    (end,) = http.post("/tokenize", json={"prompt": FIM[3], "add_special_tokens": False}).json()["tokens"]
    (choice,) = complete(http, suffix="x", ignore_eos=False, logit_bias={end: 100}).json()["choices"]
    assert choice["text"] == ""
    assert choice["finish_reason"] == "stop"
    for fields in ({"echo": True}, {"prompt": [5]}, {"truncate_prompt_tokens": 2}):
        assert complete(http, suffix="x", **fields).json()["error"]["param"] == "suffix"


def test_each_vocabulary_has_its_own_layout_or_none():
    assert infill_format({"[PREFIX]": 1, "[SUFFIX]": 2}.get).prompt("a", "b") == "[SUFFIX]b[PREFIX]a"
    with pytest.raises(ValueError, match="no known tokens for filling in the middle"):
        infill_format({"<fim_prefix>": 1}.get)
