"""The formats that `--tool-call-parser` and `--reasoning-parser` name.

A format is derived from the chat template wherever that shows it. These are for a template that does not, and they add
the variants that a family's models write and its template does not.
"""

from msgspec.structs import replace

from continuo.managers.replies.format import ArgumentForm, CallFormat, Reasoning, ReplyFormat, TaggedArguments

_NOT_STRINGS = ("integer", "number", "boolean", "null", "array", "object")
OBJECT_HEAD = '{"name": "{name}", "arguments": '


def _each_in(opening: str, closing: str) -> CallFormat:
    """Returns the format in which each call is a JSON object between two tags."""
    return CallFormat(head=f"{opening}\n{OBJECT_HEAD}", tail=f"}}\n{closing}", between="\n")


def json_list_format(opening: str, closing: str = "") -> CallFormat:
    """Returns the format in which the calls are a JSON list."""
    return CallFormat(begin=f"{opening}[", head=OBJECT_HEAD, tail="}", between=", ", end=f"]{closing}")


def python_format(begin: str, end: str, between: str = ", ") -> CallFormat:
    keywords = TaggedArguments(forms=(ArgumentForm("{key}="),), between=", ", quote='"', python_constants=True)
    return CallFormat(begin=begin, head="{name}(", arguments=keywords, tail=")", between=between, end=end)


def _xml(opening: str, closing: str, padding: str) -> CallFormat:
    form = ArgumentForm(f"<parameter={{key}}>{padding}", f"{padding}</parameter>\n")
    return CallFormat(
        head=f"{opening}<function={{name}}>\n",
        arguments=TaggedArguments(forms=(form,)),
        tail=f"</function>{closing}",
        between="\n",
    )


def _invoked(wrapper: str, prefix: str, forms: tuple[ArgumentForm, ...]) -> CallFormat:
    return CallFormat(
        begin=f"<{wrapper}>\n",
        head=f'<{prefix}invoke name="{{name}}">\n',
        arguments=TaggedArguments(forms=forms),
        tail=f"</{prefix}invoke>\n",
        end=f"</{wrapper}>",
    )


def _dsml(wrapper: str) -> CallFormat:
    before = '<｜DSML｜parameter name="{key}" string="%s">'
    after = "</｜DSML｜parameter>\n"
    forms = (ArgumentForm(before % "true", after, ("string",)), ArgumentForm(before % "false", after, _NOT_STRINGS))
    return _invoked(f"｜DSML｜{wrapper}", "｜DSML｜", forms)


def _deepseek(head: str, tail: str, between: str) -> CallFormat:
    return CallFormat(
        begin="<｜tool▁calls▁begin｜>",
        head=f"<｜tool▁call▁begin｜>{head}",
        tail=f"{tail}<｜tool▁call▁end｜>",
        between=between,
        end="<｜tool▁calls▁end｜>",
    )


def _glm(gap: str) -> CallFormat:
    form = ArgumentForm(f"<arg_key>{{key}}</arg_key>{gap}<arg_value>", f"</arg_value>{gap}")
    arguments = TaggedArguments(forms=(form,))
    return CallFormat(head=f"<tool_call>{{name}}{gap}", arguments=arguments, tail="</tool_call>", between=gap)


def _gemma(opening: str, closing: str, quote: str) -> CallFormat:
    arguments = TaggedArguments(forms=(ArgumentForm("{key}:"),), between=",", quote=quote, sorts_keys=True)
    return CallFormat(head=f"{opening}call:{{name}}{{", arguments=arguments, tail=f"}}{closing}")


