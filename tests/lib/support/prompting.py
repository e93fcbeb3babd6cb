"""A tokenizer manager with no engine behind it."""

from tokenizers import Tokenizer

from continuo.configs.model import ModelConfig, ModelDescription
from continuo.engine.orchestrator.grammar_check import check_in_this_process
from continuo.managers.chat.conversation import Conversation
from continuo.managers.tokenizer import TokenizerManager
from continuo.managers.vocabulary import build_tokenizer

_SIZES = ("hidden_size", "intermediate_size", "num_layers", "num_heads", "num_kv_heads", "head_dim")


class Front:
    def __init__(self, spec, max_model_len=4096, **options):
        self.tokenizer: Tokenizer = build_tokenizer(spec)
        shape = ModelConfig(vocab_size=spec.size, max_positions=max_model_len, norm_eps=0.0, **dict.fromkeys(_SIZES, 1))
        eos = self.tokenizer.token_to_id(spec.special_tokens.get("eos_token", ""))
        self.model = ModelDescription(shape=shape, tokenizer=spec, eos_token_ids=() if eos is None else (eos,))
        check = check_in_this_process(self.model)
        self.manager = TokenizerManager(self.model, self.tokenizer, max_model_len, check, **options)

    def request(self, prompt, **params):
        return self.manager.prepare([prompt], [params])[0]

    def chat_ids(self, messages, **options):
        return self.request(Conversation(messages, **options)).prompt_token_ids

    def text(self, ids):
        return self.tokenizer.decode(ids, skip_special_tokens=False)


def user(content, **fields):
    return {"role": "user", "content": content, **fields}


def call(name, arguments):
    function = {"name": name, "arguments": arguments}
    return {"role": "assistant", "content": "", "tool_calls": [{"id": "1", "type": "function", "function": function}]}


def function_tool(name="f", **fields):
    return {"type": "function", "function": {"name": name, "description": "", "parameters": {}, **fields}}
