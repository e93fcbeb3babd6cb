"""Reads the `quantization_config` of a checkpoint that was published quantised."""

from typing import Any, Literal

from continuo.configs.errors import BadInputError
from continuo.configs.fates import Fates, check_keys
from continuo.configs.model import StoredQuantization, WeightScheme
from continuo.engine.checkpoint import quantization_keys as keys

_SUPPORTED = "AWQ (gemm), GPTQ, FP8, and compressed-tensors in FP8 or with 4-bit or 8-bit integers"
_COMPRESSED_KINDS = (("int", 4), ("int", 8), ("float", 8))


def stored_quantization(config: Any) -> StoredQuantization | None:
    """Returns how the checkpoint is quantised, or None if it is not. Refuses a format that cannot be read."""
    if not config:
        return None
    match config:
        case {"quant_method": "awq"}:
            return _awq(config)
        case {"quant_method": "gptq"}:
            return _gptq(config)
        case {"quant_method": "fp8" | "fbgemm_fp8"}:
            _check(config, keys.FP8)
            scheme = WeightScheme(8, is_float=True, block=_block(config.get("weight_block_size")))
            return StoredQuantization("fp8", (scheme,))
        case {"quant_method": "compressed-tensors"}:
            return _compressed_tensors(config)
        case {"quant_method": method}:
            raise _unsupported(f"quant_method {method!r}")
    raise _unsupported(repr(config))


def _awq(config: dict[str, Any]) -> StoredQuantization:
    for name in ("bits", "w_bit"):
        if config.get(name, 4) != 4:
            raise _unsupported(f"AWQ of {name} {config[name]!r}")
    for name in ("version", "format", "checkpoint_format"):
        if str(config.get(name) or "gemm").lower() != "gemm":
            raise _unsupported(f"AWQ of {name} {config[name]!r}")
    if config.get("backend") == "llm-awq":
        raise _unsupported("AWQ of backend 'llm-awq'")
    _check(config, keys.AWQ)
    return StoredQuantization("awq", (WeightScheme(4),))


def _gptq(config: dict[str, Any]) -> StoredQuantization:
    bits = config.get("bits")
    if bits not in (4, 8):
        raise _unsupported(f"GPTQ of bits {bits!r}")
    variant = str(config.get("checkpoint_format") or config.get("format") or "gptq").lower()
    if variant not in ("gptq", "gptq_v2"):
        raise _unsupported(f"GPTQ of format or checkpoint_format {variant!r}")
    # A module that `dynamic` leaves out, or gives other groups, shows that in its tensors.
    if any(override.get("bits", bits) != bits for override in (config.get("dynamic") or {}).values()):
        raise _unsupported("GPTQ whose dynamic gives some modules other bits")
    _check(config, keys.GPTQ)
    return StoredQuantization("gptq_v2" if variant == "gptq_v2" else "gptq", (WeightScheme(bits),))


def _compressed_tensors(config: dict[str, Any]) -> StoredQuantization:
    _check(config, keys.COMPRESSED_TENSORS)
    sparsity = (config.get("sparsity_config") or {}).get("format", "dense")
    if sparsity != "dense":
        raise _unsupported(f"a sparsity_config of format {sparsity!r}")
    schemes = []
    for name, group in (config.get("config_groups") or {}).items():
        if not isinstance(group, dict):
            raise _unsupported(f"a preset's name, {name!r}, in place of a scheme in config_groups")
        _check(group, keys.SCHEME)
        if group.get("weights"):
            schemes.append(_scheme(group["weights"], group.get("targets") or ["Linear"]))
    return StoredQuantization("compressed-tensors", tuple(schemes), tuple(config.get("ignore") or ()), _status(config))


def _scheme(weights: dict[str, Any], targets: list[str]) -> WeightScheme:
    kind = weights.get("type", "int")
    bits = weights.get("num_bits", 8)
    if (kind, bits) not in _COMPRESSED_KINDS:
        raise _unsupported(f"weights of type {kind!r} and num_bits {bits!r}")
    _check(weights, keys.SCHEME_WEIGHTS)
    return WeightScheme(bits, kind == "float", _block(weights.get("block_structure")), tuple(targets))


def _status(config: dict[str, Any]) -> Literal["uncompressed", "compressed", "decompressed"]:
    status = config.get("quantization_status")
    if status == "decompressed" or (status == "compressed" and config.get("format") == "dense"):
        return "decompressed"
    return "compressed" if status == "compressed" else "uncompressed"


def _block(sizes: Any) -> tuple[int, int] | None:
    if not sizes:
        return None
    outputs, inputs = sizes.split("x") if isinstance(sizes, str) else sizes
    return int(outputs), int(inputs)


def _check(values: dict[str, Any], fates: Fates) -> None:
    check_keys(values, fates, "config.json's quantization_config", keys.UNLISTED)


def _unsupported(what: str) -> BadInputError:
    return BadInputError(f"checkpoints quantised with {what} are not supported; these are: {_SUPPORTED}")
