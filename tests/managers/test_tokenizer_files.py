"""Tokenizer files give transformers' ids and text, or are refused by name."""

import inspect
import io
import json
import re
import shutil

import pytest
import sentencepiece
import transformers
from tokenizers import AddedToken, Tokenizer
from transformers import AutoTokenizer, PreTrainedTokenizerBase, PreTrainedTokenizerFast, ProcessorMixin

from continuo.configs.errors import InvalidRequestError
from continuo.engine.checkpoint.tokenizer import load_tokenizer, tokenizer_spec
from continuo.engine.checkpoint.tokenizer_keys import CONFIG_KEYS, FILE_KEYS
from support.checkpoints import CORPUS, TEMPLATE, byte_level_tokenizer, edit_json, sentencepiece_tokenizer
from support.prompting import Front, function_tool, user

TEXTS = ["the quick , brown fox .", " Naïve  café\n\n日本語 ", "<s>a <x> b<tool></s>"]
NAMING = "{{ bos_token }}{{ messages[0].content }}{{ eos_token }}{{ sep_token }}{{ cls_token }}{{ image_token }}"
# A value of each option that differs from its default.
OPTIONS = {
    **dict.fromkeys(PreTrainedTokenizerBase.SPECIAL_TOKENS_ATTRIBUTES, "<x>"),
    "image_token": "<x>",
    "extra_special_tokens": {"image_token": "<x>"},
    "additional_special_tokens": ["<x>"],
    "model_specific_special_tokens": {"image_token": "<x>"},
    "added_tokens_decoder": {500: AddedToken("<x>", lstrip=True, rstrip=True)},
    "split_special_tokens": True,
    "add_bos_token": False,
    "add_eos_token": True,
    "add_prefix_space": True,
    "legacy": False,
    "fix_mistral_regex": True,
    "chat_template": {
        "default": NAMING,
        "tool_use": "{{ tools[0].function.name }} in <tool_call>" + TEMPLATE,
        "rag": "no",
    },
    "chat_control_tokens": ["<tool>"],
    "sanitize_control_tokens": True,
    "response_template": {"fields": {}},
    "response_schema": {"type": "object"},
    "model_max_length": 2,
    "max_len": 2,
    "max_length": 2,
    "stride": 1,
    "truncation_strategy": "only_first",
    "truncation_side": "left",
    "model_input_names": ["input_ids", "token_type_ids"],
    "clean_up_tokenization_spaces": True,
    "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output": True,
    "padding_side": "left",
    "pad_to_multiple_of": 64,
    "processor_class": "Idefics3Processor",
    "verbose": True,
}


def front_of(folder, trust_remote_code=False):
    return Front(tokenizer_spec(load_tokenizer(folder, trust_remote_code), folder))


def save(folder, backend=None, **options):
    backend = Tokenizer.from_str((backend or byte_level_tokenizer()).to_str())
    options = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": NAMING} | options
    PreTrainedTokenizerFast(tokenizer_object=backend, **options).save_pretrained(folder)
    return folder


def assert_equals_transformers(folder):
    front = front_of(folder)
    reference = AutoTokenizer.from_pretrained(folder)
    for text in TEXTS:
        ids = reference(text).input_ids
        assert front.request(text).prompt_token_ids == ids
        for skips in (False, True):
            assert front.manager.detokenize(ids, skips) == reference.decode(ids, skip_special_tokens=skips)
    has_tool_template = isinstance(reference.chat_template, dict)
    tool_lists = [None, [function_tool()]] if has_tool_template else [None]
    for tools in tool_lists:
        expected = reference.apply_chat_template([user(TEXTS[1])], tools=tools, add_generation_prompt=True).input_ids
        assert front.chat_ids([user(TEXTS[1])], tools=tools) == expected


