"""Kills and freezes a server's children under load, and checks that no client can tell but by a pause.

Every request runs once undisturbed, and then again amid the faults, while a tenth of the clients hang up. Other
flags go to the server. With split stages, every other fault kills one end of a transfer that is under way.
"""

import argparse
import contextlib
import http.client
import json
import random
import re
import signal
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import islice, pairwise
from pathlib import Path

import psutil
from servers import MODEL, continuo_command, launched, server_info, wait_until_idle

from continuo.entrypoints.bench.workload import WORDS

STAGES = ("prefill", "decode")
FEATURES = [
    {"temperature": 0},
    {"n": 3, "top_p": 0.9},
    {"repetition_penalty": 1.2, "presence_penalty": 0.5, "frequency_penalty": 0.3},
    {"stop": [" the s", "e, ", "and and"], "min_tokens": 4},
    {"logprobs": 2},
    {"temperature": 2.5},  # stray bytes
    {"priority": -1, "top_k": 20},
]


def make_request(seed, longest):
    rng = random.Random(seed)
    text = " ".join(WORDS[: rng.choice([0, 40])] + rng.choices(WORDS, k=rng.randint(1, 30)))
    body = {"seed": seed, "max_tokens": rng.randint(4, longest), "stream": rng.random() < 0.7, "return_token_ids": True}
    body |= rng.choice(FEATURES) | rng.choice(FEATURES)
    if rng.random() < 0.5:
        return "/v1/completions", body | {"prompt": text}
    logprobs = {"logprobs": True, "top_logprobs": 2} if "logprobs" in body else {}
    return "/v1/chat/completions", body | logprobs | {"messages": [{"role": "user", "content": text}]}


def ask(port, path, body, hangs_up=False):
    """Every choice that came, by index and in order, and the longest wait between two events."""
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=600)) as connection:
        connection.request("POST", path, json.dumps(body))
        if hangs_up:
            time.sleep(random.Random(body["seed"]).random() / 4)
            return None, 0
        reply = connection.getresponse()
        lines = (line[6:] for line in reply if line.startswith(b"data: {")) if body["stream"] else [reply.read()]
        times, events = zip(*((time.perf_counter(), json.loads(line)) for line in lines), strict=True)
    choices = [choice for event in events for choice in event.get("choices", [event | {"index": -1}])]
    return sorted(choices, key=lambda choice: choice["index"]), max((b - a for a, b in pairwise(times)), default=0)


def catch_a_transfer(port, calls, rng):
    """Holds a receiver until a fetch is due, then lets it begin on a frozen sender. Returns an end, and the sender."""

    def has_inbound():
        return next(own["inbound"] for own in server_info(port)["workers"] if own["name"] == names[1])

    while not all(call.done() for call in calls):
        info = server_info(port)
        names = [rng.choice([own["name"] for own in info["workers"] if own["stage"] == stage]) for stage in STAGES]
        ends = [next(own for own in info["processes"] if own["role"] == name) for name in names]
        sender, receiver = (psutil.Process(own["pid"]) for own in ends)
        receiver.suspend()
        time.sleep(0.1)
        if is_due := has_inbound():
            sender.suspend()
        receiver.resume()
        time.sleep(0.3 if is_due else 0.02)  # far longer than any transfer takes
        if is_due and has_inbound():
            return rng.choice(ends), sender
        sender.resume()
    raise SystemExit("the work ran out before a transfer was caught")