def _harmony() -> ReplyFormat:
    """The recipient may stand before the channel or after it, and the rest of a header varies."""
    recipient = " to=functions.{name}"
    headers = [f"<|channel|>commentary{recipient}", f"{recipient}<|channel|>commentary"]
    heads = [f"{header}{kind}<|message|>" for header in headers for kind in (" <|constrain|>json", " json", "")]
    calls = [CallFormat(head=head, between=None, end="<|call|>") for head in heads]
    for header in (f"<|channel|>{{id}}{recipient}", recipient, "<|channel|>{id} to={name}"):
        calls.append(replace(calls[0], head=header + "{any}<|message|>", is_slip=True))
    return ReplyFormat(
        reasoning=Reasoning("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
        text_openings=(
            "<|channel|>final<|message|>",
            "<|channel|>final <|constrain|>json<|message|>",
            "<|channel|>final{any}<|message|>",
            "<|channel|>commentary<|message|>",
        ),
        calls=tuple(calls),
    )


def _calls(*formats: CallFormat) -> ReplyFormat:
    return ReplyFormat(calls=formats)


_LIST_IN_TAGS = replace(json_list_format("<tool_call>", "</tool_call>"), is_slip=True)
_LLAMA = CallFormat(head='{"name": "{name}", "parameters": ', tail="}", between="; ")
_MISTRAL = CallFormat(head="[TOOL_CALLS]{name}[ARGS]")
_KIMI = CallFormat(
    begin="<|tool_calls_section_begin|>",
    head="<|tool_call_begin|>functions.{name}:{id}<|tool_call_argument_begin|>",
    tail="<|tool_call_end|>",
    end="<|tool_calls_section_end|>",
)
_MINIMAX_ARGUMENT = ArgumentForm('<parameter name="{key}">', "</parameter>\n")

# Where several families begin with the same marker, the earlier is chosen for a template that only mentions it.
FAMILIES = {
    "granite": _calls(json_list_format("<|tool_call|>"), _LIST_IN_TAGS),
    "hermes": _calls(_each_in("<tool_call>", "</tool_call>"), _LIST_IN_TAGS),
    "mistral": _calls(
        json_list_format("[TOOL_CALLS]"), _MISTRAL, CallFormat(head="[TOOL_CALLS]{name}[CALL_ID]{id}[ARGS]")
    ),
    "llama3_json": _calls(_LLAMA, replace(_LLAMA, begin="<|python_tag|>")),
    "qwen3_coder": _calls(
        _xml("<tool_call>\n", "\n</tool_call>", "\n"), replace(_xml("", "\n</tool_call>", "\n"), is_slip=True)
    ),
    "seed_oss": _calls(_xml("<seed:tool_call>\n", "\n</seed:tool_call>", "")),
    "glm45": _calls(_glm("\n")),
    "glm47": _calls(_glm("")),
    "kimi_k2": _calls(_KIMI),
    "minimax_m2": _calls(_invoked("minimax:tool_call", "", (_MINIMAX_ARGUMENT,))),
    "deepseek_v31": _calls(_deepseek("{name}<｜tool▁sep｜>", "", "")),
    "deepseek_v3": _calls(_deepseek("function<｜tool▁sep｜>{name}\n```json\n", "\n```", "\n")),
    "deepseek_v32": _calls(_dsml("function_calls")),
    "deepseek_v4": _calls(_dsml("tool_calls")),
    "gemma4": _calls(_gemma("<|tool_call>", "<tool_call|>", '<|"|>')),
    "functiongemma": _calls(_gemma("<start_function_call>", "<end_function_call>", "<escape>")),
    "lfm2": _calls(python_format("<|tool_call_start|>[", "]<|tool_call_end|>")),
    "pythonic": _calls(python_format("[", "]"), python_format("<|python_start|>[", "]<|python_end|>")),
    "olmo3": _calls(python_format("<function_calls>", "</function_calls>", between="\n")),
    "longcat": _calls(_each_in("<longcat_tool_call>", "</longcat_tool_call>")),
    "hunyuan_a13b": _calls(json_list_format("<tool_calls>", "</tool_calls>")),
    "phi4_mini_json": _calls(json_list_format("functools"), json_list_format("<|tool_call|>", "<|/tool_call|>")),
    "granite-20b-fc": _calls(CallFormat(head=f"<function_call> {OBJECT_HEAD}", tail="}", between="\n")),
    "internlm": _calls(
        CallFormat(head='<|action_start|><|plugin|>\n{"name": "{name}", "parameters": ', tail="}<|action_end|>")
    ),
    "xlam": _calls(json_list_format(""), json_list_format("```json\n", "\n```"), _LIST_IN_TAGS),
    "openai": _harmony(),
}
FAMILY_ALIASES = {
    **dict.fromkeys(["qwen", "qwen25", "granite4"], "hermes"),
    **dict.fromkeys(["llama3", "llama4_json"], "llama3_json"),
    **dict.fromkeys(["qwen3_xml", "step3p5"], "qwen3_coder"),
    "llama4_pythonic": "pythonic",
    "glm": "glm45",
    "gpt-oss": "openai",
    "minimax-m2": "minimax_m2",
    "deepseekv3": "deepseek_v3",
    "deepseekv31": "deepseek_v31",
    "deepseekv32": "deepseek_v32",
    "deepseekv4": "deepseek_v4",
}

THINK = ReplyFormat(reasoning=Reasoning("<think>", "</think>"))
REASONING_FAMILIES = {
    "mistral": ReplyFormat(reasoning=Reasoning("[THINK]", "[/THINK]")),
    "seed_oss": ReplyFormat(reasoning=Reasoning("<seed:think>", "</seed:think>")),
    "minimax_m3": ReplyFormat(reasoning=Reasoning("<mm:think>", "</mm:think>")),
    "gemma4": ReplyFormat(reasoning=Reasoning("<|channel>thought\n", "<channel|>")),
    "kimi": ReplyFormat(reasoning=Reasoning("◁think▷", "◁/think▷")),
    "apertus2509": ReplyFormat(reasoning=Reasoning("<|inner_prefix|>", "<|inner_suffix|>")),
    "granite": ReplyFormat(reasoning=Reasoning("Here is my thought process:", "Here is my response:")),
    "openai_gptoss": replace(FAMILIES["openai"], calls=()),
    "gpt-oss": replace(FAMILIES["openai"], calls=()),
}
