"""Metrics, the log and the page."""

import asyncio
import json
import logging
import re
import shutil
from pathlib import Path

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright
from prometheus_client.parser import text_string_to_metric_families

from continuo import AsyncEngine
from continuo.managers.cluster.stats import EngineStats, ReplicaStats
from continuo.managers.messages import Stats, TextBatch
from continuo.managers.metrics import Metrics
from support.engines import assert_drained, random_prompt, wait_until
from support.servers import serving

NAME = 'a "<b>model</b>"\\'
KEY = {"Authorization": "Bearer sesame"}
DASHBOARD = Path(__file__).parents[2] / "configs/grafana-dashboard.json"


@pytest.fixture(scope="module")
def server(tiny):
    settings = {"metrics_prefix": "vllm", "log_stats_interval": 0.1, "api_key": "sesame", "kv_cache_tokens": 1024}
    engine = AsyncEngine(tiny, orchestrator="inline", served_model_name=NAME, **settings)
    with serving(engine) as url, httpx.Client(base_url=url, headers=KEY, timeout=60) as http:
        yield engine, http
    asyncio.run(engine.close())


def scrape(http):
    families = text_string_to_metric_families(http.get("/metrics").text)
    samples = [sample for family in families for sample in family.samples]
    assert {sample.labels.pop("model_name") for sample in samples} == {NAME}
    return {"/".join([sample.name.removeprefix("vllm:"), *sample.labels.values()]): sample.value for sample in samples}


def test_metrics_count_what_happened(server):
    engine, http = server
    before = scrape(http)
    body = {"prompt": random_prompt(40, 7), "ignore_eos": True}
    for fields in ({"max_tokens": 10}, {"max_tokens": 500, "n": 3}, {"max_tokens": 0, "prompt_logprobs": 0}):
        http.post("/v1/completions", json=body | fields).raise_for_status()
    assert_drained(engine)
    after = scrape(http)
    grown = {name: value - before[name] for name, value in after.items()}
    expected = {
        "prompt_tokens_total": 120,
        "generation_tokens_total": 1510,
        "prefix_cache_queries_total": 120,
        "prefix_cache_hits_total": 32,
        "request_success_total/length": 5,
        "time_to_first_token_seconds_count": 4,
        "inter_token_latency_seconds_bucket/+Inf": 1506,
        **{f"{stage}_seconds_count": 5 for stage in ("e2e_request_latency", "request_queue_time")},
    }
    assert {name: grown[name] for name in expected} == expected
    assert grown["num_preemptions_total"] > 0
    stages = sum(grown[f"request_{stage}_time_seconds_sum"] for stage in ("queue", "prefill", "decode"))
    assert stages == pytest.approx(grown["e2e_request_latency_seconds_sum"])
    assert engine.metrics()["generation_tokens_total"] == after["generation_tokens_total"]
    assert set(re.findall(r"\$\{prefix\}:(\w+)", DASHBOARD.read_text())) <= {name.split("/")[0] for name in after}
    assert json.loads(DASHBOARD.read_text())["panels"]
    assert not engine.client.metrics._timings | engine.client.metrics._last_token_at


def test_gauges_follow_the_worker_and_counters_outlive_it():
    metrics = Metrics()
    totals = EngineStats()
    lost = ReplicaStats(0.0)
    living = ReplicaStats(0.0)
    metrics.observe(totals.add(lost, TextBatch(stats=Stats(7, 7, 7, 3, num_blocks=10))), 0.0)
    metrics.observe(totals.add(living, TextBatch(stats=Stats(2, 1, 5, 3, num_blocks=20))), 0.0)
    metrics.observe(totals.clear_gauges(lost), 0.0)
    names = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc", "num_preemptions_total")
    assert [metrics.values()[name] for name in names] == [2, 1, 0.25, 6]


def test_request_ids_and_the_status_line(server, caplog):
    _, http = server
    caplog.set_level(logging.INFO, "continuo")
    body = {"prompt": "the", "max_tokens": 3, "ignore_eos": True}
    reply = http.post("/v1/completions", json=body, headers={"X-Request-Id": "trace-7"})
    odd = http.post("/no%0Awhere", headers={"X-Request-Id": "a b %s", "Authorization": ""})
    assert reply.headers["x-request-id"] == "trace-7"
    assert odd.status_code == 401
    assert len(odd.headers["x-request-id"]) == 32
    lines = [
        rf"request trace-7: POST /v1/completions 200 in \S+ s, reply {reply.json()['id'][-8:]}, 2 \+ 3 tokens, length",
        f"request {odd.headers['x-request-id']}: POST /no%0Awhere 401",
        r"output tokens/s, \d+ running, \d+ waiting",
    ]
    wait_until(lambda: all(re.search(line, caplog.text) for line in lines))


@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")
def test_the_page(server):
    engine, http = server
    markup = '<img src=x onerror="document.title=1"> **é**'
    asked = []
    problems = []

    def say_markup(route):  # the model is random, so a constraint makes it write this
        asked.append(route.request.post_data_json)
        route.continue_(post_data=json.dumps(asked[-1] | {"guided_choice": [markup]}))

    with sync_playwright() as playwright:
        quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
        page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=quiet).new_page()
        expect.set_options(timeout=30_000)
        page.on("pageerror", problems.append)
        page.on("console", lambda message: "Content Security" in message.text and problems.append(message.text))
        page.on("request", lambda sent: sent.url.startswith(str(http.base_url)) or problems.append(sent.url))
        page.route("**/v1/chat/completions", say_markup)
        assert page.goto(str(http.base_url)).status == 401
        page.get_by_label("API key").fill("sesame")
        page.get_by_role("button", name="Use").click()
        expect(page.locator("#model")).to_have_text(NAME)
        for turn in (1, 2):
            page.get_by_label("Message").fill("<i>Hi</i>")
            page.keyboard.press("Enter")
            expect(page.locator(".assistant")).to_have_text([markup] * turn)
            expect(page.locator("#send")).to_have_text("Send")
        assert [message["content"] for message in asked[1]["messages"]] == ["<i>Hi</i>", markup, "<i>Hi</i>"]
        values = engine.metrics()
        hits = 100 * values["prefix_cache_hits_total"] / values["prefix_cache_queries_total"]
        expect(page.locator("#hits b")).to_have_text(f"{hits:.1f}%")
        page.get_by_label("Message").fill("the fox " * 900)
        page.keyboard.press("Enter")
        expect(page.locator(".error")).to_contain_text("maximum context length")
        assert page.locator("#turns img, #turns i, header b").count() == 0
        assert page.title() == "Continuo"
        assert problems == []
        page.get_by_role("button", name="Clear").click()
        expect(page.locator("#turns p")).to_have_count(0)
