"""The tokenizer, the templates, the stop ids and the sampling defaults that a GGUF file gives."""

import io
import shutil

import pytest
import sentencepiece
from gguf import TokenType
from tokenizers import Tokenizer
from transformers import AutoTokenizer, Qwen2Tokenizer

from continuo.configs.settings import load_settings
from continuo.engine.checkpoint.fetch import fetch
from continuo.engine.checkpoint.gguf import convert
from continuo.engine.checkpoint.gguf.pre_tokenizers import PRE_TOKENIZERS
from support.checkpoints import BOS, CORPUS, EOS, TEMPLATE, TOOL, byte_level_tokenizer
from support.engines import inline
from support.gguf_files import converted

TEXTS = [
    *CORPUS[:3],
    "",
    " the  quick   fox \n\n\tIt's 12345, I'LL say: HelloWorld/café cafe\u0301 \u00bd \U0001f98a  ",
    " " * 19 + "a",
]


@pytest.fixture(scope="module")
def contents(tiny):
    return converted(tiny)


@pytest.fixture
def describe(contents, tmp_path):
    def describe(keys=None, **settings):
        path = contents.with_keys(keys or {}).write(tmp_path / "model.gguf")
        return fetch(load_settings({"model": path, **settings}))[0]

    return describe


def tokenizer_of(description):
    return Tokenizer.from_str(description.tokenizer.serialized)


def with_added(contents, added):
    """Returns the keys that put these tokens, with their types, in place of the first padding."""
    start = byte_level_tokenizer().get_vocab_size()
    tokens, types = (list(contents.keys[f"tokenizer.ggml.{name}"]) for name in ("tokens", "token_type"))
    tokens[start : start + len(added)] = added
    types[start : start + len(added)] = map(int, added.values())
    return {"tokenizer.ggml.tokens": tokens, "tokenizer.ggml.token_type": types}, start


def test_byte_level_bpe_gives_the_sources_ids(describe, tiny):
    description = describe()
    source = fetch(load_settings({"model": tiny}))[0]
    for text in [*TEXTS, "a</s><tool> b"]:
        assert tokenizer_of(description).encode(text).ids == byte_level_tokenizer().encode(text).ids
    assert description.tokenizer.size == source.tokenizer.size
    assert description.tokenizer.special_tokens == source.tokenizer.special_tokens
    assert (description.tokenizer.chat_template, description.eos_token_ids) == (TEMPLATE, (EOS,))


def test_qwens_pre_tokenizer_is_transformers_own(describe):
    ours = tokenizer_of(describe({"tokenizer.ggml.pre": "qwen2"}))
    theirs = Qwen2Tokenizer().backend_tokenizer
    for text in TEXTS:
        assert ours.normalizer.normalize_str(text) == theirs.normalizer.normalize_str(text)
        assert ours.pre_tokenizer.pre_tokenize_str(text) == theirs.pre_tokenizer.pre_tokenize_str(text)


@pytest.mark.parametrize(
    ("name", "pieces"),
    [
        ("smollm", "HiThere|'|S|ĠĠ|1|2|3|4|!/|Ċ"),
        ("llama-bpe", "HiThere|'S|Ġ|Ġ|123|4|!/Ċ"),
        ("tekken", "Hi|There|'S|Ġ|Ġ|1|2|3|4|!/Ċ"),
        ("gpt-4o", "Hi|There'S|Ġ|Ġ|123|4|!/Ċ"),
    ],
)
def test_the_pre_tokenizer_follows_its_name(describe, name, pieces):
    tokenizer = tokenizer_of(describe({"tokenizer.ggml.pre": name, "tokenizer.ggml.add_bos_token": None}))
    assert "|".join(piece for piece, _ in tokenizer.pre_tokenizer.pre_tokenize_str("HiThere'S  1234!/\n")) == pieces
    assert tokenizer.encode("").ids == [BOS] * PRE_TOKENIZERS[name].adds_bos


@pytest.mark.parametrize(("adds_space", "has_scores"), [(True, True), (False, True), (True, False)])
def test_sentencepiece_gives_that_librarys_ids(describe, adds_space, has_scores):
    model = io.BytesIO()
    options = {"add_dummy_prefix": adds_space, "remove_extra_whitespaces": False, "normalization_rule_name": "identity"}
    options |= {"model_type": "bpe", "vocab_size": 380, "byte_fallback": True, "num_threads": 1, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(CORPUS[:2]), model_writer=model, **options)
    source = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    ids = range(len(source))
    types = [TokenType.UNKNOWN, *[TokenType.CONTROL] * 2, *[TokenType.BYTE] * 256]
    keys = {
        "model": "llama",
        "pre": "default",
        "merges": None,
        "add_bos_token": None,
        "add_space_prefix": adds_space,
        "tokens": [source.id_to_piece(index) for index in ids],
        "scores": [source.get_score(index) if has_scores else -1000.0 for index in ids],
        "token_type": [int(types[index] if index < len(types) else TokenType.NORMAL) for index in ids],
    }
    tokenizer = tokenizer_of(describe({f"tokenizer.ggml.{name}": value for name, value in keys.items()}))
    for text in TEXTS:
        assert tokenizer.encode(text).ids == source.encode(text, add_bos=True)
        assert tokenizer.decode(source.encode(text)) == text


