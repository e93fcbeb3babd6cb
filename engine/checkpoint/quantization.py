"""Reads the `quantization_config` of a checkpoint that was published quantised."""

from typing import Any

from continuo.configs.model import StoredQuantization

_SUPPORTED = "AWQ (gemm), GPTQ, FP8, and compressed-tensors in FP8 or with 4-bit or 8-bit integers"


def stored_quantization(config: Any) -> StoredQuantization | None:
    if not config:
        return None
    match config:
        case {"quant_method": "awq"} if config.get("bits", 4) == 4 and _variant(config, "version", "format") in (
            "",
            "gemm",
        ):
            return StoredQuantization("awq", 4)
        case {"quant_method": "gptq", "bits": 4 | 8 as bits} if not config.get("is_marlin_format"):
            variant = _variant(config, "checkpoint_format", "format")
            is_plain = not config.get("dynamic") and config.get("pack_dtype", "int32") == "int32"
            if is_plain and variant in ("", "gptq", "gptq_v2"):
                return StoredQuantization("gptq_v2" if variant == "gptq_v2" else "gptq", bits)
        case {"quant_method": "fp8" | "fbgemm_fp8"}:
            return StoredQuantization("fp8", 8, _block(config.get("weight_block_size")))
        case {"quant_method": "compressed-tensors", "config_groups": dict(groups)} if not config.get(
            "transform_config"
        ):
            if found := _compressed([group.get("weights") or {} for group in groups.values()], config.get("format")):
                return found
    details = ("quant_method", "bits", "version", "format", "checkpoint_format")
    given = ", ".join(f"{name} {config[name]!r}" for name in details if isinstance(config, dict) and name in config)
    raise ValueError(f"checkpoints quantised with {given or config!r} are not supported; these are: {_SUPPORTED}")


def _variant(config: dict[str, Any], *names: str) -> str:
    return next((str(config[name]).lower() for name in names if config.get(name)), "")


def _block(sizes: Any) -> tuple[int, int] | None:
    return (int(sizes[0]), int(sizes[1])) if sizes else None


def _compressed(schemes: list[dict[str, Any]], form: Any) -> StoredQuantization | None:
    kinds = {(own.get("type"), own.get("num_bits"), _block(own.get("block_structure"))) for own in schemes}
    match form, list(kinds):
        case "pack-quantized", [("int", 4 | 8 as bits, None)]:
            return StoredQuantization("compressed-tensors", bits)
        case "float-quantized" | "naive-quantized" | "int-quantized", [(_, 8, block)]:
            return StoredQuantization("compressed-tensors", 8, block)
    return None
