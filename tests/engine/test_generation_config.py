"""Each key of a generation config does what it does in transformers' generate, or is refused by name."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from continuo import Engine
from continuo.engine.checkpoint.generation import GENERATION_KEYS
from support.checkpoints import BOS, EOS, VOCAB_SIZE, edit_json

PROMPT = [BOS, 70, 71, 72, 70, 71]
LENGTH = 24


@pytest.fixture(scope="module")
def plain(tiny):
    """The tokens that the model writes with no rules."""
    return reference(tiny, PROMPT, max_new_tokens=LENGTH)


def reference(folder, prompt, **options):
    model = AutoModelForCausalLM.from_pretrained(folder)
    if model.generation_config.stop_strings:
        options["tokenizer"] = AutoTokenizer.from_pretrained(folder)
    return model.generate(torch.tensor([prompt]), **options)[0, len(prompt) :].tolist()


def write_config(folder, **keys):
    GenerationConfig(**{"eos_token_id": EOS, "do_sample": False} | keys).save_pretrained(folder)


def generated(folder, prompt=PROMPT, params=None, **settings):
    with Engine(folder, orchestrator="inline", **settings) as engine:
        return engine.generate([prompt], params)[0].token_ids


def test_every_key_that_transformers_has_has_a_fate():
    assert vars(GenerationConfig()).keys() - GENERATION_KEYS.keys() == set()


def word(tiny, token_ids):
    """Returns some of the output's text that stands alone."""
    texts = AutoTokenizer.from_pretrained(tiny).batch_decode([[token_id] for token_id in token_ids[3:]])
    return next(text for text in texts if text.isascii() and text.isalpha())


CASES = {
    "suppress_tokens": lambda _, ids: {"suppress_tokens": [ids[0], ids[5], VOCAB_SIZE + 9]},
    "begin_suppress_tokens": lambda _, ids: {"begin_suppress_tokens": [ids[0]]},
    "min_new_tokens": lambda _, ids: {"min_new_tokens": 7, "sequence_bias": [[[EOS], 500.0]]},
    "min_length": lambda _, ids: {"min_length": 10, "sequence_bias": [[[EOS], 500.0]]},
    "bad_words_ids": lambda _, ids: {"bad_words_ids": [ids[2:5], [ids[9]], [EOS]]},
    "sequence_bias": lambda _, ids: {"sequence_bias": [[[9], 2.5], [[PROMPT[-1], ids[0]], -torch.inf]]},
    "no_repeat_ngram_size": lambda _, ids: {"no_repeat_ngram_size": 2, "sequence_bias": [[[70], 9.0], [[71], 9.0]]},
    "repetition_penalty": lambda _, ids: {"repetition_penalty": 0.5},
    "forced_eos_token_id": lambda _, ids: {"forced_eos_token_id": EOS},
    "stop_strings": lambda tiny, ids: {"stop_strings": [word(tiny, ids)]},
}


@pytest.mark.parametrize("case", CASES)
def test_a_key_does_what_it_does_in_transformers(tiny, tiny_copy, plain, case):
    write_config(tiny_copy, **{"max_new_tokens": LENGTH} | CASES[case](tiny, plain))
    assert generated(tiny_copy) == reference(tiny_copy, PROMPT) != plain


def test_a_forced_first_token_comes_before_the_suppressed_ones(tiny, tiny_copy):
    second = reference(tiny, [BOS, 50], max_new_tokens=1)
    write_config(tiny_copy, forced_bos_token_id=50, begin_suppress_tokens=second, max_new_tokens=4)
    expected = reference(tiny_copy, [BOS])
    assert generated(tiny_copy, [BOS]) == expected
    assert expected[0] == 50
    assert expected[1:2] != second


def test_an_old_config_json_counts_only_where_there_is_no_generation_config(tiny_copy, plain):
    edit_json(tiny_copy / "config.json", suppress_tokens=plain[:1], do_sample=False)
    assert generated(tiny_copy, params={"temperature": 0, "max_tokens": LENGTH}) == plain
    (tiny_copy / "generation_config.json").unlink()
    expected = reference(tiny_copy, PROMPT, max_new_tokens=10)
    assert generated(tiny_copy, params={"max_tokens": 10}) == expected
    assert expected != plain[:10]


def test_a_leftover_max_length_cuts_no_answer(tiny_copy, plain):
    write_config(tiny_copy, max_length=len(PROMPT) + 2)
    assert generated(tiny_copy, max_model_len=len(PROMPT) + LENGTH) == plain


def test_rules_hold_under_speculation_overlap_and_preemption(tiny, tiny_copy, plain):
    rules = {"no_repeat_ngram_size": 3, "bad_words_ids": [[71, 71, 70]], "sequence_bias": [[[70], 9.0], [[71], 9.0]]}
    write_config(tiny_copy, max_new_tokens=60, min_new_tokens=60, forced_eos_token_id=EOS, **rules)
    prompts = [PROMPT, PROMPT[:3], [BOS, *range(60, 80)]]
    drafts = {"method": "draft_model", "model": str(tiny), "num_speculative_tokens": 3}
    settings = {
        "speculative_config": drafts,
        "async_scheduling": True,
        "max_model_len": 96,
        "kv_cache_tokens": 128,
    }
    with Engine(tiny_copy, orchestrator="inline", **settings) as engine:
        outputs = [result.token_ids for result in engine.generate(prompts)]
        metrics = engine.metrics()
    assert outputs == [reference(tiny_copy, prompt) for prompt in prompts]
    assert metrics["num_preemptions_total"]
    assert metrics["spec_decode_num_accepted_tokens_total"]


def test_a_request_comes_before_the_models_defaults(tiny_copy):
    write_config(tiny_copy, suppress_tokens=[50], min_new_tokens=9)
    with Engine(tiny_copy, orchestrator="inline") as engine:
        assert engine.generate([PROMPT], {"allowed_token_ids": [50], "max_tokens": 3})[0].token_ids == [50] * 3
        assert len(engine.generate([PROMPT], {"logit_bias": {EOS: 100}})[0].token_ids) == 10
        assert engine.generate([PROMPT], {"logit_bias": {EOS: 100}, "min_tokens": 0})[0].token_ids == [EOS]


@pytest.mark.parametrize(
    "keys",
    [
        {"num_beams": 4},
        {"typical_p": 0.5},
        {"sequence_bias": [[[5, 6], 1.0]]},
        {"bad_words_ids": [[VOCAB_SIZE]]},
        {"suppress_tokens": "all"},
        {"top_p": 7},
    ],
    ids=lambda keys: next(iter(keys)),
)
def test_what_cannot_be_honoured_is_refused_by_name(tiny_copy, keys):
    (tiny_copy / "generation_config.json").write_text(json.dumps(keys))
    with pytest.raises(ValueError, match=f"generation_config.json.*{next(iter(keys))}.*--generation-config vllm"):
        Engine(tiny_copy, orchestrator="inline")


def test_the_defaults_can_be_left_out(tiny_copy, plain):
    (tiny_copy / "generation_config.json").write_text(json.dumps({"num_beams": 4, "eos_token_id": plain[3]}))
    output = generated(tiny_copy, params={"temperature": 0}, generation_config="vllm")
    assert output == plain[: plain.index(plain[3]) + 1]
