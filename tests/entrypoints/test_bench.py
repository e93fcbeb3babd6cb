import asyncio
import json
import socket
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from continuo import AsyncEngine
from continuo.entrypoints.bench.client import Timing
from continuo.entrypoints.bench.load import run_load, summarize
from continuo.entrypoints.cli.main import main
from support.servers import serving

SMALL = ["--num-prompts", "6", "--input-len", "4:9", "--output-len", "5"]


@pytest.fixture(scope="module")
def url(tiny):
    engine = AsyncEngine(tiny, orchestrator="inline")
    with serving(engine) as url:
        yield url
    asyncio.run(engine.close())


@pytest.mark.parametrize("endpoint", ["/v1/completions", "/v1/chat/completions"])
def test_serve_reports_as_text_json_and_a_plot(url, tmp_path, capsys, endpoint):
    files = ["--output-json", str(tmp_path / "r.json"), "--plot", str(tmp_path / "r.png")]
    load = ["--max-concurrency", "2", "--request-rate", "500", "--extra-body", '{"logit_bias": {"70": 100}}']
    assert main(["bench", "serve", "--base-url", f"{url}/v1/", "--endpoint", endpoint, *SMALL, *load, *files]) == 0
    report = json.loads((tmp_path / "r.json").read_text())
    assert report["format_version"] == 1
    assert report["completed"] == 6
    assert report["total_output_tokens"] == 30
    assert [len(request["chunks"]) for request in report["requests"]] == [5] * 6
    assert 0 < report["ttft_ms"]["p50"] <= report["ttft_ms"]["p99"] <= report["e2el_ms"]["max"]
    assert "Inter-token latency" in capsys.readouterr().out
    assert (tmp_path / "r.png").read_bytes().startswith(b"\x89PNG")


def test_throughput_counts_every_token(tiny, tmp_path):
    flags = ["--random-prefix-len", "20", "--input-len", "4", "--orchestrator", "inline", "--quantization", "int8"]
    assert main(["bench", "throughput", str(tiny), *SMALL, *flags, "--output-json", str(tmp_path / "r.json")]) == 0
    report = json.loads((tmp_path / "r.json").read_text())
    assert report["total_input_tokens"] == 6 * 24
    assert report["total_output_tokens"] == 30
    assert report["output_throughput"] == 30 / report["duration"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--model", "other"], "status 404"),
        (["--token-ids"], "token ids from 0 to 420"),
        (["--input-len", "5000"], "6 of 6 requests failed"),
        (["--output-json", "/no/such/folder.json"], "cannot write"),
        (["--plot", "plot.doc"], "must end in"),
        (["--base-url", "127.0.0.1:1"], "must look like"),
    ],
)
def test_failures_are_explained(url, capsys, flags, message):
    assert main(["bench", "serve", "--base-url", url, *SMALL, *flags]) == 1
    assert message in capsys.readouterr().err


def test_a_server_that_is_not_listening_is_named(capsys):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        assert main(["bench", "serve", "--base-url", f"http://127.0.0.1:{unused.getsockname()[1]}"]) == 1
    assert "cannot list the models at http://127.0.0.1" in capsys.readouterr().err


def test_another_servers_plain_stream_with_no_usage_is_counted_by_chunks(tmp_path):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(200 if self.headers["Authorization"] == "Bearer k" else 401)
            self.end_headers()
            self.wfile.write(b": ping\r\n\r\n" + b'data:{"choices": [{"text": "a"}]}\r\n\r\n' * 3)
            self.wfile.write(b'data:{"choices": [{"text": "", "finish_reason": "stop"}]}\r\n\r\n')

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        flags = ["--base-url", f"http://127.0.0.1:{server.server_port}", "--model", "m", "--api-key", "k"]
        assert main(["bench", "serve", *flags, *SMALL, "--output-json", str(tmp_path / "r.json")]) == 0
        server.shutdown()
    report = json.loads((tmp_path / "r.json").read_text())
    assert report["total_output_tokens"] == 18
    assert "were asked for" in report["caveats"][0]
    assert "no usage" in report["caveats"][1]


def test_a_refusal_that_quotes_the_key_is_shown_without_it(capsys, monkeypatch):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(401)
            self.end_headers()
            self.wfile.write(f"wrong: {self.headers['Authorization']}".encode())

    monkeypatch.setenv("VLLM_API_KEY", "sesame")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        assert main(["bench", "serve", "--base-url", f"http://127.0.0.1:{server.server_port}"]) == 1
        server.shutdown()
    assert "status 401: 'wrong: Bearer (not shown)'" in capsys.readouterr().err


def test_concurrency_is_reached_and_not_passed():
    together = threading.Barrier(3)
    open_now = []
    seen = []

    def send(job):
        open_now.append(job)
        together.wait(10)
        seen.append(len(open_now))
        together.wait(10)
        open_now.remove(job)
        return Timing(time.perf_counter())

    assert len(run_load(send, range(12), concurrency=3)) == 12
    assert set(seen) == {3}


def test_the_summarys_arithmetic():
    timings = [Timing(10, [1, 2, 4], 4, 7, 3), Timing(11, [3], 3, 5, 1), Timing(12, [], 6, error="refused")]
    summary = summarize(timings)
    assert summary["completed"] == 2
    assert summary["failed"] == 1
    assert summary["output_throughput"] == 4 / 8
    assert summary["ttft_ms"]["p50"] == 2000
    assert summary["itl_ms"]["max"] == 2000
    assert summary["tpot_ms"]["mean"] == 1500
