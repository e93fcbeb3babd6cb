"""Writes the files that say what a GGUF model does by default: how it samples, or how it pools."""

from gguf import PoolingType

from continuo.configs.errors import BadInputError
from continuo.engine.checkpoint.gguf.metadata import GGUFModel, Json, Keys

_SAMPLING = {
    "temp": ("temperature", float),
    "top_k": ("top_k", int),
    "top_p": ("top_p", float),
    "min_p": ("min_p", float),
    "penalty_repeat": ("repetition_penalty", float),
}
_WHOLE_CONTEXT = -1
_POOLING_MODES = {PoolingType.MEAN: "mean", PoolingType.CLS: "cls", PoolingType.LAST: "lasttoken"}


def sampling_defaults(model: GGUFModel) -> Json:
    """Returns the keys of a generation config that the file states."""
    keys = Keys(model.all_values, "general.sampling.")
    try:
        defaults = {name: keys.get(key, kind) for key, (name, kind) in _SAMPLING.items() if key in keys.values}
        keys.expect("mirostat", 0)
        keys.expect("xtc_probability", 0)
        if defaults.get("repetition_penalty", 1) != 1:
            keys.expect("penalty_last_n", _WHOLE_CONTEXT)
        keys.skip("mirostat_tau", "mirostat_eta", "xtc_threshold", "penalty_last_n")  # of samplers that are off
        keys.check_all_read()
    except BadInputError as error:
        raise BadInputError(
            f"{error}. To serve the model without these defaults, give --generation-config vllm"
        ) from None
    return defaults | {
        "suppress_tokens": Keys(model.all_values, "tokenizer.ggml.").get("suppress_tokens", list[int], None)
    }


def pooling_files(model: GGUFModel) -> dict[str, Json | list[Json]]:
    """Returns sentence-transformers' files for an embedding model. Its vectors are normalised, as in llama.cpp."""
    model.expect("pooling_type", PoolingType.NONE, *_POOLING_MODES)
    mode = _POOLING_MODES.get(model.get("pooling_type", int, PoolingType.NONE))
    if not mode:
        return {}
    paths = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
    return {
        "modules.json": [
            {"path": path, "type": f"sentence_transformers.models.{kind}"} for kind, path in paths.items()
        ],
        "1_Pooling/config.json": {"word_embedding_dimension": model.size("embedding_length"), "pooling_mode": mode},
    }
