import functools
import json
import signal

import pytest
import trustme
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from continuo.engine.net import claim_port
from continuo.entrypoints.grpc.schema import services
from support.engines import wait_until
from support.hosting import Host, grpc, hosting, messages, plugin, status_of
from support.servers import ServerProcess

ENDLESS = {"max_tokens": 100_000, "ignore_eos": True}


@pytest.fixture(scope="module")
def notes(tmp_path_factory):
    return tmp_path_factory.mktemp("notes")


@pytest.fixture(scope="module")
def host(tiny, notes):
    models = {
        "llm": [{"name": "tiny", "parameters": {"model": tiny}}, plugin("slow", "Parrot", pause=0.02, notes=notes)],
        "embedding": [plugin("lengths", "Lengths")],
    }
    limits = {"max_body_bytes": 100_000, "max_num_seqs": 2, "max_queued_requests": 1}
    with hosting(notes, models, api_key="secret", **limits) as host:
        yield host
        wait_until(lambda: not any(host.info("tiny")["sequences"].values()))


def generate(host, timeout=None, **fields):
    return host.stub("Generation").Generate(messages.GenerateRequest(**fields), timeout, metadata=host.metadata)


def test_generation_and_chat_stream_what_the_python_api_gives(host, engine):
    sampling = {"max_tokens": 12, "seed": 5, "top_k": 20, "stop": ["zzz"]}
    turns = [{"role": "user", "content": "Hi"}]
    chat = host.stub("Generation").Chat(messages.ChatRequest(messages=turns, sampling=sampling), metadata=host.metadata)
    for call, (wanted,) in [
        (generate(host, prompt="the", sampling=sampling), engine.generate("the", sampling)),
        (generate(host, token_ids=[7, 8], sampling=sampling), engine.generate([[7, 8]], sampling)),
        (chat, engine.chat(turns, sampling)),
    ]:
        deltas = list(call)
        assert "".join(delta.text for delta in deltas) == wanted.text
        assert [token for delta in deltas for token in delta.token_ids] == wanted.token_ids
        assert deltas[-1].finish_reason == wanted.finish_reason
        assert deltas[-1].prompt_tokens == len(wanted.prompt_token_ids)


def test_a_schema_shapes_the_output(host):
    deltas = generate(host, prompt="the", sampling={"json_schema": json.dumps({"enum": ["yes", "no"]})})
    assert json.loads("".join(delta.text for delta in deltas)) in ("yes", "no")


def test_embeddings_come_in_order(host):
    reply = host.stub("Embeddings").Embed(messages.EmbedRequest(texts=["a", "abc"]), metadata=host.metadata)
    assert [list(vector.values) for vector in reply.vectors] == [[1, 1], [3, 1]]


@pytest.mark.parametrize(
    ("fields", "code", "cause"),
    [
        ({}, "INVALID_ARGUMENT", "either prompt or token_ids"),
        ({"prompt": "a", "sampling": {"top_p": 7}}, "INVALID_ARGUMENT", "top_p"),
        ({"token_ids": [10**9]}, "INVALID_ARGUMENT", "token ids from 0"),
        ({"prompt": "a", "model": "other"}, "NOT_FOUND", "'tiny', 'slow'"),
        ({"prompt": "a" * 100_001}, "RESOURCE_EXHAUSTED", "100000"),
        ({"prompt": "RAISE", "model": "slow"}, "INTERNAL", "a bug in the plugin"),
    ],
)
def test_an_error_has_its_code_and_its_cause(host, fields, code, cause):
    found, message = status_of(lambda: generate(host, **fields))
    assert found == code, message
    assert cause in message, message


def test_all_but_health_needs_the_key(host):
    call = host.stub("Generation").Generate
    for metadata in ([], [("authorization", "Bearer wrong")]):
        attempt = functools.partial(call, messages.GenerateRequest(prompt="a"), metadata=metadata)
        assert status_of(attempt)[0] == "UNAUTHENTICATED"
    assert status_of(ProtoReflectionDescriptorDatabase(host.channel).get_services)[0] == "UNAUTHENTICATED"
    assert host.grpc_health("") == "SERVING"