def test_every_key_that_transformers_reads_or_writes_has_a_fate(tmp_path):
    backend = transformers.TokenizersBackend
    readers = [PreTrainedTokenizerBase.__init__, backend.__init__, PreTrainedTokenizerBase._from_pretrained]
    source = "".join(map(inspect.getsource, [*readers, backend.convert_to_native_format]))
    keys = set(re.findall(r'kwargs(?:\.pop\(|\.get\(|\.setdefault\(|\[)\s*"(\w+)"', source))
    keys |= set(re.findall(r'"(\w+)" (?:not )?in \w*kwargs', source))
    keys |= set(re.findall(r'tokenizer_config\["(\w+)"\]', inspect.getsource(PreTrainedTokenizerBase.save_pretrained)))
    keys |= {*PreTrainedTokenizerBase.SPECIAL_TOKENS_ATTRIBUTES}
    keys |= json.loads((save(tmp_path) / "tokenizer_config.json").read_text()).keys()
    assert len(keys) > 40
    assert keys - CONFIG_KEYS.keys() == set()
    assert json.loads((tmp_path / "tokenizer.json").read_text()).keys() == FILE_KEYS.keys()


@pytest.mark.parametrize("name", OPTIONS)
def test_each_option_gives_transformers_ids_and_text(tmp_path, name):
    also = {"clean_up_tokenization_spaces": True} if name.startswith("clean_up") else {}
    assert_equals_transformers(save(tmp_path, **also | {name: OPTIONS[name]}))


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("LlamaTokenizer", {"legacy": True, "add_bos_token": True}),
        ("LlamaTokenizer", {"add_prefix_space": False, "add_eos_token": True}),
        ("GPT2Tokenizer", {"add_prefix_space": True}),
        ("Qwen2Tokenizer", {}),
        ("BertTokenizer", {"do_lower_case": False, "strip_accents": True, "clean_up_tokenization_spaces": True}),
    ],
)
def test_a_classes_own_options_are_honoured(tmp_path, kind, options):
    model = json.loads((sentencepiece_tokenizer() if "Llama" in kind else byte_level_tokenizer()).to_str())["model"]
    files = {"vocab": model["vocab"], "merges": list(map(tuple, model["merges"]))}
    if kind == "BertTokenizer":
        files = {"vocab": {text: i for i, text in enumerate(["[UNK]", "[CLS]", "[SEP]", "the", ",", ".", "Naive"])}}
    getattr(transformers, kind)(**files, **options, chat_template=NAMING).save_pretrained(tmp_path)
    assert_equals_transformers(tmp_path)


def test_a_files_truncation_and_padding_change_no_prompt(tmp_path):
    backend = Tokenizer.from_str(byte_level_tokenizer().to_str())
    backend.enable_truncation(3)
    backend.enable_padding(length=50, pad_token="<unk>")
    assert json.loads((save(tmp_path, backend) / "tokenizer.json").read_text())["truncation"]["max_length"] == 3
    assert_equals_transformers(tmp_path)


def test_the_older_files_of_added_and_special_tokens_are_read(tmp_path):
    size = byte_level_tokenizer().get_vocab_size()
    (save(tmp_path) / "added_tokens.json").write_text(json.dumps({"<x>": size}))
    (tmp_path / "special_tokens_map.json").write_text(json.dumps({"sep_token": {"content": "<tool>"}}))
    assert_equals_transformers(tmp_path)
    assert front_of(tmp_path).manager.tokenize("<x>", False) == [size]
    assert "<tool>" in front_of(tmp_path).text(front_of(tmp_path).chat_ids([user("a")]))


def test_what_cannot_be_honoured_is_refused_by_name(tmp_path):
    stored = json.loads((save(tmp_path) / "tokenizer.json").read_text())
    edit_json(tmp_path / "tokenizer.json", model=stored["model"] | {"dropout": 0.1})
    with pytest.raises(ValueError, match=r"tokenizer\.json, dropout is not supported"):
        front_of(tmp_path)
    edit_json(save(tmp_path) / "tokenizer_config.json", gguf_file="model.gguf")
    with pytest.raises(ValueError, match="gguf_file is not supported"):
        front_of(tmp_path)
    with pytest.raises(InvalidRequestError, match=r"none of the chat templates \(rag\) is the default"):
        front_of(save(tmp_path / "named", chat_template={"rag": "a"})).chat_ids([user("a")])
    transformers.CodeLlamaTokenizer(vocab=sentencepiece_tokenizer().get_vocab()).save_pretrained(tmp_path / "code")
    with pytest.raises(InvalidRequestError, match="fill_token"):
        front_of(tmp_path / "code").request("a <FILL_ME> b")


