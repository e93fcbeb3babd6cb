"""`Engine` and `AsyncEngine`, on the tiny model in three processes."""

import asyncio
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from continuo import AsyncEngine, SamplingParams
from continuo.entrypoints import progress
from support.checkpoints import EOS, VOCAB_SIZE, byte_level_tokenizer
from support.engines import answers, assert_drained, random_prompt, stats, wait_until

SEEDED = {"max_tokens": 24, "seed": 3, "ignore_eos": True}
ENDLESS = {"ignore_eos": True, "n": 64}
ENDLESS_TOKENS = 64 * 1000
HI = [{"role": "user", "content": "Hi"}]


def test_one_prompt_or_many_as_text_or_ids(engine):
    ids = byte_level_tokenizer().encode("the fox").ids
    (expected,) = engine.generate("the fox", SamplingParams(**SEEDED))
    assert expected.prompt_token_ids == ids
    assert len(expected.token_ids) == 24
    assert expected.finish_reason == "length"
    assert expected.text == byte_level_tokenizer().decode(expected.token_ids)
    assert expected.logprobs is None
    for prompts in (ids, [ids], ["the fox"], np.array([ids]), iter(["the fox"]), {"prompt_token_ids": ids}):
        assert answers(engine.generate(prompts, SEEDED)) == [expected.outputs]
    assert engine.generate([]) == []


def test_results_keep_the_input_order_with_parameters_for_each(engine):
    results = engine.generate(["a", [7, 8], "c"], [SEEDED | {"max_tokens": count} for count in (30, 0, 2)])
    assert [len(result.token_ids) for result in results] == [30, 0, 2]
    assert results[1].prompt_token_ids == [7, 8]


@pytest.mark.parametrize(
    ("prompts", "params", "message"),
    [
        (["a", "b"], [{}], "2 prompts but 1"),
        (["a", [VOCAB_SIZE]], None, "prompt 1: "),
        ([[]], None, "empty"),
        (None, None, "text or a list of token ids"),
        (HI, None, "use chat"),
        ("a", 5, "SamplingParams or a dict"),
        ("a", {"max_token": 1}, "did you mean 'max_tokens'"),
        ("a", {"seed": 2**64}, "seed"),
        ("a", {"min_tokens": 5, "max_tokens": 4}, "min_tokens"),
    ],
)
def test_bad_arguments_raise_value_error_and_start_nothing(engine, prompts, params, message):
    with pytest.raises(ValueError, match=message):
        engine.generate(prompts, params)
    assert not engine.client.outputs.routes


def test_the_exact_limit(engine):
    limit = engine.max_model_len
    results = engine.generate([random_prompt(limit - 1), random_prompt(limit)], SEEDED | {"max_tokens": 32000})
    assert [(len(result.token_ids), result.finish_reason) for result in results] == [(1, "length"), (0, "length")]
    with pytest.raises(ValueError, match=f"{limit + 1} tokens"):
        engine.generate(random_prompt(limit + 1))


def test_a_stream_adds_up_to_the_whole_reply(engine):
    params = {"max_tokens": 200, "seed": 1, "temperature": 5, "n": 3, "logprobs": 2, "stop": ["e t", "\x01"]}
    for prompt, (result,) in [("the", engine.generate("the", params)), (HI, engine.chat(HI, params))]:
        deltas = list(engine.stream(prompt, params))
        for output in result.outputs:
            output_deltas = [delta for delta in deltas if delta.index == output.index]
            assert "".join(delta.text for delta in output_deltas) == output.text
            assert [token for delta in output_deltas for token in delta.token_ids] == output.token_ids
            assert [step for delta in output_deltas for step in delta.logprobs] == output.logprobs
            assert [delta.finish_reason for delta in output_deltas] == [None] * (len(output_deltas) - 1) + [
                output.finish_reason
            ]


def test_a_prompt_that_ends_inside_a_character_is_not_repeated(engine):
    prompt = byte_level_tokenizer().encode("the fox 😀").ids[:-2]
    deltas = list(engine.stream(prompt, SEEDED))
    assert "".join(d.text for d in deltas) == byte_level_tokenizer().decode([d.token_ids[0] for d in deltas])


def test_chat_takes_one_conversation_or_many(engine):
    other = [{"role": "user", "content": "Bye"}]
    assert answers(engine.chat([HI, other], SEEDED)) == answers(engine.chat(HI, SEEDED) + engine.chat(other, SEEDED))


def test_a_stop_string_cuts_ids_and_logprobs_and_stops_the_work(engine):
    fox = byte_level_tokenizer().token_to_id("Ġfox")
    before = stats(engine).generated_tokens
    (result,) = engine.generate("the", {"logit_bias": {fox: 100}, "stop": "x fox f", "logprobs": 0, "n": 64})
    output = result.outputs[0]
    assert output.text == " fo"
    assert output.token_ids == [fox] * 3
    assert len(output.logprobs) == 3
    assert output.finish_reason == "stop"
    assert output.stop_reason == "x fox f"
    assert_drained(engine)
    assert stats(engine).generated_tokens - before < ENDLESS_TOKENS / 2


