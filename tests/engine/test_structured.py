"""Structured output. The model is random, so whatever is well formed is the grammar's doing."""

import asyncio
import json
import re
import threading

import jsonschema
import pytest

from continuo import AsyncEngine, EngineError, SamplingParams
from continuo.engine.worker.grammars import GrammarCompiler
from support.checkpoints import EOS, edit_json
from support.engines import answers, assert_drained, children, inline, is_gone, stats, wait_until
from support.schemas import SCHEMAS, Owner


def sampled(count, **more):
    common = {"max_tokens": 500, "logprobs": 1, **more}
    return [{"structured_outputs": {"json": SCHEMAS[i % len(SCHEMAS)]}, "seed": i, **common} for i in range(count)]


def test_each_of_200_generations_that_stops_validates(engine):
    params = sampled(200)
    results = engine.generate(["the"] * 200, params)
    stopped = [(asked, result) for asked, result in zip(params, results, strict=True) if result.finish_reason == "stop"]
    assert len(stopped) > 150
    assert len({json.dumps(asked["structured_outputs"]) for asked, _ in stopped}) == len(SCHEMAS)
    for asked, result in stopped:
        checker = jsonschema.Draft202012Validator.FORMAT_CHECKER
        jsonschema.validate(json.loads(result.text), asked["structured_outputs"]["json"], format_checker=checker)


@pytest.mark.parametrize(
    ("params", "pattern"),
    [
        ({"guided_regex": r"\d{3}/[a-f]é"}, r"[0-9]{3}/[a-f]é"),
        ({"regex": "a|bc"}, "a|bc"),
        ({"structured_outputs": {"choice": ['say "a"', "😀", "a.b"]}}, r'say "a"|😀|a\.b'),
        ({"guided_grammar": 'root ::= "(" [ab]{2} ")"'}, r"\([ab]{2}\)"),
        ({"structured_outputs": {"grammar": 'start: "x" (Y | "z")\nY: /y{2}/'}}, "x(yy|z)"),
        ({"guided_grammar": '?start: "a" | "b"'}, "a|b"),
        ({"guided_grammar": 'root ::= "a" start\nstart ::= "b"'}, "ab"),
        ({"guided_choice": ["a</s>b"]}, "a</s>b"),
        ({"guided_regex": "<tool>[a-c]</s>"}, "<tool>[a-c]</s>"),
        ({"guided_json": {"enum": ["a <tool>"]}}, '"a <tool>"'),
        ({"guided_json": {"const": [1]}, "guided_whitespace_pattern": "~"}, r"\[~*1~*\]"),
        ({"guided_json": '{"type": "boolean"}'}, "true|false"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"const": [1]}}}}, r"\[\s*1\s*\]"),
        ({"structured_outputs": {"json": {"const": [1, 2]}, "disable_any_whitespace": True}}, r"\[1,2\]"),
        ({"regex": "(ab){1,4}", "min_tokens": 99}, "abababab"),
        ({"regex": "(ab){1,4}", "ignore_eos": True}, "abababab"),
        ({"regex": "[a-z]{4}", "allowed_token_ids": [68, 69]}, "[ab]{4}"),
    ],
)
def test_every_kind_of_constraint(engine, params, pattern):
    for output in engine.generate("the", SamplingParams(n=6, seed=0, **params))[0].outputs:
        assert re.fullmatch(pattern, output.text)
        assert output.finish_reason == "stop"


def test_a_pydantic_class(engine):
    (result,) = engine.chat([{"role": "user", "content": "Hi"}], {"structured_outputs": Owner, "n": 8, "seed": 0})
    assert [Owner.model_validate_json(output.text) for output in result.outputs if output.finish_reason == "stop"]


def test_allowed_token_ids(engine):
    params = {"allowed_token_ids": [EOS, 31, 32, 420], "min_tokens": 30, "seed": 0, "temperature": 5}
    *tokens, last = engine.generate("the", params)[0].token_ids
    assert set(tokens) == {31, 32, 420}
    assert len(tokens) >= 30
    assert last == EOS


