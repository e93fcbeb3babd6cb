"""The types that a family's file is written with."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from continuo.configs.errors import BadInputError
from continuo.configs.fates import Fates
from continuo.configs.pooling import Pooling
from continuo.engine.models.families.names import WeightNames

Fields = dict[str, Any]  # keyword arguments of `ModelConfig`


class NoFastPathError(BadInputError):
    """The fast path cannot run this config. transformers may still be able to."""


@dataclass(frozen=True)
class Family:
    """A text model on the fast path.

    Its functions take a `FamilyConfig`, from checkpoint/config_check.py, which has only the honoured keys.
    """

    class_prefix: str  # of the class names in config.json's `architectures`
    keys: Fates  # for every key that transformers has for this config
    fields: Callable[[Any], Fields]  # gives the layers, and the other fields that are not common to all families
    weight_names: WeightNames
    has_partial_rope: bool = False  # transformers applies partial_rotary_factor to it
    rope_keys: Fates | None = None  # for the keys inside `rope_parameters` that only this family reads
    classifier: Callable[[Any], Pooling] | None = None  # an encoder's head for sequence classification

    @property
    def is_encoder(self) -> bool:
        return self.classifier is not None


@dataclass(frozen=True)
class Wrapper:
    """A multimodal model whose `text_config` belongs to a `Family`."""

    keys: Fates
    has_plain_head: bool = True  # it does not scale or cap logits, whatever its text model's config says
