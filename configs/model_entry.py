"""One model in a server's list of models."""

from typing import Annotated, Any

import msgspec

ENGINE_CATEGORIES = ("llm", "embedding")
AUTO_CATEGORY = ""  # of a model that the flags name: its checkpoint decides between those two

_Workers = Annotated[int, msgspec.Meta(ge=1, le=256)]


class StageEntry(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    workers: _Workers | None = None
    parameters: dict[str, Any] = {}  # these override the model's


class ModelEntry(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    name: Annotated[str, msgspec.Meta(min_length=1, max_length=256)]
    category: str
    plugin: str | None = None
    plugin_class: str | None = None
    parameters: dict[str, Any] = {}
    default: bool = False
    lazy: bool = False
    workers: _Workers = 1
    stages: dict[str, StageEntry] = {}
    load_timeout: Annotated[float, msgspec.Meta(gt=0)] = 3600.0  # for a plugin's first load, with any download
    step_timeout: Annotated[float, msgspec.Meta(gt=0)] = 600.0  # seconds between two of a call's replies

    @property
    def is_engine(self) -> bool:
        """Whether the engine runs this model, and not a plugin."""
        names_plugin = self.plugin_class or self.plugin not in (None, "", "continuo")
        return self.category in (AUTO_CATEGORY, *ENGINE_CATEGORIES) and not names_plugin
