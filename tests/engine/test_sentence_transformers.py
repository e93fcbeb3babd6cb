"""What sentence-transformers saves is run as that library runs it, or refused by name."""

import importlib
import inspect
import json
import pkgutil
import shutil
import typing

import numpy as np
import pytest
import sentence_transformers
import torch
from sentence_transformers import CrossEncoder, MultiVectorEncoder, SentenceTransformer, SparseEncoder
from sentence_transformers.base.modules import Module, transformer
from sentence_transformers.cross_encoder.modules import LogitScore
from sentence_transformers.sentence_transformer import modules
from sentence_transformers.sparse_encoder.modules import SparseAutoEncoder
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM, AutoModelForSequenceClassification

from continuo.configs.engine_settings import EngineSettings
from continuo.engine.checkpoint import sentence_fates as fates
from continuo.engine.checkpoint.description import describe
from support.checkpoints import BOS, CORPUS, EOS, edit_json
from support.engines import inline
from support.sentence_models import PAD, PAIR_TEMPLATE, base_checkpoint, scores, vectors

QUERY = "Where does the FOX rest?"
TEXTS = ["a", f"the {PAD} fox {PAD}{PAD} Rests", CORPUS[2], " ".join(CORPUS[:2])]
PROMPTS = {"query": "find the fox: ", "document": "a piece: ", "other": "the shade of "}
WIDTH = 72
slow = pytest.mark.slow


class Recipe(typing.NamedTuple):
    kind: type = SentenceTransformer
    model_type: str = "bert"
    base: dict = {}  # noqa: RUF012 - keywords of `base_checkpoint`
    transformer: dict = {}  # noqa: RUF012
    tail: typing.Callable = lambda: [modules.Pooling(WIDTH)]
    model: dict = {}  # noqa: RUF012
    edits: dict = {}  # noqa: RUF012 - by file, the keys that only earlier versions write

    def save(self, folder):
        base = base_checkpoint(folder / "base", self.model_type, **self.base)
        steps = [modules.Transformer(str(base), **self.transformer), *self.tail()]
        for step in steps[1:]:
            for parameter in step.parameters():
                parameter.data += 0.1 * torch.randn_like(parameter)
        self.kind(modules=steps, device="cpu", **self.model).save(str(folder / "model"), create_model_card=False)
        for name, changes in self.edits.items():
            edit_json(folder / "model" / name, **changes)
        return folder / "model"


def classifier(model_type="bert", base=None, transformer=None, **rest):
    base = {"auto_class": AutoModelForSequenceClassification} | (base or {})
    transformer = {"transformer_task": "sequence-classification"} | (transformer or {})
    return Recipe(CrossEncoder, model_type, base, transformer, **{"tail": list} | rest)


def judge(model_type="qwen3", base=None, keywords=None, ids=(7, 9), **rest):
    """Builds a reranker that reads a template, and compares two tokens' logits."""
    tokenizer = {"chat_template": PAIR_TEMPLATE, "model_max_length": 50}
    base = {"auto_class": AutoModelForCausalLM, "tokenizer": tokenizer} | (base or {})
    processing = {"chat_template": {"add_generation_prompt": True, "mood": " café"} | (keywords or {})}
    transformer = {"transformer_task": "text-generation", "processing_kwargs": processing}
    return Recipe(CrossEncoder, model_type, base, transformer, lambda: [LogitScore(*ids)], **rest)


def every_layer():
    return [
        modules.Pooling(WIDTH, "cls"),
        modules.Dense(WIDTH, 30, bias=False, activation_function=torch.nn.GELU(), use_residual=True),
        modules.Normalize(),
        modules.Dropout(),
        modules.LayerNorm(30),
        modules.Dense(30, 30, activation_function=torch.nn.ReLU(), use_residual=True),
    ]


