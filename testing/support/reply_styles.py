"""Chat templates in each style of writing calls and reasoning. No real model has their markers, so only derivation
can read them.
"""

import functools
import re

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from continuo.configs.tokenizer import TokenizerSpec
from continuo.managers.chat.template import compile_template

_THOUGHT = "{% if m.reasoning_content %}<muse>\n{{ m.reasoning_content }}\n</muse>\n\n{% endif %}{{ m.content }}"
_ARGUMENTS = "{% for k, v in c.function.arguments.items() %}"
_BARE = "{{ v if v is string else v | tojson }}"
_NAME = "{{ c.function.name }}"
_JSON = "{{ c.function.arguments | tojson }}"
_OWN_LITERAL = (
    "{% macro own(v) %}{% if v is string %}<|q|>{{ v }}<|q|>{% elif v is mapping %}{{ '{' }}"
    "{% for k, x in v | dictsort %}{{ k }}:{{ own(x) }}{{ ',' if not loop.last }}{% endfor %}}"
    "{% elif v is iterable %}[{% for x in v %}{{ own(x) }}{{ ',' if not loop.last }}{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
_ELEMENT = (
    "{% macro element(k, v) %}<|e|><{{ k }}>{% if v is mapping %}{% for j, x in v.items() %}{{ element(j, x) }}"
    "{% endfor %}{% elif v is iterable and v is not string %}{% for x in v %}{{ element('li', x) }}{% endfor %}"
    "{% else %}" + _BARE + "{% endif %}<|e|></{{ k }}>{% endmacro %}"
)


def _template(call, begin="", between="", end="", text=_THOUGHT, header="<|me|>\n", prompt="", macros=""):
    calls = (
        f"{{% if m.tool_calls %}}{begin}{{% for c in m.tool_calls %}}{call}"
        f"{{% if not loop.last %}}{between}{{% endif %}}{{% endfor %}}{end}{{% endif %}}"
    )
    source = (
        f"{macros}{{% if tools %}}<|you|>{{{{ tools | tojson }}}}</s>{{% endif %}}{{% for m in messages %}}"
        f"{{% if m.role == 'assistant' %}}{header}{text}{calls}{{% else %}}<|you|>{{{{ m.role }}}}: {{{{ m.content }}}}"
        f"{{% endif %}}</s>{{% endfor %}}{{% if add_generation_prompt %}}{header}{prompt}{{% endif %}}"
    )
    return source.replace("\n", "{{ '\\n' }}")


STYLES = {
    "json_in_tags": _template(f'<act>\n{{"tool": "{_NAME}", "input": {_JSON}}}\n</act>', between="\n"),
    "json_list_with_ids": _template(
        f'{{"id": "{{{{ c.id }}}}", "name": "{_NAME}", "arguments": {_JSON}}}', "[ACTIONS][", ", ", "]"
    ),
    "bare_json": _template(f'{{"name": "{_NAME}", "args": {_JSON}}}', between="\n"),
    "name_and_index": _template(
        f"<|do|>fn.{_NAME}:{{{{ loop.index0 }}}}<|with|>{_JSON}<|did|>", "<|all|>", "", "<|done|>"
    ),
    "xml": _template(
        f"<act>\n<fn={_NAME}>\n{_ARGUMENTS}<arg={{{{ k }}}}>\n{{{{ v | tojson if v is mapping or (v is iterable and "
        "v is not string) else v }}\n</arg>\n{% endfor %}</fn>\n</act>",
        between="\n",
        text="<muse>\n{{ m.reasoning_content }}\n</muse>\n{{ m.content }}",
        prompt="<muse>\n",
    ),
    "key_and_value_tags": _template(f"<act>{_NAME}{_ARGUMENTS}<k>{{{{ k }}}}</k><v>{_BARE}</v>{{% endfor %}}</act>"),
    "typed_attributes": _template(
        f'<|ns|>run name="{_NAME}">\n{_ARGUMENTS}<|ns|>set key="{{{{ k }}}}" text="{{{{ (v is string) | tojson }}}}">'
        f"{_BARE}</<|ns|>set>\n{{% endfor %}}</<|ns|>run>\n",
        "\n\n<acts>\n",
        end="</acts>",
    ),
    "pythonic": _template(
        f"{_NAME}({_ARGUMENTS}{{{{ k }}}}={{{{ v | pprint }}}}{{{{ ', ' if not loop.last }}}}{{% endfor %}})",
        "<|py|>[",
        ", ",
        "]<|yp|>",
    ),
    "own_literals": _template(f"<|do|>run:{_NAME}{{{{ own(c.function.arguments) }}}}<|did|>", macros=_OWN_LITERAL),
    "nested_elements": _template(
        f'<|e|><run name="{_NAME}">{_ARGUMENTS}{{{{ element(k, v) }}}}{{% endfor %}}<|e|></run>\n',
        "<acts>\n",
        end="</acts>",
        macros=_ELEMENT,
    ),
    "channels": _template(
        f" for={_NAME}<|body|>{_JSON}",
        between="<|stop|><|me|>bot",
        header="<|me|>bot",
        text="{% if m.reasoning_content %}<|lane|>mind<|body|>{{ m.reasoning_content }}<|stop|><|me|>bot{% endif %}"
        "{% if m.content or not m.tool_calls %}<|lane|>say<|body|>{{ m.content }}"
        "{% if m.tool_calls %}<|stop|><|me|>bot{% endif %}{% endif %}",
    ),
}


@functools.cache
def tokenizer_spec(template, **fields):
    """Returns a tokenizer of bytes. Its markers like <|this|> are special, and <muse> and <act> are plain tokens."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({char: index for index, char in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["</s>", *sorted(set(re.findall(r"<\|\w+\|>|\[[A-Z_]{4,}\]", template)))])
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in ("<muse>", "</muse>", "<act>", "</act>")])
    return TokenizerSpec(
        serialized=tokenizer.to_str(),
        size=tokenizer.get_vocab_size(),
        chat_template=template,
        special_tokens={"eos_token": "</s>"},
        **fields,
    )


@functools.cache
def _compiled(template):
    return compile_template(template)


def written_reply(template, calls=(), content="", thought=""):
    """Returns the template's own text for an assistant's turn, from the end of the prompt to the EOS token."""
    question = {"role": "user", "content": "?"}
    listed = [
        {"id": f"id{index}", "function": {"name": name, "arguments": arguments}}
        for index, (name, arguments) in enumerate(calls)
    ]
    turn = {"role": "assistant", "content": content, "reasoning_content": thought, "tool_calls": listed}
    prompt = _compiled(template).render(messages=[question], add_generation_prompt=True)
    whole = _compiled(template).render(messages=[question, turn])
    assert whole.startswith(prompt)
    return whole.removeprefix(prompt).removesuffix("</s>")
