"""The calls that change a running engine. Each blocks until its change is made or refused."""

import contextlib
import os
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from continuo.configs.derived import Stage
from continuo.configs.errors import EngineError, InvalidRequestError
from continuo.configs.files import read_json
from continuo.configs.model_files import ModelFiles
from continuo.engine.orchestrator.base import AddWorker, Change, Command, DrainWorker
from continuo.engine.weights.staging import Staged, WeightStore
from continuo.managers.messages import WeightVersion
from continuo.managers.validation import Fields, as_list

if TYPE_CHECKING:
    from continuo.engine.client.client import EngineClient

_TAGS = {"weights": "has_weights", "kv_cache": "has_cache"}
_LONGEST_VERSION = 256


class Admin:
    def __init__(self, client: "EngineClient") -> None:
        self._client, self._store = client, WeightStore(client.settings.staging_dir)

    def remember_model(self, files: ModelFiles) -> None:
        """Keeps what a checkpoint that replaces it is compared with."""
        from continuo.engine.pinning.views import read_pinned

        assert files.pinned
        config = files.pinned.only(lambda file: file.name == b"config.json")
        self._config = read_pinned(
            lambda view: read_json(view.add(config) / "config.json"), parent=self._client.orchestrator.folder
        )
        pairs = zip(files.adapters, files.pinned_adapters, strict=True)
        self._folder_adapter = next((pinned.files for adapter, pinned in pairs if adapter.is_default), ())

    def update_from_tensors(self, named_tensors: Any, running: Any, version: Any) -> WeightVersion:
        with self.staging() as staged:
            options = update_options(running, version)
            staged.add_tensors(named_tensors)
        return self.change(staged=staged, **options)

    def update_from_disk(self, path: Any, running: Any, version: Any) -> WeightVersion:
        from continuo.engine.checkpoint.successor import locate_successor

        with self.staging() as staged:
            options, client = update_options(running, version), self._client
            if not isinstance(path, str | os.PathLike):
                raise InvalidRequestError(f"the path must be a folder or a Hub name, not {type(path).__name__}", "path")
            folder = locate_successor(os.fspath(path), self._config, client.shape, client.settings)
            staged.add_checkpoint(folder, self._folder_adapter)
        return self.change(staged=staged, **options)

    def set_awake(self, tags: Any, is_awake: bool, running: Any = "drain") -> None:
        with self._client.report_rejection():
            names = [tags] if isinstance(tags, str) else _TAGS if tags is None else as_list("tags", tags, "a list")
            if not names or not all(isinstance(name, str) and name in _TAGS for name in names):
                raise InvalidRequestError(f'tags must be "weights", "kv_cache" or both, not {tags!r:.100}', "tags")
            options = update_options(running, None) | {_TAGS[name]: is_awake for name in names}
        self.change(**options)

    def update_from_staged(self, staged: Staged, running: Any, version: Any) -> WeightVersion:
        return self.change(staged=staged, **update_options(running, version))

    def flush_cache(self) -> None:
        self.change(flushes=True)

    def add_worker(self, stage: Stage) -> str:
        return self._scale(lambda done: AddWorker(done, stage))

    def drain_worker(self, name: str) -> str:
        return self._scale(lambda done: DrainWorker(done, name))

    def change(self, **parts: Any) -> WeightVersion:
        """The parts are those of a `Change`."""
        if staged := parts.get("staged"):
            with self.staging(staged):
                staged.seal()
        version: WeightVersion = self._wait_for(lambda done: Change(done, **parts))
        return version

    @contextlib.contextmanager
    def staging(self, staged: Staged | None = None) -> Iterator[Staged]:
        """Begins an update, or adds to one. An error discards all of it."""
        self._client.check_alive()
        with self._client.report_rejection():
            try:
                staged = staged or self._store.begin()
                self._client.orchestrator.remove_if_killed(staged.folder.parent)
                yield staged
            except BaseException as error:
                if staged:
                    staged.discard()
                if isinstance(error, OSError):
                    raise EngineError(f"the update could not be staged (--staging-dir): {error}") from error
                raise

    def close(self) -> None:
        self._store.close()

    def _scale(self, command: Callable[[Future[Any]], Command]) -> str:
        if (kind := self._client.settings.orchestrator) != "processes":
            raise InvalidRequestError(f"--orchestrator {kind} has one worker, which is part of this process")
        return str(self._wait_for(command))

    def _wait_for(self, command: Callable[[Future[Any]], Command]) -> Any:
        done = self._client.outputs.new_future()
        self._client.check_alive()
        self._client.orchestrator.send(command(done))
        return done.result()


def update_options(running: Any, version: Any) -> dict[str, Any]:
    if running not in ("drain", "abort"):
        raise InvalidRequestError(f'running must be "drain" or "abort", not {running!r:.100}', "running")
    fields = Fields({"weight_version": version})
    if isinstance(version, str):
        version = fields.text("weight_version", _LONGEST_VERSION)
    elif version is not None:
        version = fields.integer("weight_version", 0, 0, 2**63 - 1)
    return {"aborts": running == "abort", "version": version}
