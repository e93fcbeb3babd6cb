"""The messages between the front and the process that checks grammars."""

import msgspec

from continuo.configs.model import ModelDescription


class LoadGrammarCompiler(msgspec.Struct, frozen=True, tag=True):
    """Has a new process read the model's tokenizer."""

    model: ModelDescription


class CheckGrammar(msgspec.Struct, frozen=True, tag=True):
    """Has the process compile a grammar. It is killed by SIGPROF after `seconds` of processor time."""

    grammar: str
    seconds: float


class GrammarChecked(msgspec.Struct, frozen=True, tag=True):
    """The answer to `CheckGrammar`."""

    fault: str  # why the grammar does not compile; empty if it does
