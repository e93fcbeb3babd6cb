"""Finds and pins the model, the draft model and the adapters that an engine's settings name."""

import contextlib
import functools
import threading
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from continuo.configs.derived import adapter_paths
from continuo.configs.engine_settings import EngineSettings
from continuo.configs.errors import BadInputError
from continuo.configs.pins import PinnedFile, PinnedFolder
from continuo.engine.checkpoint.description import given_template
from continuo.engine.checkpoint.listing import Check, FolderListing, Listing, Selection
from continuo.engine.checkpoint.locate import accept_any, as_folder, locate
from continuo.engine.checkpoint.overrides import with_config_overrides, with_files
from continuo.engine.checkpoint.selection import (
    adapter_selection,
    generation_config_selection,
    model_selection,
    tokenizer_selection,
)
from continuo.engine.pinning.digests import digest_of_files
from continuo.engine.pinning.pins import Pins
from continuo.engine.pinning.views import read_pinned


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
            with_tokenizer=not settings.skip_tokenizer_init and not self._has_other_tokenizer,
            with_code=settings.trust_remote_code,
            with_weights=self._has_weights,
        )

        def check_as_overridden(folder: Path) -> None:
            small_files = self._pins.pin(folder, selection.description(FolderListing(folder)))
            overridden = self._overridden(small_files)
            read_pinned(lambda view: check(view.add(overridden)))

        is_overridden = settings.hf_overrides or self._has_other_tokenizer or self._has_other_generation_config
        its_check = check_as_overridden if is_overridden else check
        source = self._source("model", settings.model, settings.revision, selection, its_check)
        return source._replace(pinned=self._overridden(source.pinned))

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

    @property
    def _has_other_tokenizer(self) -> bool:
        settings = self._settings
        is_other = settings.tokenizer not in (None, settings.model) or settings.tokenizer_revision is not None
        return is_other and not settings.skip_tokenizer_init

    @property
    def _has_other_generation_config(self) -> bool:
        return self._settings.generation_config not in ("auto", "vllm")

    def _overridden(self, model: PinnedFolder) -> PinnedFolder:
        """Returns the model's files with --tokenizer, --generation-config and --hf-overrides applied."""
        settings = self._settings
        if self._has_other_tokenizer:
            selection = tokenizer_selection(settings.trust_remote_code)
            path = settings.tokenizer or settings.model
            model = model.only(lambda file: file.name != b"tokenizer_config.json")  # which is selected as a config
            model = with_files(model, self._files_for("--tokenizer", path, settings.tokenizer_revision, selection))
        if self._has_other_generation_config:
            path = settings.generation_config
            if not Path(path).expanduser().is_dir():
                raise BadInputError(f"--generation-config must be auto, vllm or a folder, not {path!r}")
            model = with_files(model, self._files_for("--generation-config", path, None, generation_config_selection()))
        return with_config_overrides(model, settings.hf_overrides) if settings.hf_overrides else model

    def _files_for(self, flag: str, path: str, revision: str | None, selection: Selection) -> tuple[PinnedFile, ...]:
        try:
            return self._source(flag, path, revision, selection, accept_any).pinned.files
        except ValueError as error:
            raise BadInputError(f"{flag} cannot be used: {error}") from None

    def _source(self, part: str, model: str, revision: str | None, selection: Selection, check: Check) -> Source:
        with self._lock:
            if part not in self._sources:
                found = locate(model, revision, selection, check, self._settings.download_dir)
                pinned = self._pins.pin(found.folder, found.names, repo=found.repo, is_adapter="adapter" in part)
                self._sources[part] = Source(pinned, found.listing)
            return self._sources[part]
