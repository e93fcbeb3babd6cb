"""Kills and freezes a server's children under load, and checks that clients notice nothing but a pause.

Every request runs once undisturbed. The requests are then repeated, as often as the faults need, while a tenth of the
clients hang up. With split stages, every other fault kills one end of a transfer that is under way. Flags that are not
listed here go to the server.
"""

import argparse
import contextlib
import http.client
import itertools
import json
import random
import re
import signal
import statistics
import sys
import tempfile
import time
from collections import defaultdict, deque
from concurrent.futures import ThreadPoolExecutor, as_completed, wait
from pathlib import Path

import psutil

sys.path.append(str(Path(__file__).resolve().parents[1] / "testing"))

from servers import MODEL, continuo_command, launched, server_info, wait_until_idle

from continuo.entrypoints.bench.workload import WORDS

CLIENTS = 24
LEAST_REQUESTS_PER_FAULT = 20
LONGEST_RECOVERY_S = 300
POLL_S = 0.05
PROGRESS_EVERY_S = 30
FEATURES = [
    {"temperature": 0},
    {"n": 3, "top_p": 0.9},
    {"repetition_penalty": 1.2, "presence_penalty": 0.5, "frequency_penalty": 0.3},
    {"stop": [" the s", "e, ", "and and"], "min_tokens": 4},
    {"logprobs": 2},
    {"temperature": 2.5},  # stray bytes
    {"priority": -1, "top_k": 20},
]


def make_request(seed, most_tokens):
    """Returns a route and a body."""
    rng = random.Random(seed)
    text = " ".join(WORDS[: rng.choice([0, 40])] + rng.choices(WORDS, k=rng.randint(1, 30)))
    body = {"seed": seed, "max_tokens": rng.randint(4, most_tokens), "return_token_ids": True}
    body["stream"] = rng.random() < 0.7
    if rng.random() < 0.2:
        schema = {"type": "object", "properties": {"word": {"enum": rng.sample(WORDS, 3)}}, "required": ["word"]}
        body["structured_outputs"] = {"json": schema}
    else:
        body |= rng.choice(FEATURES) | rng.choice(FEATURES)
    if rng.random() < 0.5:
        return "/v1/completions", body | {"prompt": text}
    if "logprobs" in body:
        body |= {"logprobs": True, "top_logprobs": 2}
    return "/v1/chat/completions", body | {"messages": [{"role": "user", "content": text}]}


def uncached(body, label):
    """Returns a body that has the same answer, but whose prompt and schema no cache of the server holds."""
    body = body | {"cache_salt": label}
    if "structured_outputs" in body:
        body["structured_outputs"] = {"json": body["structured_outputs"]["json"] | {"title": label}}
    return body


def ask(port, path, body):
    """Returns every choice that came, by index and in order, and the longest wait between two events."""
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=600)) as connection:
        connection.request("POST", path, json.dumps(body))
        reply = connection.getresponse()
        if body["stream"] and reply.status == 200:
            lines = (line.removeprefix(b"data: ") for line in reply if line.startswith(b"data: {"))
        else:
            lines = [reply.read()]
        times = []
        choices = []
        for line in lines:
            times.append(time.perf_counter())
            event = json.loads(line)
            choices += event.get("choices", [event | {"index": -1}])  # an error sorts first
    longest_wait = max((later - earlier for earlier, later in itertools.pairwise(times)), default=0)
    return sorted(choices, key=lambda choice: choice["index"]), longest_wait


def hang_up(port, path, body):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=600)) as connection:
        connection.request("POST", path, json.dumps(body))
        time.sleep(random.Random(body["seed"]).random() / 4)


