"""Turns a checkpoint's sentence-transformers modules, or its classification head, into a `Pooling`."""

from typing import Any, get_args

from msgspec.structs import replace

from continuo.configs.errors import BadInputError
from continuo.configs.model import ModelConfig
from continuo.configs.pooling import Method, Pooling, Projection
from continuo.engine.checkpoint.sentence_fates import LEGACY_POOLING_MODES
from continuo.engine.checkpoint.sentence_files import MODULES_FILE, Module
from continuo.engine.models.families import FAMILIES

_FUNCTIONS = ("Identity", "Tanh", "Sigmoid", "ReLU", "GELU", "SiLU")
# For each task, the output of transformers' model, and the name that it has among the modules.
_TASKS = {
    "feature-extraction": ("last_hidden_state", "token_embeddings"),
    "sequence-classification": ("logits", "scores"),
    "text-generation": ("logits", "causal_logits"),
}
_VECTOR = "sentence_embedding"


def function_named(class_path: Any, where: str, allowed: tuple[str, ...] = _FUNCTIONS) -> Any:
    """Returns our name for the activation that a class path such as torch.nn.Tanh names."""
    package, _, name = str(class_path).rpartition(".")
    if not package.startswith("torch.") or name not in allowed:
        raise BadInputError(f"{where} is {class_path}, which is not supported; torch's {', '.join(allowed)} are")
    return name.lower()


def positive_int(values: dict[str, Any], name: str, where: str) -> int | None:
    """Returns an optional key that must be a positive integer. Huge ones, which mean no limit, become 2**31."""
    value = values.get(name)
    if value is None:
        return None
    if not (type(value) in (int, float) and value >= 1 and value % 1 == 0):
        raise BadInputError(f"in {where}, {name} must be a positive integer, not {value!r}")
    return min(int(value), 2**31)


def classifier_head(config: Any, model_config: ModelConfig) -> Pooling:
    """Returns the pooling of transformers' ForSequenceClassification class for this model."""
    classifier = FAMILIES[model_config.family].classifier if model_config.family else None
    if classifier:
        return classifier(config)
    # Where later tokens change earlier ones, padding cannot be cut off, so the request points at its token.
    method: Method = "lasttoken" if model_config.is_causal else "cls"
    pad_id = getattr(config.get_text_config(), "pad_token_id", None)
    projection = Projection("score", config.num_labels, has_bias=False)
    return Pooling(methods=(method,), projections=(projection,), trailing_pad_id=pad_id)


class ModuleChain:
    """Builds a `Pooling` module by module. Each module must read what the one before it wrote."""

    def __init__(self, transformer: Module, config: Any, model_config: ModelConfig) -> None:
        task, self.output_name = _task_and_output(transformer)
        self._model_config = model_config
        self._source = _TASKS[task][1]
        self.pooling = classifier_head(config, model_config) if self._source == "scores" else Pooling(methods=())

    @property
    def width(self) -> int:
        projections = self.pooling.projections
        return projections[-1].outputs if projections else self._model_config.hidden_size * len(self.pooling.methods)

    def add(self, module: Module) -> None:
        if module.kind == "Pooling":
            self._add_pooling(module)
        elif module.kind == "LogitScore":
            self._add_logit_score(module)
        elif module.kind != "Dropout":
            self._add_layer(module)

    def _add_pooling(self, module: Module) -> None:
        self._check_input(module, "token_embeddings", self._source == "token_embeddings" and not self.pooling.methods)
        config = module.config
        legacy = [method for name, method in LEGACY_POOLING_MODES.items() if config.get(name)]
        mode = config.get("pooling_mode") or legacy or "mean"
        methods: Any = (mode,) if isinstance(mode, str) else tuple(mode)
        for method in methods:
            if method not in get_args(Method):
                raise BadInputError(f"in {module.file_name}, the pooling_mode {method} is not supported")
        self.pooling = Pooling(methods=methods, includes_prompt=bool(config.get("include_prompt", True)))
        self.output_name = _VECTOR

    def _add_logit_score(self, module: Module) -> None:
        name = module.config.get("module_input_name", "causal_logits")
        self._check_input(module, name, self._source == "causal_logits" and not self.pooling.methods)
        if not self._model_config.family or FAMILIES[self._model_config.family].is_encoder:
            raise BadInputError("the module LogitScore needs a decoder that runs on the fast path")
        ids = [module.config.get("true_token_id")]
        if "false_token_id" in module.config:
            ids.append(module.config["false_token_id"])
        token_ids = tuple(token for token in ids if type(token) is int and 0 <= token < self._model_config.vocab_size)
        if len(token_ids) < len(ids):
            raise BadInputError(f"in {module.file_name}, true_token_id and false_token_id must be in the vocabulary")
        projection = Projection("lm_head", 1, kind="logit_score", token_ids=token_ids)
        self.pooling = Pooling(methods=("lasttoken",), projections=(projection,))
        self.output_name = "scores"

    def _add_layer(self, module: Module) -> None:
        config = module.config
        self._check_input(module, config.get("module_input_name", _VECTOR), bool(self.pooling.methods))
        if module.kind == "Normalize":
            projection = Projection("", self.width, kind="normalize")
        elif module.kind == "LayerNorm":
            projection = Projection("norm", self.width, folder=module.path, kind="layer_norm")
        else:
            projection = _dense(module)
        self.pooling = replace(self.pooling, projections=(*self.pooling.projections, projection))
        self.output_name = config.get("module_output_name", self.output_name)

    def _check_input(self, module: Module, input_name: str, can_run: bool) -> None:
        if input_name != self.output_name or not can_run:
            raise BadInputError(
                f"in {MODULES_FILE}, the module {module.kind} with the module_input_name {input_name} "
                f"is not supported after one that gives {self.output_name}"
            )


def _task_and_output(transformer: Module) -> tuple[str, str]:
    config = transformer.config
    where = transformer.file_name
    task = config.get("transformer_task", "feature-extraction")
    if task not in _TASKS:
        raise BadInputError(f"in {where}, the transformer_task {task} is not supported; these are: {', '.join(_TASKS)}")
    field, output_name = _TASKS[task]
    if "modality_config" not in config:
        return task, output_name
    modality = config["modality_config"].get("message") or config["modality_config"].get("text")
    if not modality:
        raise BadInputError(f"in {where}, modality_config does not take text")
    method_output = modality.get("method_output_name")
    if method_output not in (field, [field]):
        raise BadInputError(f"in {where}, the method_output_name {method_output} is not supported; {field} is")
    return task, config.get("module_output_name", output_name)


def _dense(module: Module) -> Projection:
    config = module.config
    where = module.file_name
    outputs = positive_int(config, "out_features", where)
    if outputs is None:
        raise BadInputError(f"{where} lacks out_features")
    function = function_named(config.get("activation_function", "torch.nn.Tanh"), f"activation_function in {where}")
    has_bias = bool(config.get("bias", True))
    return Projection("linear", outputs, has_bias, function, module.path, has_residual=bool(config.get("use_residual")))