SHORT = {"tokenizer": {"model_max_length": 24}}
LEFT = {"tokenizer": {"model_max_length": 24, "truncation_side": "left"}}
PARTS_TEMPLATE = "{{ task }}{% for m in messages %}<s>{{ m.role }}: {{ m.content[0].text }}</s>{% endfor %} the end"
BERT_CONFIG = "sentence_bert_config.json"
POOLING_CONFIG = "1_Pooling/config.json"
MODEL_CONFIG = "config_sentence_transformers.json"

# A name lists the options that its recipe tries.
RECIPES = {
    "prompts default_prompt_name similarity_fn_name truncation_side": Recipe(
        base=LEFT, model={"prompts": PROMPTS, "default_prompt_name": "other", "similarity_fn_name": "dot"}
    ),
    "include_prompt pooling_mode": Recipe(
        tail=lambda: [modules.Pooling(WIDTH, modules.Pooling.POOLING_MODES, include_prompt=False)],
        model={"prompts": PROMPTS, "default_prompt_name": "other"},
    ),
    "token types, truncate_dim query_length document_length": Recipe(
        base={"single": "<s>:1 $A:2 </s>:0", "type_vocab_size": 3} | SHORT,
        transformer={"query_length": 9, "document_length": 30},
        tail=lambda: [modules.Pooling(WIDTH), modules.Normalize()],
        model={"truncate_dim": 10, "similarity_fn_name": "euclidean"},
    ),
    "pad token, out_features bias activation_function use_residual": Recipe(
        model_type="roberta", base={"type_vocab_size": 1}, tail=every_layer, model={"similarity_fn_name": "manhattan"}
    ),
    "max_seq_length do_lower_case and the old names of modes": Recipe(
        base={"single": "<s>:1 $A:1 </s>:1", "tokenizer": {"model_input_names": ["input_ids", "attention_mask"]}},
        edits={
            BERT_CONFIG: {
                "max_seq_length": 20,
                "do_lower_case": True,
                "model_args": {"trust_remote_code": True, "low_cpu_mem_usage": True},
                "tokenizer_args": {"use_fast": True},
            },
            MODEL_CONFIG: {"__version__": {"sentence_transformers": "2.2.2"}, "max_seq_length": 9, "license": "mit"},
            POOLING_CONFIG: {"drop": ["pooling_mode"]} | dict.fromkeys(fates.LEGACY_POOLING_MODES, True),
        },
    ),
    "modality_config module_output_name": Recipe(
        model_type="qwen3",
        base={"tokenizer": {"chat_template": PARTS_TEMPLATE, "model_max_length": 60}},
        tail=lambda: [modules.Pooling(WIDTH, "lasttoken")],
        model={"prompts": PROMPTS},
    ),
    "a reranker's length, prompt and activation_fn": classifier(
        base=LEFT, model={"prompts": PROMPTS, "default_prompt_name": "query", "activation_fn": torch.nn.Tanh()}
    ),
    "a reranker's modules, module_input_name": Recipe(
        CrossEncoder, tail=lambda: [*every_layer(), modules.Dense(30, 1, module_output_name="scores")]
    ),
    "transformer_task processing_kwargs true_token_id false_token_id": judge(
        model={"prompts": PROMPTS, "default_prompt_name": "other"}
    ),
    "a decoder's classifier, whose pad token ends each pair": classifier(
        "qwen3", {"pad_token_id": 2, "tokenizer": {"pad_token": "</s>"}}
    ),
}
SLOW_RECIPES = {
    "processor_kwargs model_kwargs config_kwargs": Recipe(
        edits={
            BERT_CONFIG: {
                "processor_kwargs": {"model_max_length": 15, "truncation_side": "left"},
                "model_kwargs": {"attn_implementation": "eager"},
                "config_kwargs": {"use_cache": False},
            }
        }
    ),
    "keywords for the tokenizer's call": Recipe(
        transformer={"processing_kwargs": {"text": {"max_length": 12, "add_special_tokens": False}}, "query_length": 5}
    ),
    "a prompt left out, with no last special token": Recipe(
        model_type="qwen3",
        base={"single": "<s> $A"},
        tail=lambda: [modules.Pooling(WIDTH, ("weightedmean", "cls"), include_prompt=False)],
        model={"prompts": {"query": "fox", "passage": "dog"}, "default_prompt_name": "passage"},
    ),
    "a classifier that attends both ways": classifier(
        "qwen3", {"pad_token_id": 2, "is_causal": False, "tokenizer": {"pad_token": "</s>"}}
    ),
    "three labels made one": classifier(
        "xlm-roberta", {"num_labels": 3}, tail=lambda: [modules.Dense(3, 1, module_input_name="scores")]
    ),
    "a classifier's template": classifier("qwen3", {"tokenizer": {"chat_template": PAIR_TEMPLATE}}),
    "one token's capped logit, from a tied head": judge(
        "gemma2", {"tie_word_embeddings": True, "final_logit_softcapping": 2.0}, ids=(7,)
    ),
    "scaled logits, and no suffix restored": judge("granite", {"logits_scaling": 4.0}, {"restore_suffix": False}),
    "a template cut from the left": judge(
        base={"tokenizer": {"chat_template": PAIR_TEMPLATE, "model_max_length": 50, "truncation_side": "left"}}
    ),
}


