"""Finds and pins the model, the draft model and the adapters that an engine's settings name."""

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import NamedTuple

from continuo.configs.derived import adapter_paths
from continuo.configs.engine_settings import EngineSettings
from continuo.configs.pins import PinnedFolder
from continuo.engine.checkpoint.description import given_template
from continuo.engine.checkpoint.listing import Check, Listing, Selection
from continuo.engine.checkpoint.locate import accept_any, as_folder, locate
from continuo.engine.checkpoint.selection import adapter_selection, model_selection
from continuo.engine.pinning.digests import digest_of_files
from continuo.engine.pinning.pins import Pins


class Source(NamedTuple):
    pinned: PinnedFolder
    listing: Listing


class Sources:
    """Pins each part once, on first use. Its methods block, and are thread-safe."""

    def __init__(self, settings: EngineSettings) -> None:
        self._settings = settings
        self._pins = Pins()
        self._sources: dict[str, Source] = {}
        self._lock = threading.RLock()
        self.template = functools.cache(given_template)

    def model(self, check: Check = accept_any) -> Source:
        settings = self._settings
        selection = model_selection(
            with_tokenizer=not settings.skip_tokenizer_init,
            with_code=settings.trust_remote_code,
            with_weights=self._has_weights,
        )
        return self._source("model", settings.model, settings.revision, selection, check)

    def draft(self, check: Check = accept_any) -> Source:
        config = self._settings.speculative_config
        assert config
        assert config.model
        selection = model_selection(with_tokenizer=False, with_weights=self._has_weights)
        return self._source("draft", config.model, config.revision, selection, check)

    def adapter(self, name: str) -> Source:
        path = adapter_paths(self._settings)[name]
        return self._source(f"adapter {name}", path, None, adapter_selection(), accept_any)

    def pin_local(self) -> None:
        """Pins the parts in local folders, for an engine that loads later. That load reports any errors."""
        settings = self._settings
        config = settings.speculative_config
        steps: list[tuple[str, Callable[[], object]]] = [(settings.model, self.model)]
        steps += [(path, functools.partial(self.adapter, name)) for name, path in adapter_paths(settings).items()]
        if config and config.model:
            steps.append((config.model, self.draft))
        with self._lock:
            with contextlib.suppress(ValueError):
                self.template(settings.chat_template)
            for path, pin in steps:
                with contextlib.suppress(ValueError, OSError):
                    if as_folder(path):
                        pin()

    def digests(self) -> dict[str, str]:
        """Returns a digest of each part's contents. A draft model changes no answer, so it has none."""
        model = self.model().pinned
        digests = {
            "weights": digest_of_files(file for file in model.files if file.is_weights),
            "config and tokenizer": digest_of_files(model.without_weights().files),
        }
        for name in adapter_paths(self._settings):
            digests[f"adapter {name}"] = digest_of_files(self.adapter(name).pinned.files)
        return digests

    def close(self) -> None:
        self._pins.close()

    @property
    def _has_weights(self) -> bool:
        return self._settings.load_format != "dummy"

    def _source(self, part: str, model: str, revision: str | None, selection: Selection, check: Check) -> Source:
        with self._lock:
            if part not in self._sources:
                found = locate(model, revision, selection, check)
                pinned = self._pins.pin(found.folder, found.names, repo=found.repo, is_adapter="adapter" in part)
                self._sources[part] = Source(pinned, found.listing)
            return self._sources[part]