def test_a_model_that_loves_whitespace_still_ends(engine):
    bias = {token: 100 for text in (" ", "\n", "\t", "\n\n") for token in engine.tokenize(text)[1:]}
    schema = {"properties": {"a": {"type": "null"}}, "type": "object", "required": ["a"], "additionalProperties": False}
    (result,) = engine.generate("the", {"guided_json": schema, "logit_bias": bias, "max_tokens": 200})
    assert json.loads(result.text) == {"a": None}
    assert result.finish_reason == "stop"


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"guided_json": {"properties": {"a": "string"}}}, "guided_json cannot be enforced: schema must be an object"),
        ({"guided_json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"guided_json": {"$ref": "#/$defs/absent"}}, "absent"),
        ({"guided_json": {"enum": [2**53 + 1]}}, "would be rounded"),
        ({"guided_grammar": "start: start"}, "no text fits it"),
        ({"guided_json": "{"}, "guided_json cannot be used"),
        ({"guided_json": {"maximum": float("nan")}}, "guided_json cannot be used"),
        ({"guided_regex": "(a"}, "guided_regex cannot be enforced"),
        ({"guided_choice": []}, "at least one string"),
        ({"guided_grammar": "root ::= ("}, "neither Lark nor GBNF"),
        ({"guided_regex": "a" * 300_000}, "the limit is"),
        ({"guided_regex": "a", "guided_choice": ["a"]}, "give one of them"),
        ({"structured_outputs": {"type": "object"}}, "unknown key 'type'"),
        ({"response_format": {"type": "json_schema"}}, "needs a schema"),
        ({"allowed_token_ids": []}, "at least one token id"),
        ({"allowed_token_ids": [421]}, "from 0 to 420"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_constraint_is_refused(engine, params, message):
    with pytest.raises(ValueError, match=message):
        engine.generate("the", params)


def test_a_grammar_that_would_crash_or_stall_the_compiler_is_refused(engine, monkeypatch):
    deep = {"$ref": "#/$defs/0", "$defs": {str(i): {"$ref": f"#/$defs/{i + 1}"} for i in range(7000)}}
    with pytest.raises(ValueError, match="too deep"):
        engine.generate("the", {"guided_json": deep})
    wide = {"properties": {str(i): {} for i in range(3000)}}
    monkeypatch.setattr("continuo.engine.orchestrator.grammar_check.MAX_GRAMMAR_SECONDS", 0.01)
    with pytest.raises(ValueError, match=r"more than 0\.01 s"):
        engine.generate("the", {"guided_json": wide | {"required": list(wide["properties"])}})
    monkeypatch.undo()
    assert engine.generate("the", {"regex": "still here"})[0].text == "still here"


def test_a_stopped_checker_holds_up_no_plain_request_and_its_work_is_done_again(tiny):
    async def run(engine):
        await engine.generate("the", {"regex": "first"})
        checker = children(engine)["grammar checker"]
        checker.suspend()
        # More than asyncio's default pool ever has threads.
        constrained = [asyncio.create_task(engine.generate("the", {"regex": f"{number}"})) for number in range(40)]
        await asyncio.sleep(0.1)
        (plain,) = await engine.generate("the", {"max_tokens": 2, "ignore_eos": True})
        assert len(plain.token_ids) == 2
        assert not is_gone(checker)
        assert not any(task.done() for task in constrained)
        assert [results[0].text for results in await asyncio.gather(*constrained)] == list(map(str, range(40)))
        assert is_gone(checker)
        assert children(engine)["grammar checker"] != checker

    engine = AsyncEngine(tiny, orchestrator="inline", watchdog_timeout=2)
    try:
        asyncio.run(run(engine))
    finally:
        asyncio.run(engine.close())


def test_a_model_with_no_eos_takes_no_grammar(tiny_copy):
    for name in ("config.json", "generation_config.json"):
        edit_json(tiny_copy / name, eos_token_id=None)
    edit_json(tiny_copy / "tokenizer_config.json", eos_token=None)
    with inline(tiny_copy) as engine, pytest.raises(ValueError, match="EOS"):
        engine.generate("the", {"regex": "a"})


def test_a_grammar_that_fails_midway_fails_its_request_alone(engine):
    branches = range(8300)  # more than the parser lets a row have
    grammar = f"start: /[ab]/ /[cd]/ ({' | '.join(f'r{i}' for i in branches)})\n"
    grammar += "".join(f'r{i}:"c""{i}"\n' for i in branches)
    with pytest.raises(EngineError, match="prompt 0: the grammar could not be followed") as failure:
        engine.generate(["the"] * 2, [{"guided_grammar": grammar}, {"regex": "ok"}])
    assert failure.value.results[1].text == "ok"


@pytest.mark.parametrize(
    "settings",
    [
        {"async_scheduling": True, "kv_cache_tokens": 192, "max_num_batched_tokens": 7},
        {"speculative_config": {"method": "ngram"}, "async_scheduling": True, "max_num_seqs": 2},
        {"speculative_config": "itself", "max_num_seqs": 3},
    ],
    ids=["overlap and preemption", "ngram", "draft model"],
)
def test_grammars_compose(engine, tiny, settings):
    if settings.get("speculative_config") == "itself":
        settings = settings | {"speculative_config": {"model": tiny}}
    params = [*sampled(10, max_tokens=120, n=2), {"regex": "(the fox ){20}", "seed": 0}, {"max_tokens": 50, "seed": 0}]
    prompts = ["the fox " * 3] * len(params)
    with inline(tiny, **settings) as other:
        assert answers(other.generate(prompts, params)) == answers(engine.generate(prompts, params))
        if "speculative_config" in settings:
            assert stats(other).accepted_drafts
        else:
            assert stats(other).preemptions


def test_a_grammar_and_scores_survive_a_crash(engine):
    params = {"regex": "([a-z]{5},){60}", "seed": 1, "n": 8, "prompt_logprobs": 1}
    (expected,) = engine.generate("the fox", params)
    texts = [""] * 8
    restarts = engine.client.restarts
    for count, delta in enumerate(engine.stream("the fox", params)):
        if count == 0:
            children(engine)["worker"].kill()
        assert delta.prompt_logprobs == (None if texts[delta.index] else expected.prompt_logprobs)
        texts[delta.index] += delta.text
    assert texts == [output.text for output in expected.outputs]
    wait_until(lambda: engine.client.restarts > restarts)


def test_others_run_while_a_grammar_compiles_and_it_compiles_once(tiny, monkeypatch):
    released = threading.Event()
    compile_matcher = GrammarCompiler.new_matcher
    compiled = []

    def slow_in_the_worker(compiler, grammar):
        compiled.append(grammar)
        assert released.wait(30)
        return compile_matcher(compiler, grammar)

    monkeypatch.setattr(GrammarCompiler, "new_matcher", slow_in_the_worker)
    with inline(tiny) as engine:
        waiting, aborted = (engine.stream("the", {"regex": "done"}) for _ in range(2))
        assert len(engine.generate("the", {"max_tokens": 9, "ignore_eos": True})[0].token_ids) == 9
        aborted.abort()
        assert [delta.finish_reason for delta in aborted] == ["abort"]
        released.set()
        assert "".join(delta.text for delta in waiting) == engine.generate("a", {"regex": "done"})[0].text == "done"
        assert len(compiled) == 1
        assert_drained(engine)
