"""What replies say of aborts, of tokens that are not text, and of the tools that an API defines and a client runs."""

import asyncio
import json
import re

import pydantic
import pytest
from anthropic.types import Message
from openai.types.responses import Response, ResponseStreamEvent
from transformers import PreTrainedTokenizerFast

from continuo import AsyncEngine
from continuo.entrypoints.protocols.engine_backend import EngineBackend
from continuo.entrypoints.protocols.reply import Reply
from continuo.entrypoints.protocols.response_store import ResponseStore
from continuo.entrypoints.protocols.routes import translate
from continuo.entrypoints.protocols.service import Service
from continuo.managers.vocabulary import Vocabulary
from support.checkpoints import TEMPLATE, VOCAB_SIZE, byte_level_tokenizer, sentencepiece_tokenizer

ASK = [{"role": "user", "content": "Go"}]
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


def service_of(engine):
    return Service(EngineBackend(engine), engine.server_settings, ResponseStore(1 << 20))


async def reply_to(engine, path, body, aborts=False):
    """Returns the whole reply, or a stream's last two events."""
    reply = Reply(translate(path, body, service_of(engine)))
    await reply.start()
    if aborts:
        reply.generation.abort()
    if not body.get("stream"):
        return json.loads(await reply.whole())
    return events_of(b"".join([frame async for frame in reply.frames()]).decode())[-2:]


def events_of(stream):
    return [json.loads(line.removeprefix("data: ")) for line in stream.splitlines() if line.startswith("data: {")]


def test_an_aborted_reply_does_not_look_finished(agent_server):
    def aborted(path, **body):
        return asyncio.run(reply_to(agent_server[0], path, body | {"max_tokens": 1000, "ignore_eos": True}, True))

    assert Message.model_validate(aborted("/v1/messages", messages=ASK)).stop_reason == "pause_turn"
    assert aborted("/v1/messages", messages=ASK, stream=True)[0]["delta"]["stop_reason"] == "pause_turn"
    response = aborted("/v1/responses", input="Go")
    assert response["status"] == "incomplete"
    assert response["output"][-1]["status"] == "incomplete"
    assert aborted("/v1/responses", input="Go", stream=True)[1]["type"] == "response.incomplete"
    assert aborted("/generate", text="Go")["meta_info"]["finish_reason"]["type"] == "abort"


def test_a_rid_names_a_chat(agent):
    body = {"messages": ASK, "max_tokens": 1, "rid": "mine"}
    assert [agent.post("/v1/chat/completions", json=body).json()["id"] for _ in range(2)] == ["mine", "mine"]


@pytest.mark.parametrize("tokenizer", [sentencepiece_tokenizer, byte_level_tokenizer])
def test_no_two_tokens_have_one_label(tokenizer):
    assert len(set(map(Vocabulary(tokenizer()).label, range(VOCAB_SIZE)))) == VOCAB_SIZE


def test_twenty_logprobs_are_twenty_on_a_sentencepiece_model(tiny_copy):
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=sentencepiece_tokenizer(), bos_token="<s>", eos_token="</s>")
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(tiny_copy)
    forced = {"max_tokens": 4, "allowed_token_ids": [tokenizer.convert_tokens_to_ids("<0xE2>")]}

    async def ask():
        async with AsyncEngine(tiny_copy, orchestrator="inline") as engine:
            scored = {"prompt": "the—fox\n", "logprobs": 20, "echo": True}
            chat = {"messages": ASK, "logprobs": True, "top_logprobs": 20}
            return [
                (await reply_to(engine, path, body | forced))["choices"][0]["logprobs"]
                for path, body in (("/v1/completions", scored), ("/v1/chat/completions", chat))
            ]

    written, said = asyncio.run(ask())
    assert written["tokens"][-5:] == ["\n", *["bytes:\\xe2"] * 4]
    steps = zip(written["tokens"], written["token_logprobs"], written["top_logprobs"], strict=True)
    for token, logprob, top in list(steps)[1:]:
        is_among_the_likeliest = list(top).index(token) < 20
        assert len(top) == 20 if is_among_the_likeliest else 21
        assert top[token] == logprob
    for entry in said["content"]:
        assert entry["token"] == "bytes:\\xe2"
        assert len({top["token"] for top in entry["top_logprobs"]}) == 20


def short_strings(agent):
    """Makes a random model close a string or a list soon."""
    closers = [agent.post("/tokenize", json={"prompt": text}).json()["tokens"][-1] for text in '"]}']
    return {"seed": 1, "logit_bias": dict(zip(closers, (14, 8, 8), strict=True)), "reasoning_effort": "none"}


SHELL_OUTPUT = [{"stdout": "the lazy dog", "stderr": "", "outcome": {"type": "exit", "exit_code": 0}}]


