"""Turns prompts into requests, with no engine behind it."""

from datetime import datetime

from tokenizers import Tokenizer

from continuo.configs.engine_settings import EngineSettings
from continuo.configs.model import ModelConfig, ModelDescription
from continuo.engine.client.input_processor import InputProcessor, run_blocking
from continuo.engine.orchestrator.grammar_check import InProcessGrammarChecker
from continuo.managers.chat.conversation import Conversation
from continuo.managers.chat.marks import Marks
from continuo.managers.chat.options import PromptOptions
from continuo.managers.vocabulary import build_tokenizer

OPTIONS = PromptOptions(Marks(b"secret"), started=datetime(2001, 2, 3))


def model_with(spec, tokenizer, max_model_len=4096):
    """Returns the description of a model that has this tokenizer, and no weights to speak of."""
    model_config = ModelConfig(
        vocab_size=spec.size, max_positions=max_model_len, norm_eps=0.0, hidden_size=1, layers=()
    )
    eos = tokenizer.token_to_id(spec.special_tokens.get("eos_token", ""))
    return ModelDescription(model_config=model_config, tokenizer=spec, eos_token_ids=() if eos is None else (eos,))


def input_processor(model, tokenizer, max_model_len, check_grammar=None, **settings):
    return InputProcessor(EngineSettings(model="", **settings), model, tokenizer, max_model_len, {}, check_grammar)


class Front:
    def __init__(self, spec, max_model_len=4096, **settings):
        self.tokenizer: Tokenizer = build_tokenizer(spec)
        self.model = model_with(spec, self.tokenizer, max_model_len)
        checker = InProcessGrammarChecker(self.model)
        self.manager = input_processor(self.model, self.tokenizer, max_model_len, checker.submit, **settings)

    def request(self, prompt, **params):
        return run_blocking(self.manager.prepare([prompt], [params]))[0]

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
