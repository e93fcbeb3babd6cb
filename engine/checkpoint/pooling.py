"""Works out how a checkpoint pools: from sentence-transformers' files, or from its classification head."""

from pathlib import Path
from typing import Any, get_args

from msgspec.structs import replace
from tokenizers import Tokenizer, normalizers

from continuo.configs.errors import BadInputError
from continuo.configs.fates import check_keys, refused
from continuo.configs.model import ModelConfig, ModelDescription
from continuo.configs.pooling import Pooling, Reading, Side, Similarity, Templating
from continuo.engine.checkpoint import sentence_fates
from continuo.engine.checkpoint.pooling_modules import ModuleChain, classifier_head, function_named, positive_int
from continuo.engine.checkpoint.sentence_files import (
    MODEL_FILE,
    MODULES_FILE,
    Json,
    Module,
    find_sentence_file,
    read_modules,
    read_sentence_config,
    saved_model_type,
)

_HEADLESS_SUFFIXES = ("Model", "ForMaskedLM", "ForPreTraining")


def has_pooling_files(folder: Path) -> bool:
    return find_sentence_file(folder) is not None


def read_pooling(folder: Path, config: Any, model_config: ModelConfig, generates: bool) -> Pooling:
    """Returns how a model pools. `generates` says that it has an LM head."""
    architecture = (config.architectures or ["Model"])[0]
    if architecture.endswith("ForSequenceClassification"):
        # CrossEncoder ignores the files that a reranker has kept from the embedder it was trained from.
        if saved_model_type(folder) == "SentenceTransformer":
            reading = Reading(templating=Templating(is_optional=True))
            return _as_scorer(replace(classifier_head(config, model_config), reading=reading), config, {})
    elif not (generates or architecture.endswith(_HEADLESS_SUFFIXES)):
        raise BadInputError("its head is not one for generating, embedding, reranking or classifying whole texts")
    elif not has_pooling_files(folder):
        return Pooling(methods=("lasttoken" if model_config.is_causal else "mean",), normalizes=True)
    return _from_modules(folder, config, model_config)


def with_pooling_tokenizer(model: ModelDescription, tokenizer: Any) -> ModelDescription:
    """Adds what transformers' tokenizer does to the input of a model that pools. `tokenizer` may be None."""
    pooling = model.model_config.pooling
    spec = model.tokenizer
    if pooling is None or spec is None:
        return model
    reading = replace(
        pooling.reading,
        truncation_side=pooling.reading.truncation_side or tokenizer.truncation_side,
        has_token_types="token_type_ids" in tokenizer.model_input_names,
        special_token_ids=tuple(tokenizer.all_special_ids),
    )
    length = pooling.trained_length or positive_int(vars(tokenizer), "model_max_length", "tokenizer_config.json")
    longest = max(reading.lengths.values(), default=0)
    if length and longest > length:
        # The context must hold the longest task's input, and every other input keeps the usual limit.
        reading = replace(reading, lengths=dict.fromkeys(("", "query", "document"), length) | reading.lengths)
        length = longest
    if reading.has_token_types and model.model_config.family == "gpt2":
        raise BadInputError("token_type_ids in the tokenizer's model_input_names are not supported for GPT-2")
    pooling = replace(pooling, reading=reading, trained_length=length)
    if reading.lowercases:
        spec = replace(spec, serialized=_lowercasing(spec.serialized))
    return replace(model, model_config=replace(model.model_config, pooling=pooling), tokenizer=spec)


def _from_modules(folder: Path, config: Any, model_config: ModelConfig) -> Pooling:
    transformer, *others = read_modules(folder)
    sentence_config = read_sentence_config(folder)
    chain = ModuleChain(transformer, config, model_config)
    for module in others:
        chain.add(module)
    is_reranker = sentence_config.get("model_type") == "CrossEncoder"
    wanted = "scores" if is_reranker else "sentence_embedding"
    if chain.output_name != wanted or not chain.pooling.methods:
        raise BadInputError(f"the modules in {MODULES_FILE} end in {chain.output_name}, and do not pool to {wanted}")
    reading = _reading(transformer, sentence_config)
    pooling = replace(chain.pooling, reading=reading, trained_length=_trained_length(transformer))
    return _as_scorer(pooling, config, sentence_config) if is_reranker else _as_embedder(pooling, sentence_config)


def _as_embedder(pooling: Pooling, sentence_config: Json) -> Pooling:
    similarity = sentence_config.get("similarity_fn_name")
    if str(similarity).lower() == "maxsim":
        raise BadInputError(f"in {MODEL_FILE}, the similarity_fn_name {similarity} needs a vector for each token")
    if similarity in get_args(Similarity):  # sentence-transformers takes any other name for cosine
        pooling = replace(pooling, similarity=similarity)
    if pooling.projections and pooling.projections[-1].kind == "normalize":
        # A request can turn this off, or cut the vector first.
        pooling = replace(pooling, projections=pooling.projections[:-1], normalizes=True)
    return replace(pooling, truncate_dim=positive_int(sentence_config, "truncate_dim", MODEL_FILE))


