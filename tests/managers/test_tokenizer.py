"""Prompts, templates, defaults and the validator."""

import contextlib
import math

import numpy as np
import pytest
from transformers import AutoTokenizer

from continuo import SamplingParams
from continuo.configs.engine_settings import EngineSettings
from continuo.configs.errors import InvalidRequestError
from continuo.engine.checkpoint.description import describe
from continuo.engine.checkpoint.locate import locate_description
from continuo.engine.client.input_processor import run_blocking
from continuo.managers.chat.conversation import Conversation
from continuo.managers.chat.template import ChatTemplate
from continuo.managers.vocabulary import build_tokenizer
from support.checkpoints import BOS, EOS, SMOL, TEMPLATE, VOCAB_SIZE, edit_json
from support.prompting import OPTIONS, input_processor

LIMIT = 256
USER = {"role": "user", "content": "Hi there"}
TURNS = "{% for m in messages %}[{{ m.role }}] {{ m.content }}\n{% endfor %}"


class Front:
    def __init__(self, model, template=None):
        description = describe(
            locate_description(str(model), None, False), EngineSettings(model="", chat_template=template)
        )
        self.tokenizer = build_tokenizer(description.tokenizer)
        self.manager = input_processor(description, self.tokenizer, LIMIT)

    def request(self, prompt="the", **params):
        return run_blocking(self.manager.prepare([prompt], [params]))[0]

    def chat_ids(self, messages, **options):
        return self.request(Conversation(messages, **options)).prompt_token_ids

    def chat_text(self, messages, **options):
        return self.tokenizer.decode(self.chat_ids(messages, **options), skip_special_tokens=False)


@pytest.fixture(scope="module")
def front(tiny):
    return Front(tiny)


@pytest.mark.parametrize("name", ["tiny", SMOL])
def test_ids_equal_transformers(name, tiny):
    model = tiny if name == "tiny" else name
    ours = Front(model)
    oracle = AutoTokenizer.from_pretrained(model)
    for text in ["Hello,  world 12345!\n\n", " naïve 😀 日本語", "<s>a</s><|im_end|>"]:
        assert ours.request(text).prompt_token_ids == oracle(text).input_ids
    reply = {"role": "assistant", "content": "It is "}
    for messages in [[USER], [{"role": "system", "content": "Be <b>brief</b> & kind"}, USER, reply, USER]]:
        assert ours.chat_ids(messages) == oracle.apply_chat_template(messages, add_generation_prompt=True).input_ids
        assert ours.chat_ids(messages, add_generation_prompt=False) == oracle.apply_chat_template(messages).input_ids
    continued = oracle.apply_chat_template([USER, reply], continue_final_message=True).input_ids
    assert ours.chat_ids([USER, reply], continue_final_message=True) == continued


def test_template_features_render_as_in_transformers(tiny):
    template = """{% set ns = namespace(n=0) %}{{ strftime_now('%Y') }} {{ mood }} {{ tools is none }}
    {% for m in messages %}
        {% if m.role == 'assistant' %}{% generation %}{{ m.content | trim }}{% endgeneration %}{% continue %}{% endif %}
        {% set ns.n = ns.n + 1 %}{{ m | tojson }}
    {% endfor %}{{ ns.n }}"""
    messages = [{"role": "user", "content": '<é> & "q"'}, {"role": "assistant", "content": "ok "}]
    oracle = AutoTokenizer.from_pretrained(tiny)
    for continued in (False, True):
        options = {"continue_final_message": continued}
        expected = oracle.apply_chat_template(messages, chat_template=template, tokenize=False, mood="calm", **options)
        assert Front(tiny, template).chat_text(messages, chat_template_kwargs={"mood": "calm"}, **options) == expected


def test_there_is_one_bos_and_token_ids_are_left_alone(front):
    assert front.chat_ids([USER]).count(BOS) == front.request("Hi").prompt_token_ids.count(BOS) == 1
    for ids in ([9, 8], (9, 8), np.array([9, 8]), {"prompt_token_ids": [9, 8]}):
        assert front.request(ids).prompt_token_ids == [9, 8]


@pytest.mark.parametrize("role", ["system", "user", "assistant", "tool"])
def test_content_parts_all_reach_the_prompt(front, role):
    def parts(*texts):
        return [{"role": role, "content": [{"type": "text", "text": text} for text in texts]}]

    assert front.chat_ids(parts("one")) == front.chat_ids([{"role": role, "content": "one"}])
    assert f"[{role}] one\ntwo</s>" in front.chat_text(parts("one", "two"))


def test_developer_becomes_system_unless_the_template_knows_it(tiny, front):
    messages = [{"role": "developer", "content": "rules"}, USER]
    assert "[system] rules" in front.chat_text(messages)
    assert "[developer] rules" in Front(tiny, "{% set known = 'developer' %}" + TURNS).chat_text(messages)