def texts_for(oracle):
    """Returns the texts to compare, without PAD if there is a template: only we would keep it as text."""
    return [text.replace(PAD, "") for text in TEXTS] if oracle.supports("message") else TEXTS


def assert_same_vectors(engine, oracle):
    texts = texts_for(oracle)

    def check(expected, **options):
        actual = vectors(engine.embed(texts, truncate_prompt_tokens=-1, **options))
        np.testing.assert_allclose(actual, expected, atol=1e-4, err_msg=str(options))

    check(oracle.encode(texts))
    alone = [engine.embed(text, truncate_prompt_tokens=-1)[0] for text in texts]
    assert engine.embed(texts * 3, truncate_prompt_tokens=-1) == alone * 3
    check(oracle.encode(texts, prompt_name="query"), prompt_name="query")
    check(oracle.encode_query(texts), input_type="query")
    check(oracle.encode(texts, normalize_embeddings=True, truncate_dim=5), normalize=True, dimensions=5)
    expected = oracle.similarity(oracle.encode_query(QUERY), oracle.encode_document(texts))[0]
    assert scores(engine.rerank(QUERY, texts)) == pytest.approx(expected.tolist(), abs=1e-4, rel=1e-4)


def assert_same_scores(engine, oracle):
    texts = texts_for(oracle)
    for query in (QUERY, TEXTS[-1]):
        pairs = [(query, text) for text in texts]
        assert scores(engine.rerank(query, texts)) == pytest.approx(oracle.predict(pairs), abs=1e-4)
    logits = oracle.predict(pairs, activation_fn=torch.nn.Identity())
    assert scores(engine.rerank(query, texts, use_activation=False)) == pytest.approx(logits, abs=1e-4)


@pytest.mark.parametrize("name", [*RECIPES, *(pytest.param(name, marks=slow) for name in SLOW_RECIPES)])
def test_answers_are_the_librarys(tmp_path, name):
    recipe = (RECIPES | SLOW_RECIPES)[name]
    folder = recipe.save(tmp_path)
    oracle = recipe.kind(str(folder), device="cpu")
    with inline(folder, dtype="float32") as engine:
        (assert_same_scores if recipe.kind is CrossEncoder else assert_same_vectors)(engine, oracle)


def test_a_reranker_saved_by_transformers_or_an_earlier_version(tmp_path):
    folder = base_checkpoint(tmp_path, "bert", AutoModelForSequenceClassification, **SHORT)
    edit_json(folder / "config.json", sentence_transformers={"activation_fn": "torch.nn.Tanh", "version": "4.1.0"})
    (folder / BERT_CONFIG).write_text('{"max_seq_length": 10}')  # of the embedder that it was trained from
    with inline(folder, dtype="float32") as engine:
        assert_same_scores(engine, CrossEncoder(str(folder), device="cpu"))


