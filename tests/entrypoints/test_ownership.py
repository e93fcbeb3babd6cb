"""Sessions and requests in progress belong to the credential that made them."""

import asyncio
import contextlib
import json

import httpx
import pytest

from continuo import AsyncEngine
from support.servers import serving

ALICE = {"Authorization": "Bearer alice"}
BOB = {"X-Api-Key": "bob"}
ENDLESS = {"prompt": "a", "ignore_eos": True, "max_tokens": 1000, "n": 128, "stream": True}


@contextlib.contextmanager
def running(http, headers, **fields):
    """Yields the id of a reply that is in progress, and its remaining lines."""
    with http.stream("POST", "/v1/completions", json=ENDLESS | fields, headers=headers) as reply:
        assert reply.status_code == 200
        lines = reply.iter_lines()
        yield json.loads(next(lines).removeprefix("data: "))["id"], lines


def aborts(http, headers, rid):
    return http.post("/abort_request", json={"rid": rid}, headers=headers).json()["found"]


@pytest.mark.parametrize("fields", [{}, {"rid": "job-1"}])
def test_only_its_maker_aborts_a_request(agent, fields):
    with running(agent, ALICE, **fields) as (name, lines):
        assert not aborts(agent, BOB, name)
        assert not aborts(agent, {}, name)
        assert aborts(agent, ALICE, name)
        assert '"finish_reason":"abort"' in "".join(lines)


def test_two_clients_may_use_one_rid(agent):
    with running(agent, ALICE, rid="job-1"):
        body = {"text": "a", "rid": "job-1", "max_tokens": 1}
        again = [agent.post("/generate", json=body, headers=who) for who in (ALICE, BOB)]
        assert [reply.status_code for reply in again] == [400, 200]
        assert aborts(agent, ALICE, "job-1")


def test_a_session_is_its_makers_alone(agent):
    def statuses(headers):
        turn = {"text": "a", "session_params": {"id": "hers"}, "max_tokens": 1}
        calls = [
            ("/generate", turn),
            *((path, {"session_id": "hers"}) for path in ("/abort_request", "/close_session")),
        ]
        return [agent.post(path, json=body, headers=headers).status_code for path, body in calls]

    agent.post("/open_session", json={"session_id": "hers"}, headers=ALICE).raise_for_status()
    for _ in range(70):  # enough for ended sessions to be forgotten
        agent.post("/close_session", json={"session_id": agent.post("/open_session").json()}).raise_for_status()
    assert agent.post("/open_session", json={"session_id": "hers"}, headers=BOB).status_code == 409
    assert [statuses(headers) for headers in (BOB, {}, ALICE, ALICE)] == [[404] * 3] * 2 + [[200] * 3, [410] * 3]


def test_an_admin_aborts_anyones_request_but_reads_no_session(tiny):
    engine = AsyncEngine(tiny, enable_admin=True, orchestrator="inline")
    with serving(engine) as url, httpx.Client(base_url=url, timeout=60) as http:
        with running(http, ALICE, rid="job-1") as (_, lines):
            assert aborts(http, {}, "job-1")
            assert '"finish_reason":"abort"' in "".join(lines)
        session = http.post("/open_session", headers=ALICE).json()
        assert http.post("/abort_request", json={"session_id": session}).status_code == 200
        assert http.post("/generate", json={"text": "a", "session_params": {"id": session}}).status_code == 404
    asyncio.run(engine.close())