@pytest.mark.parametrize(
    ("guard", "expected"),
    [
        ("{% if m.role == 'system' and not loop.first %}{{ raise_exception('no') }}{% endif %}", "[system] a"),
        ("{% if m.role == 'system' and not loop.first %}{% continue %}{% endif %}", "[system] a"),
        ("{% if m.role == 'system' %}{{ raise_exception('no') }}{% endif %}", "[user] a\n\nHi there\n\ne"),
        ("{% if m.role == 'system' %}{% continue %}{% endif %}", "[user] a\n\nHi there\n\ne"),
    ],
)
def test_system_turns_move_to_where_the_template_takes_them(tiny, guard, expected):
    messages = [{"role": "system", "content": "a"}, USER, {"role": "developer", "content": "e"}]
    text = Front(tiny, TURNS.replace("[", guard + "[")).chat_text(messages)
    assert text.startswith(expected)
    assert "e" in text.partition("Hi there")[2]  # a later one stays in its place, or the cached prefix would change


@pytest.mark.parametrize(
    ("template", "messages", "message"),
    [
        (TURNS, [], "at least one message"),
        (TURNS, ["hi"], r"messages\[0\] must be an object"),
        (TURNS, [{"role": "user"}], "no content"),
        (TURNS, [{"role": "user", "content": 5}], "string or a list"),
        (TURNS, [{"role": "user", "content": object()}], "JSON values"),
        (TURNS, [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}], "only text"),
        ("{{ raise_exception('roles must alternate') }}", [USER], "roles must alternate"),
        ("{{ messages[0].content }}", [USER, {"role": "tool", "content": "t"}], "would drop the 'tool' message"),
        ("{{ messages.__class__.__mro__ }}", [USER], "unsafe"),
    ],
)
def test_bad_conversations_are_refused(tiny, template, messages, message):
    with pytest.raises(InvalidRequestError, match=message) as refusal:
        Front(tiny, template).chat_ids(messages)
    assert refusal.value.param == "messages"


@pytest.mark.parametrize("stored", [TEMPLATE, [{"name": "default", "template": TEMPLATE}]])
def test_a_template_in_the_tokenizer_config_is_found(front, tiny_copy, stored):
    (tiny_copy / "chat_template.jinja").unlink()
    bos = {"__type": "AddedToken", "content": "<s>", "special": True}
    edit_json(tiny_copy / "tokenizer_config.json", chat_template=stored, bos_token=bos)
    assert Front(tiny_copy).chat_ids([USER]) == front.chat_ids([USER])


def test_without_a_template_only_chat_is_refused(front, tiny_copy, tmp_path):
    (tiny_copy / "chat_template.jinja").unlink()
    assert Front(tiny_copy).request("Hi").prompt_token_ids == front.request("Hi").prompt_token_ids
    with pytest.raises(InvalidRequestError, match="--chat-template"):
        Front(tiny_copy).chat_ids([USER])
    (tmp_path / "t.jinja").write_text(TEMPLATE, encoding="utf-16")
    assert Front(tiny_copy, str(tmp_path / "t.jinja")).chat_ids([USER]) == front.chat_ids([USER])


def test_request_beats_model_default_beats_built_in(tiny_copy):
    edit_json(tiny_copy / "config.json", eos_token_id=7)
    edit_json(tiny_copy / "generation_config.json", eos_token_id=[8, 9], temperature=0.5, top_k=3, max_new_tokens=11)
    front = Front(tiny_copy)
    plain = front.request().sampling
    assert plain.temperature == 0.5
    assert plain.top_k == 3
    assert plain.top_p == 1.0
    assert plain.max_tokens == 11
    assert plain.stop_token_ids == (EOS, 7, 8, 9)
    explicit = front.request(temperature=0, top_k=0, top_p=None, ignore_eos=True, stop_token_ids=[5]).sampling
    assert explicit.temperature == 0
    assert explicit.top_k == 0
    assert explicit.top_p == 1.0
    assert explicit.stop_token_ids == (5,)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("logit_bias", bias) for bias in ({VOCAB_SIZE: 1}, {"word": 1}, {-1: 1}, {5: 1e9}, {5: math.nan}, [1])],
        *[("stop_token_ids", ids) for ids in ([VOCAB_SIZE], [-1], ["a"], 5, list(range(300)))],
        *[("seed", seed) for seed in (2**64, -(2**63) - 1, 0.5, "1")],
        pytest.param("seed", 10**5000, id="seed-huge"),
        *[("temperature", value) for value in (-1, math.nan, math.inf, "hot", True)],
        *[("top_k", value) for value in (0.5, -2, math.nan)],
        *[("n", value) for value in (0, 10**9)],
        *[("stop", value) for value in (5, [5], ["x" * 5000], ["x"] * 1000)],
        ("top_p", 1.1),
        ("min_p", -0.1),
        ("repetition_penalty", 0),
        ("presence_penalty", 3),
        ("frequency_penalty", -3),
        ("logprobs", 10**6),
        ("max_tokens", -1),
        ("min_tokens", -1),
        ("ignore_eos", "yes"),
        ("priority", 2**70),
        ("cache_salt", 5),
        ("truncate_prompt_tokens", 0),
        ("temprature", 1),
    ],
)
def test_a_bad_parameter_is_named(front, name, value):
    with pytest.raises(InvalidRequestError, match=name) as refusal:
        front.request(**{name: value})
    assert refusal.value.param == name


