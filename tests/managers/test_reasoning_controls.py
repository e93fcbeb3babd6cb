"""Effort, on and off, budgets and earlier reasoning, for templates that each take them in their own way."""

import pytest

from continuo.managers.chat.conversation import Conversation
from continuo.managers.token_rules import token_limits
from support.prompting import Front, call, function_tool, user
from support.reply_styles import STYLES, tokenizer_spec

TURNS = "{% for m in messages %}{{ m.content }}</s>{% endfor %}"


def prompt(template, messages=None, **options):
    front = Front(tokenizer_spec(template))
    return front.text(front.chat_ids(messages or [user("?")], **options))


@pytest.mark.parametrize(
    "condition",
    [
        "enable_thinking is not false",
        "thinking is not false",
        "thinking_mode != 'disabled'",
        "reasoning_effort != 'no_think'",
        "thinking_budget != 0",
    ],
)
def test_a_templates_own_switch_is_found(condition):
    template = f"{TURNS}{{{{ 'on' if {condition} else 'off' }}}}"
    found = [prompt(template, reasoning_effort=effort).partition("</s>")[2] for effort in ("none", "high", None)]
    assert found == ["off", "on", "on"]


def test_an_effort_becomes_the_nearest_that_the_template_takes():
    template = "{% if reasoning_effort | default('low') not in ('low', 'high') %}{{ raise_exception('no') }}{% endif %}"
    template += TURNS + "{{ reasoning_effort }}"
    efforts = ("none", "minimal", "medium", "max")
    assert [prompt(template, reasoning_effort=own).partition("</s>")[2] for own in efforts] == [
        "",
        "low",
        "high",
        "high",
    ]


def test_with_no_switch_the_reasoning_that_a_prompt_opens_is_closed():
    assert prompt(STYLES["xml"], thinks=False).endswith("<muse>\n</muse>")


@pytest.mark.parametrize(
    ("options", "params", "thought"), [({"thinks": False}, {}, ""), ({}, {"thinking_token_budget": 2}, "ab")]
)
def test_a_closing_of_several_tokens_is_forced_once_the_budget_is_spent(options, params, thought):
    front = Front(tokenizer_spec(STYLES["channels"]))
    request = front.request(Conversation([user("?")], **options), **params)

    def forced_after(text):
        ids = request.prompt_token_ids + front.tokenizer.encode(text).ids
        return front.text(token_limits(request.sampling.rules, ids, len(request.prompt_token_ids)).forced)

    text = f"<|lane|>mind<|body|>{thought}"
    assert [forced_after(own) for own in ("", "<|lane|>mind", "<|lane|>say<|body|>abcdef")] == [""] * 3
    while forced := forced_after(text):
        text += forced
    assert text == f"<|lane|>mind<|body|>{thought}<|stop|><|me|>bot"


@pytest.mark.parametrize(
    "shown",
    [
        "{{ m.thinking }}{{ m.content }}",
        "{{ m.reasoning }}{{ m.content }}",
        "{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}{{ p.thinking }}{{ p.text }}"
        "{% endfor %}{% endif %}",
    ],
)
@pytest.mark.parametrize("field", ["reasoning", "reasoning_content", "thinking"])
def test_earlier_reasoning_goes_where_the_template_reads_it(shown, field):
    history = [user("?"), {"role": "assistant", "content": "Yes", field: "Hm"}]
    assert prompt(f"{{% for m in messages %}}{shown}{{% endfor %}}", history) == "?HmYes"


def test_a_template_that_loops_over_parts():
    template = "{% for m in messages %}{% for part in m.content %}[{{ part.text }}]{% endfor %}{% endfor %}"
    assert prompt(template, [{"role": "system", "content": "A"}, user("B")]) == "[A][B]"


def test_a_turn_with_text_reasoning_and_two_calls_suits_a_template_that_takes_less():
    template = (
        "{{ tools | tojson }}|{% for m in messages %}{% if m.content and m.thinking %}{{ raise_exception('not both') }}"
        "{% endif %}{{ m.thinking }}{{ m.content }}{% if m.tool_calls %}<act>{{ m.tool_calls[0].function.name }}"
        "{{ m.tool_calls[0].function.arguments | tojson }}</act>{% endif %}</s>{% endfor %}"
    )
    calls = [call(name, "{}")["tool_calls"][0] | {"id": name} for name in "fg"]
    turn = {"role": "assistant", "content": "Wait", "reasoning": "Hm", "tool_calls": calls}
    results = [{"role": "tool", "tool_call_id": name, "content": name.upper()} for name in "fg"]
    text = prompt(template, [user("?"), turn, *results], tools=[function_tool()]).partition("|")[2]
    assert text == "?</s>Hm\n\nWait<act>f{}</act></s>F</s><act>g{}</act></s>G</s>"


def test_a_template_that_names_a_call_by_its_id():
    template = (
        "{{ tools | tojson }}{% for m in messages %}{{ m.tool_call_id }}{{ m.content }}"
        "{% for c in m.tool_calls or [] %}<|tool_calls_section_begin|>{{ c.id }}{{ c.function.arguments | tojson }}"
        "{% endfor %}</s>{% endfor %}"
    )
    history = [user("?"), call("f", "{}"), {"role": "tool", "tool_call_id": "1", "content": "!"}]
    assert prompt(template, history, tools=[function_tool()]).endswith("|>functions.f:0{}</s>functions.f:0!</s>")


@pytest.mark.parametrize(
    ("options", "wanted"),
    [
        ({}, "False low calm"),
        ({"thinks": True}, "True low calm"),
        ({"reasoning_effort": "high"}, "True high calm"),
        ({"chat_template_kwargs": {"enable_thinking": True, "mood": "glad"}}, "True low glad"),
    ],
)
def test_a_request_overrides_the_servers_default_variables(options, wanted):
    defaults = {"enable_thinking": False, "reasoning_effort": "low", "mood": "calm"}
    template = TURNS + "{{ enable_thinking }} {{ reasoning_effort }} {{ mood }}"
    front = Front(tokenizer_spec(template), default_chat_template_kwargs=defaults)
    assert front.text(front.chat_ids([user("?")], **options)).partition("</s>")[2] == wanted


def test_a_call_with_no_result_and_a_late_system_message_suit_a_strict_template():
    template = (
        "{% for t in tools %}{% endfor %}{% for m in messages %}{% if m.role == 'system' or (m.role == 'user' and "
        "not loop.first and messages[loop.index0 - 1].tool_calls) %}{{ raise_exception('no') }}{% endif %}"
        "[{{ m.role }}]{{ m.content }}{% for c in m.tool_calls or [] %}<act>{{ c.function.name }}"
        "{{ c.function.arguments | tojson }}</act>{% endfor %}</s>{% endfor %}"
    )
    start = [user("?"), call("f", '{"a": "cu')]
    assert prompt(template, [*start, user("!")]).endswith(
        '"cu"}</act></s>[tool][This call was not run.]</s>[user]!</s>'
    )
    later = [{"role": "tool", "tool_call_id": "1", "content": "R"}, {"role": "system", "content": "Note"}]
    assert prompt(template, [*start, *later]).endswith("[tool]R\n\nNote</s>")
