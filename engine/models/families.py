"""The architectures that run. Families that differ only in a flag share the one decoder."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Family:
    architecture: str
    model_type: str
    head_norm: bool = False


FAMILIES = (
    Family("LlamaForCausalLM", "llama"),
    Family("Qwen3ForCausalLM", "qwen3", head_norm=True),
)


def family_of(config: dict[str, Any]) -> Family:
    architectures = config.get("architectures") or []
    for family in FAMILIES:
        if family.architecture in architectures or (
            not architectures and family.model_type == config.get("model_type")
        ):
            return family
    name = ", ".join(map(str, architectures)) or config.get("model_type")
    supported = ", ".join(family.architecture for family in FAMILIES)
    raise ValueError(f"the architecture {name} is not supported; these are: {supported}")