def _as_scorer(pooling: Pooling, config: Any, sentence_config: Json) -> Pooling:
    """Adds the labels of a reranker or a classifier, and the activations of `rerank` and `classify`."""
    if not pooling.projections:
        raise BadInputError("no layer turns its pooled vector into scores")
    labels = tuple(
        str(config.id2label.get(index, f"LABEL_{index}")) for index in range(pooling.projections[-1].outputs)
    )
    pooling = replace(pooling, labels=labels, label_activation=_label_activation(config, len(labels)))
    if not pooling.scores_pairs:
        return pooling
    legacy = getattr(config, "sentence_transformers", None) or {}
    check_keys(legacy, sentence_fates.LEGACY_CROSS_ENCODER, "sentence_transformers of config.json", refused())
    class_path = (
        sentence_config.get("activation_fn")
        or legacy.get("activation_fn")
        or getattr(config, "sbert_ce_default_activation_function", None)
        or "torch.nn.Sigmoid"
    )
    activation = function_named(class_path, "the activation_fn", ("Identity", "Tanh", "Sigmoid"))
    return replace(pooling, score_activation=activation)


def _label_activation(config: Any, num_labels: int) -> str:
    """Returns what transformers' text-classification pipeline applies to the logits."""
    if config.problem_type == "regression":
        return "identity"
    return "sigmoid" if config.problem_type == "multi_label_classification" or num_labels == 1 else "softmax"


def _reading(transformer: Module, sentence_config: Json) -> Reading:
    config = transformer.config
    where = transformer.file_name
    prompts = {name: text or "" for name, text in sentence_config.get("prompts", {}).items()}
    if not all(isinstance(text, str) for text in prompts.values()):
        raise BadInputError(f"in {MODEL_FILE}, prompts must be texts")
    if sentence_config.get("model_type") != "CrossEncoder":
        prompts = {"query": "", "document": ""} | prompts
    default_name = sentence_config.get("default_prompt_name")
    if default_name is not None and default_name not in prompts:
        raise BadInputError(f"in {MODEL_FILE}, the default_prompt_name {default_name!r} is not among the prompts")
    side = config["processor_kwargs"].get("truncation_side")
    if side not in (None, *get_args(Side)):
        raise BadInputError(f"in {where}, truncation_side must be left or right, not {side!r}")
    processing = _text_processing(transformer)
    lengths = {task: positive_int(config, f"{task}_length", where) for task in ("query", "document")}
    return Reading(
        prompts=prompts,
        default_prompt=prompts.get(default_name, ""),
        templating=_templating(transformer),
        lowercases=bool(config.get("do_lower_case")),
        adds_special_tokens=bool(processing.get("add_special_tokens", True)),
        truncation_side=side,
        lengths={task: length for task, length in lengths.items() if length and "max_length" not in processing},
    )


def _templating(transformer: Module) -> Templating | None:
    modality = transformer.config.get("modality_config", {}).get("message")
    if modality is None:
        return None
    keywords = transformer.config["processing_kwargs"]["chat_template"]
    return Templating(
        content_format=modality.get("format") or "auto",
        variables={name: value for name, value in keywords.items() if name not in sentence_fates.TEMPLATE_PROCESSING},
        restores_suffix=bool(keywords.get("restore_suffix", True)),
    )


def _text_processing(transformer: Module) -> Json:
    """Returns the keywords that sentence-transformers calls the tokenizer with."""
    groups = transformer.config["processing_kwargs"]
    if _templating(transformer):
        return dict(groups["common"] | groups["text"] | groups["chat_template"])
    return dict(groups["text"] | groups["common"])


def _trained_length(transformer: Module) -> int | None:
    config = transformer.config
    where = transformer.file_name
    return (
        positive_int(_text_processing(transformer), "max_length", where)
        or positive_int(config["processor_kwargs"], "model_max_length", where)
        or positive_int(config, "max_seq_length", where)
    )


def _lowercasing(serialized: str) -> str:
    """Adds lowercasing to a serialised tokenizer. It goes in the normaliser, which leaves special tokens alone."""
    tokenizer = Tokenizer.from_str(serialized)
    normalizer: Any = tokenizer.normalizer
    is_sequence = isinstance(normalizer, normalizers.Sequence)
    steps = [step for step in (normalizer if is_sequence else [normalizer]) if step is not None]
    if not any(isinstance(step, normalizers.Lowercase) for step in steps):
        tokenizer.normalizer = normalizers.Sequence([normalizers.Lowercase(), *steps])
    return str(tokenizer.to_str())
