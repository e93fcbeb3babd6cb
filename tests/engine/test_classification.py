"""Classifiers, with transformers' text-classification pipeline as the oracle."""

import httpx
import pytest
from transformers import AutoModelForSequenceClassification, pipeline

from continuo import AsyncEngine
from support.checkpoints import CORPUS
from support.engines import inline
from support.sentence_models import base_checkpoint
from support.servers import serving

LABELS = {"num_labels": 3, "id2label": {0: "sad", 1: "calm", 2: "glad"}}
PAIR = {"text": "the fox rests", "text_pair": CORPUS[0]}
INPUTS = ["a", *CORPUS[:3], PAIR]


def classifier(folder, model_type, **config):
    return base_checkpoint(folder, model_type, AutoModelForSequenceClassification, **config)


def assert_matches(folder, results, **options):
    oracle = pipeline("text-classification", str(folder), device="cpu", top_k=None, **options)
    for given, result in zip(INPUTS, results, strict=True):
        (ranked,) = oracle([given])
        scores = {entry["label"]: entry["score"] for entry in ranked}
        assert result.label == ranked[0]["label"]
        assert result.probs == pytest.approx([scores[name] for name in oracle.model.config.id2label.values()], abs=1e-4)


@pytest.mark.parametrize(
    ("model_type", "config"),
    [
        ("bert", LABELS),
        ("distilbert", LABELS),
        ("roberta", LABELS | {"problem_type": "multi_label_classification"}),
        ("mpnet", {}),
        ("modernbert", LABELS | {"classifier_pooling": "mean"}),
        ("qwen3", {"problem_type": "regression"}),
        ("llama", LABELS),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_classifier_matches_the_pipeline(tmp_path, model_type, config):
    folder = classifier(tmp_path, model_type, **config)
    with inline(folder, dtype="float32") as engine:
        results = engine.classify(INPUTS)
        assert_matches(folder, results)
        assert_matches(folder, engine.classify(INPUTS, use_activation=False), function_to_apply="none")
        assert engine.classify(results[1].prompt_token_ids) == results[1:2]


def test_a_call_that_the_model_is_not_for_names_the_right_one(tmp_path, engine):
    with pytest.raises(ValueError, match="no head for sequence classification"):
        engine.classify("a")
    with inline(classifier(tmp_path, "bert", **LABELS)) as labeller:
        for call, message in [
            (lambda: labeller.embed("a"), "use classify"),
            (lambda: labeller.rerank("a", ["b"]), "has 3 labels: use classify"),
            (lambda: labeller.generate("a"), "is for classification"),
            (lambda: labeller.classify({"text": "a", "pair": "b"}), "may have text_pair"),
            (lambda: labeller.classify("the fox " * 900), "maximum context length"),
            (lambda: labeller.classify("a", dimensions=2), "unknown keyword"),
        ]:
            with pytest.raises(ValueError, match=message):
                call()


def test_over_http(tmp_path):
    folder = classifier(tmp_path, "bert", **LABELS)
    with inline(folder) as engine:
        expected = engine.classify(INPUTS)
    with serving(AsyncEngine(folder, orchestrator="inline")) as base:
        reply = httpx.post(f"{base}/classify", json={"input": INPUTS}).json()
        assert httpx.post(f"{base}/v1/classify", json={"input": PAIR}).json()["data"][0]["probs"] == expected[-1].probs
        assert httpx.post(f"{base}/classify", json={"input": []}).status_code == 400
    assert reply["data"] == [
        {"index": index, "label": result.label, "probs": result.probs, "num_classes": 3}
        for index, result in enumerate(expected)
    ]
    assert reply["usage"]["prompt_tokens"] == sum(len(result.prompt_token_ids) for result in expected)


@pytest.mark.slow
def test_a_real_classifier():
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    with inline(name, dtype="float32") as engine:
        assert_matches(name, engine.classify(INPUTS))
        assert [result.label for result in engine.classify(["A fine film.", "A dull film."])] == [
            "POSITIVE",
            "NEGATIVE",
        ]