def test_user_defined_tokens_are_whole_but_not_special(describe, contents):
    keys, start = with_added(contents, {"<think>": TokenType.USER_DEFINED})
    keys |= {"tokenizer.ggml.add_bos_token": False, "tokenizer.ggml.add_eos_token": True}
    tokenizer = tokenizer_of(describe(keys | {"tokenizer.ggml.padding_token_id": 50}))
    assert tokenizer.encode("<think><tool>").ids == [start, TOOL, EOS]
    assert tokenizer.decode([start, TOOL, 50]) == "<think>" + byte_level_tokenizer().decode([50])


def test_a_reply_ends_at_the_stated_ids_and_at_the_known_control_tokens(describe, contents):
    keys, start = with_added(contents, {"<|end|>": TokenType.CONTROL, "<eos>": TokenType.USER_DEFINED})
    keys["tokenizer.ggml.eot_token_id"] = TOOL
    assert describe(keys).eos_token_ids == (EOS, TOOL, start)
    assert describe(keys, skip_tokenizer_init=True).eos_token_ids == (EOS, TOOL, start)
    keys, start = with_added(contents, dict.fromkeys(["<|end|>", "<|return|>", "<|call|>"], TokenType.CONTROL))
    assert describe(keys).eos_token_ids == (EOS, start + 1, start + 2)


@pytest.mark.parametrize("kind", [TokenType.USER_DEFINED, TokenType.NORMAL])
def test_an_end_token_of_the_wrong_type_is_still_special_and_ends_a_reply(describe, contents, kind):
    keys, start = with_added(contents, {"<end_of_turn>": kind})
    description = describe(keys)
    assert description.eos_token_ids == (EOS, start)
    assert tokenizer_of(description).encode("<end_of_turn>", add_special_tokens=False).ids == [start]
    assert tokenizer_of(description).decode([start]) == ""


def test_gemma4_has_a_bos_whatever_its_file_says(describe):
    keys = {"tokenizer.ggml.model": "gemma4", "tokenizer.ggml.add_bos_token": False, "tokenizer.ggml.bos_token_id": 1}
    assert tokenizer_of(describe(keys)).encode("a").ids[0] == 1


def test_named_templates_and_the_flag(describe):
    keys = {"tokenizer.chat_template.tool_use": "{{ tools }}\r\n", "tokenizer.chat_templates": ["tool_use"]}
    spec = describe(keys).tokenizer
    assert (spec.chat_template, spec.tool_template) == (TEMPLATE, "{{ tools }}\r\n")
    assert describe(keys, chat_template="{{ 1 }}").tokenizer.chat_template == "{{ 1 }}"
    assert describe({"tokenizer.chat_template": None}).tokenizer.chat_template is None


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"tokenizer.ggml.pre": "novel"}, "pre-tokenizer 'novel'"),
        ({"tokenizer.ggml.pre": None}, "pre-tokenizer 'default'"),
        ({"tokenizer.ggml.model": "rwkv"}, "'tokenizer.ggml.model' is not supported as 'rwkv'"),
        ({"tokenizer.ggml.precompiled_charsmap": [1]}, "'tokenizer.ggml.precompiled_charsmap' is not supported"),
        ({"tokenizer.ggml.merges": ["no such"]}, "merge 'no such'"),
        ({"tokenizer.ggml.bos_token_id": 9999}, "no valid tokenizer.ggml.bos_token_id"),
    ],
)
def test_a_tokenizer_that_cannot_be_built_is_refused_and_another_can_be_given(describe, tiny, keys, cause):
    with pytest.raises(ValueError, match=rf"model\.gguf cannot be used: .*{cause}.*--tokenizer takes"):
        describe(keys)
    assert describe(keys, tokenizer=tiny).tokenizer == fetch(load_settings({"model": tiny}))[0].tokenizer


def test_an_adapter_may_have_the_sources_tokenizer_though_the_converter_made_more_tokens_special(
    contents, tiny, two_adapters, tmp_path
):
    adapter = shutil.copytree(two_adapters["a"], tmp_path / "adapter")
    tokenizer = AutoTokenizer.from_pretrained(tiny)
    tokenizer.add_tokens(["<|fim_pad|>"])
    tokenizer.save_pretrained(adapter)
    keys, start = with_added(contents, {"<|fim_pad|>": TokenType.CONTROL})
    with inline(contents.with_keys(keys).write(tmp_path / "model.gguf"), lora_modules={"a": adapter}) as engine:
        assert engine.tokenize("<|fim_pad|>", lora="a") == [BOS, start]


def test_sampling_defaults(describe):
    keys = {"temp": 0.7, "top_k": 20, "top_p": 0.8, "min_p": 0.05, "penalty_repeat": 1.1, "mirostat": 0}
    keys = {f"general.sampling.{name}": value for name, value in keys.items()}
    defaults = {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "min_p": 0.05, "repetition_penalty": 1.1}
    assert describe(keys).sampling_defaults == defaults
    keys["general.sampling.penalty_last_n"] = 64
    with pytest.raises(ValueError, match=r"penalty_last_n' is not supported as '64'\. .* --generation-config vllm"):
        describe(keys)
    assert describe(keys, generation_config="vllm").sampling_defaults == {}


def test_a_second_start_converts_no_tokenizer(describe, monkeypatch):
    first = describe()
    monkeypatch.setattr(convert, "Vocabulary", None)
    assert describe() == first
