"""Puts OpenVINO GenAI's continuous batching behind enough of the completions API for compare.py.

    python benchmarks/openvino_server.py EXPORTED_FOLDER PORT

It needs openvino-genai. It makes no text and sends one event for each request, which favours it.
"""

import json
import os
import sys
import threading
from concurrent.futures import Future
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from queue import SimpleQueue

import numpy as np
import openvino
import openvino_genai

WAITING = SimpleQueue()


class Completions(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        num_tokens = Future()
        WAITING.put((body, num_tokens))
        event = {"choices": [{"finish_reason": "length"}], "usage": {"completion_tokens": num_tokens.result()}}
        self.send_response(200)
        self.end_headers()
        self.wfile.write(f"data: {json.dumps(event)}\n\n".encode())


class Server(ThreadingHTTPServer):
    request_queue_size = 64


def load(folder):
    scheduling = openvino_genai.SchedulerConfig()
    scheduling.cache_size = 3  # GB
    scheduling.enable_prefix_caching = True
    scheduling.max_num_batched_tokens = 256
    options = {"INFERENCE_NUM_THREADS": len(os.sched_getaffinity(0))}
    return openvino_genai.ContinuousBatchingPipeline(folder, scheduling, "CPU", options)


def add(pipeline, request_id, body):
    sampling = {name: body[name] for name in ("temperature", "top_k", "top_p", "ignore_eos")}
    config = openvino_genai.GenerationConfig(max_new_tokens=body["max_tokens"], do_sample=True, **sampling)
    return pipeline.add_request(request_id, openvino.Tensor(np.array([body["prompt"]], np.int64)), config)


def main(folder, port):
    pipeline = load(folder)
    threading.Thread(target=Server(("127.0.0.1", int(port)), Completions).serve_forever, daemon=True).start()
    handles = {}  # by the future that waits for each
    num_requests = 0
    while True:
        if not handles or not WAITING.empty():
            body, num_tokens = WAITING.get()
            num_requests += 1
            handles[num_tokens] = add(pipeline, num_requests, body)
            continue
        pipeline.step()
        for num_tokens, handle in list(handles.items()):
            if handle.get_status() != openvino_genai.GenerationStatus.RUNNING:
                num_tokens.set_result(len(handles.pop(num_tokens).read_all()[0].generated_ids))


if __name__ == "__main__":
    main(*sys.argv[1:])
