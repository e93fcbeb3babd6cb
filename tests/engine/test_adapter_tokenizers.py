"""An adapter's prompts are made with the tokenizer files that it was saved with."""

import os
import shutil

import pytest
from tokenizers import normalizers
from transformers import AutoModelForCausalLM, AutoTokenizer

from continuo.configs.adapters import AdapterFiles
from continuo.configs.engine_settings import EngineSettings
from continuo.engine.checkpoint.adapter_tokenizer import adapter_tokenizers
from continuo.engine.checkpoint.description import describe
from support.checkpoints import TOOL, make_adapter
from support.engines import inline

ASK = [{"role": "user", "content": "The Fox"}]
TUNED = "{% for m in messages %}Q: {{ m.content }}{{ eos_token }}{% endfor %}A:"


def specs_for(tiny, folder, **settings):
    settings = EngineSettings(model="", **settings)
    adapter = AdapterFiles(name="tuned", folder=os.fsencode(folder), alpha=1)
    return adapter_tokenizers(settings, describe(tiny, settings), [adapter])


def test_each_name_has_its_own_template_tokenizer_and_end(tiny, tmp_path):
    bare = make_adapter(tmp_path / "bare", AutoModelForCausalLM.from_pretrained(tiny), target_modules=["q_proj"])
    whole, template = (shutil.copytree(bare, tmp_path / name) for name in ("whole", "template"))
    (template / "chat_template.jinja").write_text(TUNED)
    tokenizer = AutoTokenizer.from_pretrained(tiny, chat_template=TUNED, eos_token="<tool>", pad_token="[PAD]")
    tokenizer.backend_tokenizer.normalizer = normalizers.Lowercase()
    tokenizer.save_pretrained(whole)
    base = AutoTokenizer.from_pretrained(tiny)
    oracles = {None: base, "bare": base, "whole": AutoTokenizer.from_pretrained(whole)}
    oracles["template"] = AutoTokenizer.from_pretrained(tiny, chat_template=TUNED)
    with inline(tiny, lora_modules={"bare": str(bare), "whole": str(whole), "template": str(template)}) as engine:
        for name, oracle in oracles.items():
            params = {"lora": name, "max_tokens": 2, "allowed_token_ids": [TOOL]}
            (result,) = engine.chat(ASK, params)
            assert result.prompt_token_ids == oracle.apply_chat_template(ASK, add_generation_prompt=True).input_ids
            assert result.finish_reason == ("stop" if name == "whole" else "length")
            assert engine.tokenize(ASK, lora=name) == result.prompt_token_ids
            assert engine.generate("The Fox", params)[0].prompt_token_ids == oracle("The Fox").input_ids


def test_the_flag_beats_an_adapters_template(tiny, tmp_path):
    AutoTokenizer.from_pretrained(tiny, chat_template=TUNED).save_pretrained(tmp_path)
    assert specs_for(tiny, tmp_path)["tuned"].chat_template == TUNED
    assert specs_for(tiny, tmp_path, chat_template="{{ messages }}") == {}


def test_other_tokens_or_a_bad_template_are_refused_by_name(tiny, tmp_path):
    (tmp_path / "chat_template.jinja").write_text("{% if %}")
    with pytest.raises(ValueError, match="adapter 'tuned' cannot be used: the chat template is not valid"):
        specs_for(tiny, tmp_path)
    tokenizer = AutoTokenizer.from_pretrained(tiny)
    tokenizer.add_tokens(["quokka"])
    tokenizer.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="adapter 'tuned' cannot be used: its tokenizer has 'quokka'"):
        specs_for(tiny, tmp_path)