def test_eos_min_tokens_ignore_eos_and_stop_token_ids(engine):
    def run(**params):
        (result,) = engine.generate("the", {"logit_bias": {EOS: 100, 77: 50}, "max_tokens": 4} | params)
        return result.token_ids, result.finish_reason

    assert run() == ([EOS], "stop")
    assert run(min_tokens=2) == ([77, 77, EOS], "stop")
    assert run(ignore_eos=True) == ([EOS] * 4, "length")
    assert run(logit_bias={77: 100}, stop_token_ids=[77], ignore_eos=True) == ([77], "stop")


def test_padding_rows_decode_as_nothing_and_are_accepted_back(engine):
    (result,) = engine.generate([VOCAB_SIZE - 1], {"logit_bias": {VOCAB_SIZE - 1: 100}, "max_tokens": 2, "logprobs": 1})
    assert result.token_ids == [VOCAB_SIZE - 1] * 2
    assert result.text == ""
    assert result.outputs[0].cumulative_logprob < -2  # the model's own, before the bias


def test_abort_ends_a_stream_and_spares_its_neighbour(engine):
    (expected,) = engine.generate("the", SEEDED)
    stream = engine.stream("the", ENDLESS)
    neighbour = engine.stream("the", SEEDED)
    engine.abort(next(stream).request_id)
    assert [delta.finish_reason for delta in stream if delta.finish_reason] == ["abort"] * 64
    for late in (stream.request_id, "unknown"):
        engine.abort(late)
    assert "".join(delta.text for delta in neighbour) == expected.text


def test_abort_with_no_id_returns_a_blocked_call_early(engine):
    with ThreadPoolExecutor() as pool:
        call = pool.submit(engine.generate, "the", ENDLESS)
        wait_until(lambda: stats(engine).running)
        engine.abort()
        (result,) = call.result()
    assert result.finish_reason == "abort"
    assert result.text == byte_level_tokenizer().decode(result.token_ids)


def test_leaving_a_stream_or_pressing_ctrl_c_stops_the_work(engine):
    def press_ctrl_c():
        wait_until(lambda: stats(engine).running)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    before = stats(engine).generated_tokens
    for _ in engine.stream("the", ENDLESS):
        break
    assert_drained(engine)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits "ignore"
    threading.Thread(target=press_ctrl_c).start()
    with pytest.raises(KeyboardInterrupt):
        engine.generate("the", ENDLESS)
    signal.signal(signal.SIGINT, handler)
    assert_drained(engine)
    assert stats(engine).generated_tokens - before < ENDLESS_TOKENS / 2


def test_it_works_from_threads_and_inside_a_running_loop(engine):
    async def notebook_cell():
        return engine.generate("the", SEEDED)

    expected = answers(asyncio.run(notebook_cell()))
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda _: answers(engine.generate("the", SEEDED)), range(32))) == [expected] * 32


def test_ten_thousand_prompts_each_end_once_with_a_progress_bar(engine, capsys, monkeypatch):
    monkeypatch.setattr(progress, "_APPEARS_AFTER_S", 0.01)
    prompts = [[4 + i % 300, 4 + i // 300] for i in range(10_000)]
    results = engine.generate(prompts, SEEDED | {"max_tokens": 2})
    assert [(result.prompt_token_ids, len(result.token_ids)) for result in results] == [(p, 2) for p in prompts]
    assert "10000/10000" in capsys.readouterr().err
    engine.generate(prompts[:1000], {"max_tokens": 2}, use_tqdm=False)
    assert capsys.readouterr().err == ""


def test_async_engine(tiny, engine):
    expected = engine.generate("the", SEEDED)
    expected_chat = engine.chat(HI, SEEDED)

    async def main():
        async with AsyncEngine(tiny) as async_engine:
            many = await asyncio.gather(*(async_engine.generate("the", SEEDED) for _ in range(20)))
            assert [answers(results) for results in many] == [answers(expected)] * 20
            assert answers(await async_engine.chat(HI, SEEDED)) == answers(expected_chat)
            assert "".join([delta.text async for delta in async_engine.stream(HI, SEEDED)]) == expected_chat[0].text
            with pytest.raises(ValueError, match="top_p"):
                await async_engine.generate("the", {"top_p": 2})

            before = stats(async_engine).generated_tokens
            early = async_engine.stream("the", ENDLESS)
            await async_engine.abort(early.request_id)
            assert [delta.finish_reason async for delta in early][-1] == "abort"
            for delay in (0, 0.001, 0.05):  # while being submitted, and while running
                task = asyncio.create_task(async_engine.generate("the", ENDLESS))
                await asyncio.sleep(delay)
                task.cancel()
                with pytest.raises(asyncio.CancelledError):
                    await task
            await asyncio.to_thread(assert_drained, async_engine)
            assert stats(async_engine).generated_tokens - before < ENDLESS_TOKENS / 2

    asyncio.run(main())


def test_numpy_strings_are_strings_and_a_result_keeps_its_text(engine):
    (result,) = engine.generate(np.str_("the"), SEEDED | {"stop": list(np.array(["zzz"])), "cache_salt": np.str_("x")})
    assert result.prompt == "the"
    assert result.finish_reason == "length"


def test_misplaced_arguments_are_refused(engine):
    for call, message in [
        (lambda: engine.stream("the", continue_final_message=True), "need chat messages"),
        (lambda: engine.stream(["a", "b"]), "one prompt"),
        (lambda: engine.chat(HI, add_generation_prompt="false"), "True or False"),
        (lambda: engine.generate({"prompt_token_ids": "12"}), "list of token ids"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