def disturb(port, unsent, total, faults, rng):
    """Spreads the faults over the requests' progress. Returns the calls, and the times to get over each kind."""
    calls, pauses, share = [], {}, total // (faults + 2)
    for count in range(faults):
        # Work is let in by shares, or the workers that are left could finish all of it during one restart.
        calls += islice(unsent, (count + 3) * share - len(calls))
        while sum(call.done() for call in calls) < (count + 0.5) * share:
            time.sleep(0.005)
        while not (info := server_info(port))["sequences"]["open"]:
            assert not all(call.done() for call in calls), "the work ran out before the faults did"
        blow = signal.SIGSTOP if count % 4 == 3 else signal.SIGKILL
        victim, frozen = rng.choice(info["processes"]), None
        if count % 2 == 0 and any(own["stage"] == "prefill" for own in info["workers"]):
            victim, frozen = catch_a_transfer(port, calls, rng)
        began = time.perf_counter()
        psutil.Process(victim["pid"]).send_signal(blow)
        if frozen and frozen.pid != victim["pid"]:
            frozen.resume()
        while (now := server_info(port))["restarts"] == info["restarts"] or not is_whole(now):
            time.sleep(0.01)
        how = "frozen" if blow == signal.SIGSTOP else "killed in mid-transfer" if frozen else "killed"
        pauses.setdefault(f"{re.sub(r'-[0-9]+', '', victim['role'])} {how}", []).append(time.perf_counter() - began)
    return [*calls, *unsent], pauses


def is_whole(info):
    return all(own["status"] == "ok" for own in (info, *info["workers"]))


def shared_memory():
    """Named segments, and the rings that any process still maps."""
    found = set(Path("/dev/shm").glob("*"))
    for maps in Path("/proc").glob("[0-9]*/maps"):
        with contextlib.suppress(OSError):
            found |= {maps} if "continuo-ring" in maps.read_text() else set()
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--requests", type=int, default=1000)
    parser.add_argument("--faults", type=int, default=20)
    parser.add_argument("--max-tokens", type=int, default=48)
    parser.add_argument("--watchdog-timeout", default="2", help="a freeze lasts this many seconds, and a restart")
    parser.add_argument("--seed", type=int, default=0)
    args, flags = parser.parse_known_args()
    rng = random.Random(args.seed)
    requests = [make_request(rng.getrandbits(32), args.max_tokens) for _ in range(args.requests)]
    leavers = set(rng.sample(range(args.requests), args.requests // 10))
    command = continuo_command(args.model, "--watchdog-timeout", args.watchdog_timeout, *flags)
    memory_before = shared_memory()
    with launched(command) as server, ThreadPoolExecutor(24) as pool:
        expected = [choices for choices, _ in pool.map(lambda request: ask(server.port, *request), requests)]
        assert all(choices[0]["index"] == 0 for choices in expected), "a request failed with no fault"
        # On the first run's cache, no prompt would be read or transferred again.
        cold = [(path, body | {"cache_salt": "disturbed"}) for path, body in requests]
        unsent = (pool.submit(ask, server.port, *request, i in leavers) for i, request in enumerate(cold))
        calls, pauses = disturb(server.port, unsent, args.requests, args.faults, rng)
        outcomes = [call.result() for call in calls]
        wait_until_idle(server.port)
        workers = server_info(server.port)["workers"]
    left = shared_memory() - memory_before
    wrong = [i for i, (choices, _) in enumerate(outcomes) if i not in leavers and choices != expected[i]]
    print(f"{args.requests - len(leavers) - len(wrong)} requests unchanged, {len(leavers)} hung up, {len(wrong)} wrong")
    for kind, seconds in sorted(pauses.items()):
        print(f"{kind}, {len(seconds)} times: back in {statistics.median(seconds):.1f} s, at worst {max(seconds):.1f}")
    print(f"The longest pause inside a stream: {max(gap for _, gap in outcomes):.1f} s")
    done, failed = (sum(own[name] for own in workers) for name in ("transfers_total", "transfer_failures_total"))
    print(f"{done:.0f} transfers, {failed:.0f} more that failed, and {len(left)} shared-memory segments left behind")
    for i in wrong[:3]:
        print(requests[i], outcomes[i][0], expected[i], sep="\n")
    return bool(wrong or left)


if __name__ == "__main__":
    sys.exit(main())