def test_a_deadline_or_a_cancellation_stops_a_plugins_work(host, notes):
    assert status_of(lambda: generate(host, 0.5, model="slow", prompt="late " * 5000))[0] == "DEADLINE_EXCEEDED"
    call = generate(host, model="slow", prompt="dropped " * 5000)
    next(call)
    call.cancel()
    wait_until(lambda: (notes / "cancelled-late").exists() and (notes / "cancelled-dropped").exists())


def test_a_cancellation_aborts_the_engines_sequence(host):
    def aborts():
        return host.http.get("/metrics").text.count('finished_reason="abort",model_name="tiny"} 0.0')

    def cancelled_in_time():  # the tiny model may reach the end of its context first
        call = generate(host, prompt="the", sampling=ENDLESS)
        next(call)
        call.cancel()
        wait_until(lambda: not any(host.info("tiny")["sequences"].values()))
        return not aborts()

    assert aborts() == 1
    wait_until(cancelled_in_time)


def test_one_queue_limit_covers_both_protocols(host):
    wait_until(lambda: not host.info("tiny")["sequences"]["open"])
    calls = [generate(host, model="slow", prompt="held " * 5000) for _ in range(3)]
    for call in calls:
        next(call)
    assert status_of(lambda: generate(host, prompt="the"))[0] == "RESOURCE_EXHAUSTED"
    assert host.http.post("/v1/completions", json={"prompt": "the"}).status_code == 429
    for call in calls:
        call.cancel()
    wait_until(lambda: not host.info("tiny")["sequences"]["open"])


def test_a_lone_model_has_grpc_with_reflection(tiny):
    with Host(tiny) as host:
        known = ProtoReflectionDescriptorDatabase(host.channel)
        assert {"continuo.v1.Conversation", "grpc.health.v1.Health"} < set(known.get_services())
        proto_file = known.FindFileContainingSymbol("continuo.v1.Generation")
        assert "Generation" in [service.name for service in proto_file.service]
        assert list(generate(host, prompt="the", sampling={"max_tokens": 2}))[-1].finish_reason
        assert (
            status_of(lambda: host.stub("Synthesis").Synthesize(messages.SynthesizeRequest(text="Hi")))[0]
            == "NOT_FOUND"
        )


def test_a_signal_lets_open_calls_finish_until_the_timeout(tmp_path):
    with hosting(tmp_path, {"llm": [plugin("slow", "Parrot", pause=0.02)]}, shutdown_timeout=3) as host:
        short = generate(host, prompt="a " * 20)
        endless = generate(host, prompt="b " * 5000)
        next(short)
        next(endless)
        host.process.send_signal(signal.SIGTERM)
        wait_until(lambda: host.grpc_health("") == "NOT_SERVING")
        assert status_of(lambda: generate(host, prompt="c")) == ("UNAVAILABLE", "the server is shutting down")
        assert len(list(short)) == 20
        assert status_of(lambda: endless) == ("UNAVAILABLE", "the server shut down before this request finished")
        assert host.process.wait(30) == 0


def test_tls_covers_grpc_and_a_taken_port_is_named(tmp_path):
    authority = trustme.CA()
    pem = tmp_path / "server.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    with hosting(tmp_path, {"llm": [plugin("parrot", "Parrot")]}, ssl_certfile=pem) as host:
        credentials = grpc.ssl_channel_credentials(authority.cert_pem.bytes())
        with grpc.secure_channel(host.grpc_address, credentials, [("grpc.enable_http_proxy", 0)]) as channel:
            assert next(services.GenerationStub(channel).Generate(messages.GenerateRequest(prompt="hi"))).text == "hi "
        assert status_of(lambda: generate(host, prompt="hi"))[0] == "UNAVAILABLE"
    with claim_port("127.0.0.1", 0) as taken:
        flags = ["--config", tmp_path / "models.yaml", "--port", 0, "--grpc-port", taken.getsockname()[1]]
        with ServerProcess(*flags) as server:
            assert server.process.wait(60) != 0
            assert "cannot listen for gRPC" in server.log