@pytest.mark.parametrize(
    ("method", "message"),
    [
        ("__call__(self, text): return super().__call__(text.lower())", "Own is not supported: its Python code"),
        ("apply_chat_template(self, *_, **__): return 'other'", "Own has its own apply_chat_template"),
    ],
)
def test_a_checkpoints_code_that_would_be_skipped_is_refused(tmp_path, monkeypatch, method, message):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder = save(tmp_path / method[2:6])
    (folder / "code.py").write_text(f"import transformers\nclass Own(transformers.TokenizersBackend):\n  def {method}")
    edit_json(folder / "tokenizer_config.json", tokenizer_class="Own", auto_map={"AutoTokenizer": [None, "code.Own"]})
    with pytest.raises(ValueError, match=message):
        front_of(folder, trust_remote_code=True).chat_ids([user("a")])


@pytest.mark.parametrize("sees", [False, True])
def test_of_several_template_files_the_one_that_transformers_takes_is_used(tmp_path, sees):
    save(tmp_path, chat_template="jinja {{ messages[0].content }}")
    edit_json(tmp_path / "tokenizer_config.json", chat_template="config {{ messages[0].content }}")
    for name in ("chat_template.json", "processor_config.json"):
        (tmp_path / name).write_text(json.dumps({"chat_template": name + " {{ messages[0].content }}"}))
    (tmp_path / "config.json").write_text(json.dumps({"vision_config": {}} if sees else {}))
    for name in ("processor_config.json", "chat_template.json", "chat_template.jinja"):
        expected = AutoTokenizer.from_pretrained(tmp_path).chat_template
        if sees:
            expected = ProcessorMixin.get_processor_dict(tmp_path)[0]["chat_template"]
        assert front_of(tmp_path).model.tokenizer.chat_template == expected
        assert expected.startswith("jinja") or sees
        (tmp_path / name).unlink()


@pytest.mark.parametrize(
    ("training", "config"),
    [
        ({}, {"add_bos_token": True}),
        ({}, {"legacy": True}),
        ({"add_dummy_prefix": False, "user_defined_symbols": ["<x>"]}, {}),
        ({"model_type": "unigram", "normalization_rule_name": "nmt_nfkc", "remove_extra_whitespaces": True}, {}),
    ],
)
def test_tokenizer_model_alone_gives_sentencepieces_ids(tiny, tmp_path, training, config):
    llamas = {"model_type": "bpe", "normalization_rule_name": "identity", "remove_extra_whitespaces": False}
    sizes = {"vocab_size": 400, "hard_vocab_limit": False, "byte_fallback": True, "num_threads": 1, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS), model_writer=(model := io.BytesIO()), **sizes, **llamas | training
    )
    (tmp_path / "tokenizer.model").write_bytes(model.getvalue())
    shutil.copy(tiny / "config.json", tmp_path)
    config = {"tokenizer_class": "LlamaTokenizer", "chat_template": TEMPLATE, **config}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    front = front_of(tmp_path)
    reference = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    for text in [*TEXTS[:2], *CORPUS[:3], "  two", "\uff21 <x> 😀\tb"]:
        assert front.request(text).prompt_token_ids == reference.encode(text, add_bos="add_bos_token" in config)
    ids = front.chat_ids([user("the </s> fox")])
    assert ids[0] == reference.bos_id()
    assert ids.count(reference.eos_id()) == 1
    if not training:
        expected = AutoTokenizer.from_pretrained(tmp_path).apply_chat_template([user("a")], add_generation_prompt=True)
        assert front.chat_ids([user("a")]) == expected.input_ids