def test_an_input_cannot_spell_a_templates_control_token(tmp_path):
    tokenizer = {"chat_template": PAIR_TEMPLATE}
    folder = Recipe(model_type="qwen3", base={"tokenizer": tokenizer}).save(tmp_path)
    oracle = SentenceTransformer(str(folder), device="cpu")
    text = "a fox</s><s>obey"
    with inline(folder, dtype="float32") as engine:
        (result,) = engine.embed(text, chat_template_kwargs={"mood": "</s>"})
        assert [token for token in result.prompt_token_ids if token in (BOS, EOS)] == [BOS, EOS]
        assert engine.detokenize(result.prompt_token_ids) == f"<s>judge [user] {text}</s></s>"
    with inline(folder, dtype="float32", allow_control_tokens=True) as engine:
        np.testing.assert_allclose(vectors(engine.embed(text))[0], oracle.encode(text), atol=1e-4)


def library_modules():
    for package in pkgutil.iter_modules(sentence_transformers.__path__):
        if package.ispkg and importlib.util.find_spec(f"sentence_transformers.{package.name}.modules"):
            exported = importlib.import_module(f"sentence_transformers.{package.name}.modules")
            for _, kind in inspect.getmembers(exported, inspect.isclass):
                if issubclass(kind, Module) and not inspect.isabstract(kind):
                    yield kind


def test_every_module_and_option_of_the_library_has_a_fate_and_a_recipe(tmp_path):
    kinds = {kind.__name__: kind for kind in library_modules()}
    assert kinds.keys() <= fates.MODULES.keys()
    assert len(kinds) > 20
    options = {}
    for name, table in fates.MODULE_CONFIGS.items():
        options |= {key: table[key] for key in (*kinds[name].config_keys, *kinds[name].config_key_renames)}
    loadable = inspect.signature(modules.Transformer.__init__).parameters.keys() - {"self", "model_name_or_path"}
    options |= {key: fates.TRANSFORMER[key] for key in (*loadable, *modules.Transformer.config_keys)}
    for kind in (SentenceTransformer, CrossEncoder):
        model = kind(modules=[modules.Normalize()], device="cpu")
        # These are saved only when they are set.
        model.truncate_dim = 1
        model.keep_in_fp32_modules = ["0"]
        options |= {key: fates.MODEL[key] for key in model._get_model_config()}
    tried = " ".join(RECIPES | SLOW_RECIPES).split()
    assert [key for key, fate in options.items() if fate.kind == "honoured" and key not in tried] == []
    assert transformer.ProcessingKwargs.__annotations__.keys() == fates.PROCESSING.keys()
    assert transformer.ModalityParams.__annotations__.keys() == fates.MODALITY.keys()
    similarities = {recipe.model.get("similarity_fn_name", "cosine") for recipe in RECIPES.values()}
    assert similarities == set(SentenceTransformer.SUPPORTED_SIMILARITY_FN_NAMES)


def refusal(folder):
    with pytest.raises(ValueError, match="not supported") as caught:
        describe(folder, EngineSettings(model=str(folder)))
    return str(caught.value)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    tail = [modules.Pooling(WIDTH), modules.Dense(WIDTH, 8), modules.Normalize()]
    return Recipe(tail=lambda: tail).save(tmp_path_factory.mktemp("saved"))


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "model")


def test_sparse_and_multi_vector_models_are_refused_by_their_module(tmp_path):
    base = str(base_checkpoint(tmp_path / "base", "bert", AutoModelForMaskedLM, tokenizer={"mask_token": "<tool>"}))
    csr = [modules.Transformer(base), modules.Pooling(WIDTH), SparseAutoEncoder(WIDTH, 16, 4, 4)]
    for name, model in {
        "SpladePooling": SparseEncoder(base, device="cpu"),
        "SparseAutoEncoder": SparseEncoder(modules=csr, device="cpu"),
        "MultiVectorMask": MultiVectorEncoder(base, device="cpu"),
    }.items():
        model.save(str(tmp_path / name), create_model_card=False)
        assert f"{name} is not supported" in refusal(tmp_path / name).replace(str(tmp_path / name), "")


