"""`continuo bench serve` and `continuo bench throughput`."""

import argparse
import dataclasses
import functools
import math
import secrets
import time
from typing import Any

import continuo
from continuo.configs.access import api_key
from continuo.engine.descriptors import raise_descriptor_limit
from continuo.entrypoints.bench import report
from continuo.entrypoints.bench.client import Server
from continuo.entrypoints.bench.load import caveats, run_load, summarize, throughputs
from continuo.entrypoints.bench.workload import TOKEN_IDS, WORDS, Workload
from continuo.entrypoints.cli.flags import given_settings


def _plan(args: argparse.Namespace) -> tuple[Workload, int, dict[str, Any]]:
    workload = Workload(args.num_prompts, args.random_input_len, args.random_output_len, args.random_prefix_len)
    seed = secrets.randbits(32) if args.seed is None else args.seed  # the same prompts again would be cache hits
    return workload, seed, {"ignore_eos": True} if args.ignore_eos else {}


def serve(args: argparse.Namespace) -> None:
    report.check_outputs(args.output_json, args.plot)
    if args.token_ids and args.endpoint.endswith("chat/completions"):
        raise ValueError("chat takes no --token-ids; use --endpoint /v1/completions")
    if not args.endpoint.startswith("/"):
        raise ValueError("--endpoint must begin with /, as /v1/completions does")
    if args.extra_body.get("n", 1) != 1:
        raise ValueError("n must be 1, or several outputs' tokens would be timed as one stream")
    raise_descriptor_limit()
    workload, seed, fields = _plan(args)
    server = Server(args.base_url, api_key(args.api_key or None))
    fields = {"model": args.model or server.first_model()} | fields | args.extra_body
    send = functools.partial(server.time, args.endpoint, fields)
    vocabulary: Any = TOKEN_IDS if args.token_ids else WORDS
    warm_ups, jobs = workload.jobs(vocabulary, seed, args.num_warmups)
    for timing in run_load(send, warm_ups, args.max_concurrency):
        if timing.error:
            raise ValueError(f"a first request to {server.url}{args.endpoint} failed: {timing.error}")
    timings = run_load(send, jobs, args.max_concurrency, args.request_rate)
    summary = summarize(timings) | {"caveats": caveats(timings, jobs)}
    report.print_summary(summary)
    if args.output_json:
        rate = args.request_rate if math.isfinite(args.request_rate) else None
        load = {"max_concurrency": args.max_concurrency, "request_rate": rate, "seed": seed}
        method = {"url": server.url + args.endpoint, "fields": fields, **dataclasses.asdict(workload), **load}
        requests = [dataclasses.asdict(t) | {"began": t.began - timings[0].began} for t in timings]
        report.write_json(args.output_json, {"method": method, **summary, "requests": requests})
    if args.plot:
        report.write_plot(args.plot, f"{fields['model']}: {summary['output_throughput']:,.0f} output tokens/s", timings)
    if errors := [timing.error for timing in timings if timing.error]:
        raise ValueError(f"{len(errors)} of {len(timings)} requests failed; the first with: {errors[0]}")


def throughput(args: argparse.Namespace) -> None:
    report.check_outputs(args.output_json)
    workload, seed, params = _plan(args)
    with continuo.Engine(**given_settings(args)) as engine:
        longest = workload.prefix_length + workload.input_lengths[1] + workload.output_lengths[1]
        if longest > engine.max_model_len:
            raise ValueError(f"requests have up to {longest} tokens, but the context holds {engine.max_model_len}")
        for jobs in workload.jobs(range(engine.client.model_config.vocab_size), seed, args.num_warmups):
            job_params = [params | args.extra_body | {"max_tokens": job.max_tokens} for job in jobs]
            began = time.perf_counter()
            results = engine.generate([job.prompt for job in jobs], job_params)
            seconds = time.perf_counter() - began
        settings = engine.client.settings
    output_tokens = sum(len(output.token_ids) for result in results for output in result.outputs)
    summary = throughputs(seconds, len(results), sum(len(r.prompt_token_ids) for r in results), output_tokens)
    report.print_summary(summary)
    if args.output_json:
        method = {"model": settings.model, "fields": params | args.extra_body, **dataclasses.asdict(workload)}
        given = {name: value for name, value in given_settings(args).items() if value is not None}
        report.write_json(args.output_json, {"method": method | {"settings": given, "seed": seed}, **summary})
