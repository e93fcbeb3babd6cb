"""Finds how many replicas one front can feed, with runners that only sleep.

Each replica has 64 sequences and takes 20 ms a step, so it offers 3,200 tokens a second. The replicas, their
detokenizers and the clients share this machine with the front, so the front's own processor time is given too: it
is one Python process, and can use about one core.
"""

import argparse
import asyncio
import json
import os
import random
import shlex
import sys
import time
from pathlib import Path

import psutil
from servers import MODEL, launched, server_info

from continuo.engine.descriptors import raise_descriptor_limit

IDLE = str(Path(__file__).resolve().parent / "idle")
SEQUENCES = 64
STEP_S = 0.02
PROMPT_TOKENS = 256
MAX_TOKENS = 256
SETTINGS = f"--load-format dummy --device cpu --threads 1 --max-num-seqs {SEQUENCES} --max-num-batched-tokens 8192"
SETTINGS += f" --max-model-len 1024 --kv-cache-tokens {SEQUENCES * 1024} --log-level error"


async def client(port, streams, rng):
    """Sends requests until it is cancelled. It parses no reply, so as to leave the cores to the server."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    try:
        while True:
            prompt = rng.choices(range(1000, 20000), k=PROMPT_TOKENS)
            count = rng.randint(MAX_TOKENS // 2, 3 * MAX_TOKENS // 2)
            body = json.dumps({"prompt": prompt, "max_tokens": count, "stream": streams}).encode()
            writer.write(
                b"POST /v1/completions HTTP/1.1\r\nHost: bench\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)
            )
            tail = b""
            while (b"[DONE]" if streams else b'"usage"') not in tail:
                await asyncio.sleep(0.25 if streams else 0)
                tail = tail[-8:] + await reader.read(1 << 20)
                assert b'"error"' not in tail, tail
    finally:
        writer.close()


async def measure(server, replicas, streams, seconds):
    def mark():
        tokens = server_info(server.port)["metrics"]["generation_tokens_total"]
        return tokens, sum(psutil.Process(server.pid).cpu_times()[:2]), time.perf_counter()

    count = replicas * SEQUENCES * 9 // 8  # a few more than can run, so that every batch is full
    clients = [asyncio.create_task(client(server.port, streams, random.Random(index))) for index in range(count)]
    marks = []
    for wait in (4, seconds):
        await asyncio.sleep(wait)
        marks.append(await asyncio.to_thread(mark))
    for task in clients:
        if not task.cancel():
            task.result()
    tokens, front_s, elapsed = (after - before for before, after in zip(*marks, strict=True))
    return tokens / elapsed, front_s / elapsed


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--replicas", type=int, nargs="+", default=[1, 2, 4, 8, 16])
    parser.add_argument("--seconds", type=float, default=8)
    args = parser.parse_args()
    os.environ["IDLE_STEP_SECONDS"] = str(STEP_S)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [IDLE, os.environ.get("PYTHONPATH")]))
    raise_descriptor_limit()
    print(
        "| Replicas | Replies | Tokens a second | Of what they offer | The front's share of a core | At a whole core |"
    )
    for replicas in args.replicas:
        command = shlex.join(
            [sys.executable, "-c", "import idle_worker; idle_worker.serve()", "serve", MODEL, "--dp", str(replicas)]
        )
        with launched(f"{command} {SETTINGS} --port {{port}}") as server:
            for streams in (False, True):
                rate, share = asyncio.run(measure(server, replicas, streams, args.seconds))
                offered = replicas * SEQUENCES / STEP_S
                kind = "streamed" if streams else "whole"
                print(
                    f"| {replicas} | {kind} | {rate:,.0f} | {rate / offered:.0%} | {share:.0%} | {rate / share:,.0f} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