@pytest.mark.parametrize("prompt", [[], [VOCAB_SIZE], [-1], [1.5], [True], [1, "a"], None, 5, b"bytes"])
def test_a_bad_prompt_is_refused(front, prompt):
    with pytest.raises(InvalidRequestError, match="prompt"):
        front.request(prompt)


def test_an_empty_text_is_refused_where_no_bos_is_added():
    with pytest.raises(InvalidRequestError, match="empty"):
        Front(SMOL).request("")


def test_harmless_extremes_are_clamped(front):
    sampling = front.request([5] * 6, top_k=2**31, temperature=1e-40, max_tokens=32000, seed=2**64 - 1).sampling
    assert sampling.top_k == VOCAB_SIZE
    assert sampling.temperature == 0
    assert sampling.max_tokens == LIMIT - 6
    assert front.request(top_k=-1).sampling.top_k == 0


def test_a_long_prompt_is_cut_only_on_request(front):
    prompt = [5] * LIMIT + [6]
    with pytest.raises(InvalidRequestError, match=f"{LIMIT + 1} tokens.* {LIMIT} tokens"):
        front.request(prompt)
    assert front.request(prompt, truncate_prompt_tokens=2).prompt_token_ids == [5, 6]
    assert front.request(prompt, truncate_prompt_tokens=-1).sampling.max_tokens == 1
    assert front.request(prompt, truncate_prompt_tokens=-1, max_tokens=10).sampling.max_tokens == 10


def test_lone_surrogates_become_replacement_characters(front):
    request = front.request("a\ud83d", stop="\ud83d", cache_salt="\ud83d")
    assert request.prompt_token_ids == front.request("a\ufffd").prompt_token_ids
    assert request.text.stop == ("\ufffd",)
    assert request.cache_salt == "\ufffd"
    assert "b\ufffd" in front.chat_text([{"role": "user", "content": "b\ud83d"}])


def test_sampling_params_take_sglangs_spelling_and_refuse_unknown_ones():
    assert SamplingParams(max_new_tokens=3) == SamplingParams(max_tokens=3)
    with pytest.raises(ValueError, match="did you mean 'top_p'"):
        SamplingParams(topp=1)


def test_a_huge_text_is_refused_or_cut_without_being_tokenised(front, monkeypatch):
    prompt_format = front.manager._manager._base.format
    text = "the quick brown fox " * 500_000
    lengths = []
    encode = prompt_format._encode
    monkeypatch.setattr(
        prompt_format, "_encode", lambda text, special: lengths.append(len(text)) or encode(text, special)
    )
    with pytest.raises(ValueError, match="10000000 characters, which is over"):
        front.request(text)
    request = front.request(text, truncate_prompt_tokens=50)
    assert request.prompt_token_ids == encode(text[-2000:], True)[-50:]
    assert sum(lengths) < 200_000


@pytest.mark.parametrize("source", ["{{ messages.__class__.__mro__[1].__subclasses__() }}", "{{ messages.clear() }}"])
def test_a_template_is_sandboxed(source):
    with pytest.raises(ValueError, match="unsafe"):
        ChatTemplate(source, {}, OPTIONS).render(Conversation([USER]), [USER])


@pytest.mark.parametrize("trusted", [False, True])
def test_a_checkpoints_code_runs_only_when_trusted(tiny_copy, tmp_path, monkeypatch, trusted):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    code = f"import pathlib\nimport transformers\npathlib.Path({str(tmp_path / 'ran')!r}).touch()\n"
    (tiny_copy / "custom.py").write_text(code + "class Custom(transformers.PreTrainedTokenizerFast): pass")
    edit_json(
        tiny_copy / "tokenizer_config.json",
        tokenizer_class="Custom",
        auto_map={"AutoTokenizer": [None, "custom.Custom"]},
    )
    with contextlib.suppress(ValueError):
        describe(tiny_copy, EngineSettings(model="", trust_remote_code=trusted))
    assert (tmp_path / "ran").exists() == trusted
