"""Times streamed requests to any OpenAI-compatible server."""

import contextlib
import http.client
import json
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from continuo.entrypoints.bench.workload import Job

_TIMEOUT_S = 900


@dataclass
class Timing:
    """One request's times and counts. Times are in seconds since it was sent."""

    began: float  # on the performance counter
    chunks: list[float] = field(default_factory=list)
    seconds: float = 0.0
    input_tokens: int = 0
    output_tokens: int = 0
    error: str | None = None
    has_usage: bool = True


class Server:
    def __init__(self, base_url: str, api_key: str | None = None) -> None:
        self.url = base_url.rstrip("/").removesuffix("/v1")
        self._parts = urlsplit(self.url)
        if self._parts.scheme not in ("http", "https") or not self._parts.hostname or "@" in self._parts.netloc:
            raise ValueError("--base-url must look like http://HOST:PORT or https://HOST/PATH, with no password")
        self._headers = {"Content-Type": "application/json"}
        self._api_key = api_key
        if api_key:
            self._headers["Authorization"] = f"Bearer {api_key}"

    def first_model(self) -> str:
        try:
            with self._request("/v1/models") as reply:
                return str(json.load(reply)["data"][0]["id"])
        except (OSError, http.client.HTTPException) as error:
            raise ValueError(f"cannot list the models at {self.url}: {error}") from None
        except (json.JSONDecodeError, LookupError, TypeError):
            raise ValueError(f"{self.url}/v1/models names no model; give one with --model") from None

    def time(self, endpoint: str, fields: dict[str, Any], job: Job[Any]) -> Timing:
        prompt = " ".join(job.prompt) if isinstance(job.prompt[0], str) else job.prompt
        is_chat = endpoint.endswith("chat/completions")
        body = {"messages": [{"role": "user", "content": prompt}]} if is_chat else {"prompt": prompt}
        streaming = {"max_tokens": job.max_tokens, "stream": True, "stream_options": {"include_usage": True}}
        data = json.dumps(body | streaming | fields).encode()
        timing = Timing(time.perf_counter())
        try:
            with self._request(endpoint, data) as reply:
                usage = _read_events(reply, timing)
            timing.has_usage = "completion_tokens" in usage
            timing.input_tokens = int(usage.get("prompt_tokens", len(job.prompt)))
            timing.output_tokens = int(usage.get("completion_tokens", len(timing.chunks)))
        except (OSError, http.client.HTTPException, ValueError, TypeError, AttributeError) as error:
            timing.error = str(error) or repr(error)
        timing.seconds = time.perf_counter() - timing.began
        return timing

    @contextlib.contextmanager
    def _request(self, path: str, data: bytes | None = None) -> Iterator[http.client.HTTPResponse]:
        # Directly, and with no redirect: a proxy would be timed too, and the key is for this host alone.
        kind = http.client.HTTPSConnection if self._parts.scheme == "https" else http.client.HTTPConnection
        with contextlib.closing(kind(self._parts.netloc, timeout=_TIMEOUT_S)) as connection:
            connection.request("POST" if data else "GET", self._parts.path + path, data, self._headers)
            with connection.getresponse() as reply:
                if reply.status != 200:
                    raise ConnectionError(f"status {reply.status}: {self._error_text(reply)!r}")
                yield reply

    def _error_text(self, reply: http.client.HTTPResponse) -> str:
        """Returns the start of the reply's text, without the key, which some servers quote."""
        text = reply.read(1 << 16).decode(errors="replace")
        return (text.replace(self._api_key, "(not shown)") if self._api_key else text)[:300]


def _read_events(reply: http.client.HTTPResponse, timing: Timing) -> dict[str, Any]:
    """Notes when each piece of output came, and returns the usage."""
    usage: dict[str, Any] = {}
    finished = False
    for line in reply:
        now = time.perf_counter() - timing.began
        if not line.startswith(b"data:") or b"{" not in line:
            continue
        event = json.loads(line.removeprefix(b"data:"))
        if event.get("error"):
            raise ConnectionError(f"the stream ended with an error: {event['error']!r}")
        usage = event.get("usage") or usage
        for choice in event.get("choices") or ():
            delta = choice.get("delta") or {}
            ends = bool(choice.get("finish_reason"))
            has_output = choice.get("text") or any(value for name, value in delta.items() if name != "role")
            if has_output or (ends and not timing.chunks):
                timing.chunks.append(now)
            finished |= ends
    if not finished:
        raise ConnectionError("the reply is no event stream, or it broke off before a finish reason")
    return usage
