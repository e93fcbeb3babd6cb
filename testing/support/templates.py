"""Chat templates that behave as each family's does, and checkpoints whose tokenizers have their markers."""

from tokenizers import AddedToken
from transformers import AutoTokenizer

from support.checkpoints import make_checkpoint

_HEAD = "{{ bos_token }}{% if tools %}[tools] {{ tools | tojson }}{{ eos_token }}{% endif %}{% for m in messages %}"
_TURN = "[{{ m.role }}] {{ m.content }}"
_TAIL = "{{ eos_token }}{% endfor %}{% if add_generation_prompt %}[assistant] {% endif %}"
_CALL = '{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}'
_LLAMA_CALL = _CALL.replace('"arguments"', '"parameters"')
_EACH = "{% for c in m.tool_calls or [] %}"
_NINE = "{% if c.id | length != 9 %}{{ raise_exception('ids have 9 characters') }}{% endif %}"
_ONE = "{% if not loop.first %}{{ raise_exception('one call a turn, ipython') }}{% endif %}"
_THINK = (
    "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% elif enable_thinking is true %}<think>\n{% endif %}"
)

# The template, the markers that are special tokens, and those that are plain added tokens.
FAMILIES = {
    "hermes": (
        f"{_HEAD}{_TURN}{_EACH}<tool_call>{_CALL}</tool_call>{{% endfor %}}{_TAIL}{_THINK}",
        [],
        ["<tool_call>", "</tool_call>", "<think>", "</think>"],
    ),
    "llama3_json": (f"{_HEAD}{_TURN}{_EACH}{_ONE}{_LLAMA_CALL}{{% endfor %}}{_TAIL}", ["<|python_tag|>"], []),
    "mistral": (f"{_HEAD}{_TURN}{_EACH}{_NINE}[TOOL_CALLS]{_CALL}{{% endfor %}}{_TAIL}", ["[TOOL_CALLS]"], []),
    "mistral_args": (
        f"{_HEAD}{_TURN}{_EACH}{_NINE}[TOOL_CALLS]{{{{ c.function.name }}}}[ARGS]{{% endfor %}}{_TAIL}",
        ["[TOOL_CALLS]", "[ARGS]"],
        [],
    ),
    "granite": (f"{{# <|tool_call|> #}}{_HEAD}{_TURN}{_TAIL}", ["<|tool_call|>"], []),  # it drops earlier calls
}


def family_checkpoint(folder, family):
    template, special, plain = FAMILIES[family]
    return add_tokens(make_checkpoint(folder, template=template), special, plain)


def add_tokens(folder, special, plain):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens([AddedToken(text, special=text in special, normalized=False) for text in special + plain])
    tokenizer.save_pretrained(folder)
    return folder


def tool(name, strict=None, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": {"name": name, "parameters": parameters, "strict": strict}}


TOOLS = [tool("get_weather", city={"enum": ["Oslo", "Lima"]}, days={"enum": [1, 30]}), tool("get_time")]