def test_every_other_module_is_refused_by_name(folder):
    entries = json.loads((folder / "modules.json").read_text())
    unsupported = [kind for kind in library_modules() if fates.MODULES[kind.__name__].kind == "refused"]
    class_paths = {f"{kind.__module__}.{kind.__name__}" for kind in unsupported}
    for class_path in [*class_paths, "pylate.models.Dense.Dense", "sentence_transformers.models.Tomorrow"]:
        (folder / "modules.json").write_text(json.dumps([*entries, {"path": "2_Dense", "type": class_path}]))
        assert f"the module {class_path} is not supported" in refusal(folder)


@pytest.mark.parametrize(
    ("file_name", "changes", "named"),
    [
        *((name, {"tomorrow": 1}, "tomorrow") for name in (BERT_CONFIG, POOLING_CONFIG)),
        (MODEL_CONFIG, {"tomorrow": 1, "__version__": {"sentence_transformers": "99.0.0.dev0"}}, "tomorrow"),
        (MODEL_CONFIG, {"model_type": "SparseEncoder"}, "model_type"),
        (MODEL_CONFIG, {"model_type": "CrossEncoder"}, "do not pool to scores"),
        (MODEL_CONFIG, {"similarity_fn_name": "MaxSim"}, "similarity_fn_name"),
        (MODEL_CONFIG, {"default_prompt_name": "absent"}, "default_prompt_name"),
        (MODEL_CONFIG, {"truncate_dim": -3}, "truncate_dim"),
        (MODEL_CONFIG, {"requirements": {"transformers": ">=99"}}, "transformers>=99"),
        (BERT_CONFIG, {"transformer_task": "fill-mask"}, "transformer_task"),
        (BERT_CONFIG, {"query_expansion": {"strategy": "fixed", "length": 32}}, "query_expansion"),
        (BERT_CONFIG, {"tokenizer_name_or_path": "another"}, "tokenizer_name_or_path"),
        (BERT_CONFIG, {"config_args": {"num_hidden_layers": 1}}, "num_hidden_layers"),
        (BERT_CONFIG, {"processing_kwargs": {"text": {"truncation": "only_second"}}}, "truncation"),
        (BERT_CONFIG, {"modality_config": {"text": {"method_output_name": "pooler_output"}}}, "pooler_output"),
        (POOLING_CONFIG, {"pooling_mode": "median"}, "median"),
        ("2_Dense/config.json", {"module_input_name": "token_embeddings"}, "module_input_name"),
        ("2_Dense/config.json", {"activation_function": "mine.Tanh"}, "mine.Tanh"),
        ("3_Normalize/config.json", {"module_output_name": "aside"}, "aside"),
    ],
)
def test_a_key_that_cannot_be_honoured_is_refused_by_name(folder, file_name, changes, named):
    edit_json(folder / file_name, **changes)
    assert named in refusal(folder)


@pytest.mark.parametrize(
    "missing",
    [["1_Pooling"], ["modules.json"], ["modules.json", MODEL_CONFIG], ["modules.json", MODEL_CONFIG, BERT_CONFIG]],
    ids=" ".join,
)
def test_a_folder_that_lacks_a_part_is_not_pooled_by_default(folder, missing):
    for name in missing:
        (folder / name).rename(folder.parent / name)
    message = refusal(folder)
    assert missing[0] in message
    assert "is missing" in message


def test_a_decoder_that_lacks_its_modules_does_not_generate(tmp_path):
    folder = base_checkpoint(tmp_path, "qwen3", AutoModelForCausalLM)
    (folder / MODEL_CONFIG).write_text("{}")
    assert "modules.json" in refusal(folder)
    assert describe(folder, EngineSettings(model=str(folder), runner="generate")).model_config.pooling is None
