"""Each field of the embeddings and rerank routes changes the answer, is listed as having no effect, or gets a 400."""

import asyncio
import contextlib
import dataclasses

import httpx
import numpy as np
import pytest
from openai.types import EmbeddingCreateParams
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.cross_encoder.modules import LogitScore
from sentence_transformers.sentence_transformer import modules
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification

from continuo import AsyncEngine, SamplingParams
from continuo.configs.errors import InvalidRequestError
from continuo.configs.hosting import Hosting
from continuo.configs.model_entry import ModelEntry
from continuo.entrypoints.hosting.catalog import Catalog
from continuo.entrypoints.hosting.engine_model import EngineModel
from continuo.entrypoints.protocols.bodies import field_fates, parse_body
from continuo.entrypoints.protocols.pooling_bodies import EmbeddingsBody, PluginEmbeddingsBody, RerankBody
from support.checkpoints import CORPUS, EOS, make_adapter
from support.sentence_models import PAIR_TEMPLATE, base_checkpoint
from support.servers import serving

# vLLM 0.36, SGLang 1.0, Cohere's SDK 7.4 and Jina's API are not installed, so their names are listed.
VLLM = """model user truncate_prompt_tokens padding truncation_side request_id priority cache_salt media_io_kwargs
    mm_processor_kwargs add_special_tokens chat_template_kwargs use_activation normalize"""
VLLM_EMBEDDINGS = """input messages encoding_format dimensions embed_dtype endianness add_generation_prompt
    continue_final_message chat_template"""
VLLM_RERANK = "query documents top_n return_documents max_tokens_per_query max_tokens_per_doc instruction"
SGLANG_EMBEDDINGS = "rid lora_path embed_override_token_id embed_overrides"
SGLANG_RERANK = "instruct"
COHERE_AND_JINA = "rank_fields max_chunks_per_doc relevant_spans return_embeddings"
SAMPLING = [field.name for field in dataclasses.fields(SamplingParams)]

LONG = " ".join(CORPUS[:2] * 4)
EMBED = {"input": LONG, "truncate_prompt_tokens": 30}
RERANK = {"query": "where does the fox rest?", "documents": [CORPUS[0], LONG]}
SHARED_CHANGES = {
    "truncate_prompt_tokens": 25,
    "truncation_side": "left",
    "prompt_name": "query",
    "use_activation": False,
}
EMBED_CHANGES = SHARED_CHANGES | {
    "input": [{"text": "a"}],
    "encoding_format": "base64",
    "dimensions": 5,
    "normalize": False,
    "add_special_tokens": False,
    "input_type": "search_query",
    "model": "tuned",
    "lora": "tuned",
    "lora_path": "tuned",
}
RERANK_CHANGES = SHARED_CHANGES | {
    "query": "a",
    "documents": "one text",
    "top_n": 1,
    "top_k": 1,
    "return_documents": False,
    "max_tokens_per_query": 2,
    "max_tokens_per_doc": 2,
    "instruction": "be kind",
    "instruct": "be kind",
    "chat_template_kwargs": {"mood": " dark"},
}
# These are read, and with this model or this value the 400 shows it.
READ = {"priority": "high", "cache_salt": 1, "extra_key": 1, "stream": True}
SPELLINGS = {"extra_key": "cache_salt", "lora_path": "lora"}
EMBED_REFUSALS = READ | {"chat_template_kwargs": {"mood": "dark"}}
RERANK_REFUSALS = READ | {"add_special_tokens": True, "model": "another", "lora": "another", "lora_path": ["another"]}
RERANK_REFUSALS |= {"truncation": "sometimes"}


@contextlib.contextmanager
def client_of(folder, **settings):
    engine = AsyncEngine(folder, orchestrator="inline", dtype="float32", **settings)
    with serving(engine) as url, httpx.Client(base_url=url) as client:
        yield client
    asyncio.run(engine.close())


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("embedder")
    base = base_checkpoint(folder / "base", "bert", tokenizer={"model_max_length": 64})
    steps = [modules.Transformer(str(base)), modules.Pooling(72), modules.Normalize()]
    oracle = SentenceTransformer(modules=steps, prompts={"query": "find: "}, device="cpu")
    oracle.save(str(folder / "model"), create_model_card=False)
    adapter = make_adapter(folder / "adapter", AutoModel.from_pretrained(base))
    with client_of(folder / "model", lora_modules=[f"tuned={adapter}"]) as client:
        yield client, oracle


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reranker")
    tokenizer = {"chat_template": PAIR_TEMPLATE, "model_max_length": 100}
    base = base_checkpoint(folder / "base", "qwen3", AutoModelForCausalLM, tokenizer=tokenizer)
    steps = [modules.Transformer(str(base), transformer_task="text-generation"), LogitScore(7, 9)]
    oracle = CrossEncoder(modules=steps, prompts={"query": "find: "}, device="cpu")
    oracle.save(str(folder / "model"), create_model_card=False)
    with client_of(folder / "model") as client:
        yield client, oracle


def answer(client, path, body):
    reply = client.post(path, json=body)
    assert reply.status_code == 200, reply.text
    return reply.json().get("data") or reply.json()["results"]


def check_fields(client, path, body_type, body, names, changes, refusals):
    usual = answer(client, path, body)
    fates = field_fates(body_type)
    for name in {*names, *SAMPLING, *fates}:
        if name in changes:
            assert answer(client, path, body | {name: changes[name]}) != usual, name
        elif name not in refusals and fates[name].kind == "no effect":
            assert answer(client, path, body | {name: 3}) == usual, name
        else:
            reply = client.post(path, json=body | {name: refusals.get(name, 3)})
            assert reply.status_code == (404 if name == "model" else 400), name
            assert reply.json()["error"]["param"] == SPELLINGS.get(name, name)
            assert name in refusals or fates[name].kind == "refused", name
            for value in fates[name].unless:
                assert answer(client, path, body | {name: value}) == usual, name