class Load:
    """Repeats the requests, and compares each reply with the undisturbed one."""

    def __init__(self, port, pool, requests):
        self._port = port
        self._pool = pool
        self._requests = requests
        self._expected = [choices for choices, _ in pool.map(lambda request: ask(port, *request), requests)]
        for request, choices in zip(requests, self._expected, strict=True):
            if not choices or choices[0]["index"] != 0:
                raise SystemExit(f"a request failed with no fault: {request} got {choices}")
        self._calls = []
        self.num_hung_up = 0
        self.wrong = []
        self.longest_waits = []  # one for each reply

    @property
    def num_sent(self):
        return len(self._calls)

    def send(self, count):
        """Starts so many requests. Returns the futures of those whose clients wait for the reply."""
        answered = []
        for number in range(self.num_sent, self.num_sent + count):
            path, body = self._requests[number % len(self._requests)]
            body = uncached(body, f"round {number // len(self._requests)}")
            if number % 10 == 9:
                self.num_hung_up += 1
                self._calls.append(self._pool.submit(hang_up, self._port, path, body))
            else:
                self._calls.append(self._pool.submit(self._compare, number, path, body))
                answered.append(self._calls[-1])
        return answered

    def finish(self):
        self.send(max(len(self._requests) - self.num_sent, 0))
        for call in self._calls:
            call.result()

    def _compare(self, number, path, body):
        expected = self._expected[number % len(self._requests)]
        try:
            choices, longest_wait = ask(self._port, path, body)
        except (OSError, http.client.HTTPException) as error:
            choices, longest_wait = repr(error), 0
        self.longest_waits.append(longest_wait)
        if choices != expected:
            self.wrong.append(f"{body}\n  got {choices}\n  not {expected}")