@pytest.mark.parametrize(
    ("tool", "output"),
    [
        ({"type": "shell"}, {"type": "shell_call_output", "output": SHELL_OUTPUT}),
        ({"type": "local_shell"}, {"type": "local_shell_call_output", "output": "the lazy dog"}),
        ({"type": "apply_patch"}, {"type": "apply_patch_call_output", "status": "failed", "output": "the lazy dog"}),
        (
            {"type": "tool_search", "execution": "client"},
            {"type": "tool_search_output", "tools": [{"type": "function", "name": "the_lazy_dog"}]},
        ),
    ],
    ids=lambda value: value["type"],
)
def test_openais_tools_that_the_client_runs(agent_server, agent, tool, output):
    body = {"model": "agent", "input": ASK, "tools": [tool], "max_output_tokens": 200, **short_strings(agent)}
    forced = body | {"tool_choice": {"type": tool["type"]}}
    events = events_of(agent.post("/v1/responses", json=forced | {"stream": True}).text)
    for event in events:
        if "item" in event:
            EVENT.validate_python(event)
    (call,) = events[-1]["response"]["output"]
    assert call["type"] == f"{tool['type']}_call"
    assert call["status"] == "completed"
    Response.model_validate(events[-1]["response"] | {"tool_choice": "required"})

    history = body | {"input": [*ASK, call, output | {"call_id": call["call_id"]}]}
    service = service_of(agent_server[0])
    client = service.client
    (conversation,) = translate("/v1/responses", history, service).prompts
    prompt = client.tokenizer.detokenize(client.tokenizer.tokenize(conversation))
    assert f'<tool_call>{{"name": "{tool["type"]}"' in prompt
    assert "lazy" in prompt.rpartition("[tool]")[2]
    assert ("the_lazy_dog" in prompt.partition("[user]")[0]) == (tool["type"] == "tool_search")


def test_a_custom_tools_regex_is_enforced(agent):
    tool = {
        "type": "custom",
        "name": "dial",
        "format": {"type": "grammar", "syntax": "regex", "definition": "[0-9]{3}"},
    }
    body = {"input": "Go", "tools": [tool], "tool_choice": {"type": "custom", "name": "dial"}, **short_strings(agent)}
    (call,) = agent.post("/v1/responses", json=body).json()["output"]
    assert len(call["input"]) == 3
    assert call["input"].isdigit()


NOTE = {
    "type": "custom",
    "name": "note",
    "format": {"type": "grammar", "syntax": "lark", "definition": 'start: " say \\"" WORD "\\"\\n"\nWORD: /[a-z]{3}/'},
}


@pytest.mark.parametrize("choice", ["required", {"type": "custom", "name": "note"}])
@pytest.mark.parametrize("reasoning", [{"effort": "none"}, {"effort": "high", "max_tokens": 3}])
def test_a_forced_custom_tools_lark_grammar_is_enforced(agent, choice, reasoning):
    body = {"input": "Go", "instructions": "Hi", "tools": [NOTE], "tool_choice": choice, "reasoning": reasoning}
    events = events_of(agent.post("/v1/responses", json=body | {"stream": True}).text)
    *thoughts, call = events[-1]["response"]["output"]
    assert call["type"] == "custom_tool_call"
    assert call["name"] == "note"
    assert call["status"] == "completed"
    assert re.fullmatch(' say "[a-z]{3}"\n', call["input"])
    assert {item["type"] for item in thoughts} <= {"reasoning"}


def test_a_lark_grammar_that_a_forced_call_could_break_is_refused(agent):
    body = {"input": "Go", "tools": [NOTE, {"type": "function", "name": "f"}], "max_output_tokens": 2}
    choices = ["auto", "none", {"type": "function", "name": "f"}, "required"]
    *served, refused = (agent.post("/v1/responses", json=body | {"tool_choice": choice}) for choice in choices)
    assert [reply.status_code for reply in served] == [200] * 3
    assert refused.status_code == 400
    assert "Lark grammar of 'note'" in refused.text


@pytest.mark.parametrize(
    ("kind", "name", "needed"),
    [("bash_20250124", "bash", set()), ("text_editor_20250728", "str_replace_based_edit_tool", {"command", "path"})],
)
def test_anthropics_tools_that_the_client_runs(agent, kind, name, needed):
    body = {"messages": ASK, "tools": [{"type": kind, "name": name}], "tool_choice": {"type": "tool", "name": name}}
    reply = agent.post("/v1/messages", json=body | {"max_tokens": 200, **short_strings(agent)}).json()
    (call,) = reply["content"]
    assert reply["stop_reason"] == "tool_use"
    assert call["type"] == "tool_use"
    assert call["name"] == name
    assert needed <= call["input"].keys() <= needed | {"command", "restart"}