def test_every_field_of_embeddings(embedder):
    names = [*EmbeddingCreateParams.__annotations__, *f"{VLLM} {VLLM_EMBEDDINGS} {SGLANG_EMBEDDINGS}".split()]
    check_fields(embedder[0], "/v1/embeddings", EmbeddingsBody, EMBED, names, EMBED_CHANGES, EMBED_REFUSALS)


def test_every_field_of_rerank(reranker):
    names = f"{VLLM} {VLLM_RERANK} {SGLANG_RERANK} {COHERE_AND_JINA}".split()
    check_fields(reranker[0], "/v2/rerank", RerankBody, RERANK, names, RERANK_CHANGES, RERANK_REFUSALS)


def test_a_plugins_embedder_refuses_what_only_the_engine_does():
    assert parse_body({"input": "a", "input_type": "query"}, PluginEmbeddingsBody)[0].input == "a"
    for name in EMBED_CHANGES.keys() - {"input", "model", "encoding_format", "dimensions", "input_type"}:
        with pytest.raises(InvalidRequestError, match=f"{name} is not supported"):
            parse_body({"input": "a", name: EMBED_CHANGES[name]}, PluginEmbeddingsBody)


def test_normalize_false_gives_the_vector_before_the_normalize_module(embedder):
    client, oracle = embedder
    (ours,) = answer(client, "/v1/embeddings", {"input": CORPUS[0], "normalize": False})
    expected = SentenceTransformer(modules=list(oracle)[:2], device="cpu").encode(CORPUS[0])
    np.testing.assert_allclose(ours["embedding"], expected, atol=1e-4)


def by_index(results):
    return [result["relevance_score"] for result in sorted(results, key=lambda result: result["index"])]


def test_a_long_document_is_cut_and_ranked(embedder, reranker):
    query, documents = RERANK.values()
    client, oracle = reranker
    expected = oracle.predict([(query, document) for document in documents], prompt="be kind")
    ours = answer(client, "/v1/rerank", RERANK | {"instruction": "be kind"})
    assert by_index(ours) == pytest.approx(expected, abs=1e-4)
    client, oracle = embedder
    expected = oracle.similarity(oracle.encode_query(query), oracle.encode_document(documents))[0]
    assert by_index(answer(client, "/v1/rerank", RERANK)) == pytest.approx(expected.tolist(), abs=1e-4)


def test_a_client_may_forbid_the_cut(reranker):
    client = reranker[0]
    short = RERANK | {"documents": ["a"]}
    assert answer(client, "/v1/rerank", short | {"truncation": False}) == answer(client, "/v1/rerank", short)
    reply = client.post("/v1/rerank", json=RERANK | {"truncation": False})
    assert reply.status_code == 400
    assert reply.json()["error"]["code"] == "context_length_exceeded"


def test_max_tokens_per_doc_ranks_each_documents_beginning(reranker):
    client, oracle = reranker
    beginning = oracle.tokenizer.decode(oracle.tokenizer.encode(LONG, add_special_tokens=False)[:5])
    (ours,) = answer(client, "/v1/rerank", {"query": "a", "documents": [LONG], "max_tokens_per_doc": 5})
    assert ours["relevance_score"] == pytest.approx(oracle.predict(("a", beginning)), abs=1e-4)
    assert ours["document"] == {"text": LONG}


@pytest.mark.parametrize(
    ("path", "body", "named"),
    [
        ("embeddings", {"input": "a", "normalize": True, "use_activation": False}, "normalize"),
        ("embeddings", {"input": "a", "prompt_name": "absent"}, "prompt_name"),
        ("embeddings", {"input": [5, EOS], "prompt_name": "query"}, "prompt_name"),
        ("embeddings", {"input": [{"text": "a", "image": "picture.png"}]}, "input"),
        ("embeddings", {"input": "a", "encoding_format": "bytes"}, "encoding_format"),
        ("rerank", {"query": "a", "documents": [{"text": "a", "image": "picture.png"}]}, "documents"),
        ("rerank", {"query": "a", "documents": ["a"], "instruction": "be kind"}, "instruction"),
        ("rerank", {"query": "a", "documents": ["a"], "max_tokens_per_doc": -1}, "max_tokens_per_doc"),
    ],
)
def test_bad_values_are_refused_by_name(embedder, path, body, named):
    reply = embedder[0].post(f"/v1/{path}", json=body)
    assert reply.status_code == 400
    assert reply.json()["error"]["param"] == named


def test_with_no_name_each_route_takes_the_model_that_it_is_made_for(tmp_path):
    heads = {"embedder": {}, "reranker": {"auto_class": AutoModelForSequenceClassification, "num_labels": 1}}
    for order in (["embedder", "reranker"], ["reranker", "embedder"]):
        entries = []
        for name in order:
            folder = tmp_path / name
            folder = folder if folder.exists() else base_checkpoint(folder, "bert", **heads[name])
            parameters = {"model": str(folder), "orchestrator": "inline"}
            entries.append(ModelEntry(name=name, category="embedding", parameters=parameters))
        with (
            contextlib.closing(Catalog(Hosting.of_entries(entries, {}), EngineModel)) as catalog,
            serving(catalog) as url,
        ):
            assert httpx.post(f"{url}/v1/rerank", json=RERANK, timeout=60).json()["model"] == "reranker"
            assert httpx.post(f"{url}/v1/embeddings", json={"input": "a"}, timeout=60).json()["model"] == "embedder"