class Faults:
    """Brings down one child at a time, and waits until the server has replaced it."""

    def __init__(self, port, load, requests_per_fault, rng):
        self._port = port
        self._load = load
        self._requests_per_fault = requests_per_fault
        self._rng = rng
        self.recovery_seconds = defaultdict(list)  # by kind of fault
        self.children = set()  # all that were seen
        self.num_restarts_due = 0  # that the server must count, which leaves out the grammar checker's
        self._recent_calls = deque([[], []], maxlen=2)  # those that the last two faults met

    def inject(self, number):
        # The server rightly gives up on a request that fails three times in a row, so none may meet three faults.
        wait(self._recent_calls[0])
        self._recent_calls.append([])
        info = server_info(self._port)
        self.children |= {psutil.Process(child["pid"]) for child in info["processes"]}
        sender = None
        if number % 2 == 0 and any(worker["stage"] == "prefill" for worker in info["workers"]):
            victim, sender = self._catch_transfer(info)
            blow, how = signal.SIGKILL, "killed in mid-transfer"
        else:
            self._wait_for_open_requests()
            victim = self._rng.choice(info["processes"])
            blow, how = (signal.SIGSTOP, "frozen") if number % 4 == 3 else (signal.SIGKILL, "killed")
        began = time.perf_counter()
        psutil.Process(victim["pid"]).send_signal(blow)
        if sender and sender.pid != victim["pid"]:
            sender.resume()
        self._wait_for_replacement(victim)
        role = re.sub(r"-[0-9]+", "", victim["role"])
        if role != "grammar checker":
            self.num_restarts_due += 1
        self.recovery_seconds[f"{role} {how}"].append(time.perf_counter() - began)

    def _wait_for_open_requests(self):
        """Returns once some new requests have ended, which shows that work has resumed, and others have not."""
        while True:
            calls = self._load.send(self._requests_per_fault)
            self._recent_calls[-1] += calls
            for _ in itertools.islice(as_completed(calls), len(calls) // 3):
                pass
            if not all(call.done() for call in calls):
                return

    def _catch_transfer(self, info):
        """Has a fetch begin on a frozen sender. Returns either end of that transfer, and the sender."""
        ends = []
        for stage in ("prefill", "decode"):
            name = self._rng.choice([worker["name"] for worker in info["workers"] if worker["stage"] == stage])
            ends.append(next(child for child in info["processes"] if child["role"] == name))
        sender, receiver = (psutil.Process(child["pid"]) for child in ends)

        def has_inbound():
            workers = server_info(self._port)["workers"]
            return any(worker["inbound"] for worker in workers if worker["name"] == ends[1]["role"])

        for _ in range(100):
            self._wait_for_open_requests()
            receiver.suspend()
            self._recent_calls[-1] += self._load.send(4)
            time.sleep(0.1)
            is_due = has_inbound()
            if is_due:
                sender.suspend()
            receiver.resume()
            if is_due:
                time.sleep(0.3)  # far longer than any transfer takes
                if has_inbound():
                    return self._rng.choice(ends), sender
                sender.resume()
        raise SystemExit("no transfer could be caught")

    def _wait_for_replacement(self, victim):
        deadline = time.monotonic() + LONGEST_RECOVERY_S
        while time.monotonic() < deadline:
            time.sleep(POLL_S)
            info = server_info(self._port)
            pids = [child["pid"] for child in info["processes"] if child["role"] == victim["role"]]
            is_serving = all(part["status"] == "ok" for part in (info, *info["workers"]))
            if is_serving and pids and victim["pid"] not in pids:
                return
        raise SystemExit(f"{victim} was not replaced in {LONGEST_RECOVERY_S} s: {info}")


def disturb(load, faults, num_faults):
    began = printed_at = time.monotonic()
    for number in range(num_faults):
        faults.inject(number)
        if time.monotonic() - printed_at > PROGRESS_EVERY_S:
            printed_at = time.monotonic()
            progress = f"{number + 1} of {num_faults} faults in {printed_at - began:.0f} s"
            print(f"{progress}: {load.num_sent} requests, {len(load.wrong)} wrong", flush=True)
    load.finish()


def report(load, faults, info, left_behind):
    num_unchanged = len(load.longest_waits) - len(load.wrong)
    print(f"{num_unchanged} requests unchanged, {load.num_hung_up} hung up, {len(load.wrong)} wrong")
    for kind, seconds in sorted(faults.recovery_seconds.items()):
        print(f"{kind}, {len(seconds)} times: back in {statistics.median(seconds):.1f} s, at worst {max(seconds):.1f}")
    num_faults = sum(map(len, faults.recovery_seconds.values()))
    print(f"{num_faults} faults, {faults.num_restarts_due} in replicas, which restarted {info['restarts']} times")
    print(f"The longest pause inside a stream: {max(load.longest_waits):.1f} s")
    done = sum(worker["transfers_total"] for worker in info["workers"])
    failed = sum(worker["transfer_failures_total"] for worker in info["workers"])
    print(f"{done:.0f} transfers, and {failed:.0f} more that failed")
    print(f"{len(left_behind)} processes left behind", *left_behind)
    for description in load.wrong[:3]:
        print(description)


def run(args, model, server_flags):
    """Returns whether every reply was unchanged, every restart was counted, and nothing was left behind."""
    rng = random.Random(args.seed)
    requests = [make_request(rng.getrandbits(32), args.max_tokens) for _ in range(args.requests)]
    requests_per_fault = max(args.requests // (args.faults + 1), LEAST_REQUESTS_PER_FAULT)
    command = continuo_command(model, "--watchdog-timeout", args.watchdog_timeout, *server_flags)
    with launched(command) as server, ThreadPoolExecutor(CLIENTS) as pool:
        load = Load(server.port, pool, requests)
        faults = Faults(server.port, load, requests_per_fault, rng)
        disturb(load, faults, args.faults)
        wait_until_idle(server.port)
        info = server_info(server.port)
        faults.children |= {psutil.Process(child["pid"]) for child in info["processes"]}
    # Shared memory has no name, so it can be left behind only with a process.
    _, left_behind = psutil.wait_procs(faults.children, timeout=10)
    report(load, faults, info, left_behind)
    return not (load.wrong or left_behind) and info["restarts"] >= faults.num_restarts_due


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    models = parser.add_mutually_exclusive_group()
    models.add_argument("--model", default=MODEL)
    models.add_argument("--tiny", action="store_true", help="use a tiny model with random weights")
    parser.add_argument("--requests", type=int, default=1000, help="distinct requests, each of which runs undisturbed")
    parser.add_argument("--faults", type=int, default=20)
    parser.add_argument("--max-tokens", type=int, default=48)
    parser.add_argument("--watchdog-timeout", default="2", help="a freeze lasts this many seconds, and a restart")
    parser.add_argument("--seed", type=int, default=0)
    args, server_flags = parser.parse_known_args()
    if args.requests < 1 or args.faults < 0 or args.max_tokens < 4:
        parser.error("--requests must be at least 1, --faults at least 0, and --max-tokens at least 4")
    with tempfile.TemporaryDirectory() as folder:
        model = args.model
        if args.tiny:
            from support.checkpoints import make_checkpoint

            model = str(make_checkpoint(Path(folder)))
        sys.exit(0 if run(args, model, server_flags) else 1)


if __name__ == "__main__":
    main()
