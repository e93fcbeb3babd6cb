"""Fetches the files in use from the Hugging Face Hub. When it cannot, the newest whole cached revision serves."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from continuo.configs.errors import BadInputError
from continuo.engine.checkpoint.hub_cache import DEFAULT_REVISION, RepoCache, is_commit
from continuo.engine.checkpoint.listing import Found, NamesListing, Selection
from continuo.engine.threads import IMPORT_LOCK, map_on_threads

logger = logging.getLogger(__name__)

# Seconds for an answer, with a whole revision in the cache and without. HF_HUB_ETAG_TIMEOUT can shorten either.
_TIMEOUT_WITH_CACHE_S, _TIMEOUT_S = 10, 30
_DOWNLOADS_AT_ONCE = 8


class _HubError(Exception):
    def __init__(self, cause: Exception) -> None:
        super().__init__(f"{type(cause).__name__}: {cause}")
        self.is_wrong_revision = isinstance(cause, _client().errors.RevisionNotFoundError)


def snapshot(repo: str, revision: str | None, selection: Selection, vet: Callable[[Path], object]) -> Found:
    """`vet` sees the description before any weights are downloaded, and may refuse the model."""
    revision = revision or DEFAULT_REVISION
    constants = _client().constants
    cache = RepoCache(Path(constants.HF_HUB_CACHE).expanduser().resolve(), repo)
    cached, fault = cache.newest_whole(revision, selection)
    try:
        return _Download(cache, revision, has_fallback=bool(cached)).run(selection, vet)
    except _HubError as error:
        if not cached or error.is_wrong_revision:
            also = "" if error.is_wrong_revision else f", and {fault}"
            raise BadInputError(
                f"{repo} is not a folder{also}. It could not be fetched from the Hub: {error}"
            ) from error
        level = logging.INFO if constants.HF_HUB_OFFLINE else logging.WARNING
        logger.log(level, "using the cached commit %s of %s; the Hub gave %s", cached.folder.name, repo, error)
        return cached


def download_file(repo: str, commit: str, name: str) -> Path:
    """For a worker on another machine, which has a cache of its own."""
    try:
        return _download(repo, commit, name)
    except _HubError as error:
        raise BadInputError(f"{name} of {repo} could not be fetched from the Hub: {error}") from error


class _Download:
    def __init__(self, cache: RepoCache, revision: str, has_fallback: bool) -> None:
        self._cache, self._revision, self._has_fallback = cache, revision, has_fallback
        longest_s = _TIMEOUT_WITH_CACHE_S if has_fallback else _TIMEOUT_S
        self._timeout_s = min(_client().constants.HF_HUB_ETAG_TIMEOUT, longest_s)
        self._commit, self._files = self._look_up()
        self._folder = cache.snapshot(self._commit)

    def run(self, selection: Selection, vet: Callable[[Path], object]) -> Found:
        cache = self._cache
        listing = NamesListing(cache.repo, self._files, self._fetch)
        description = selection.description(listing)
        self._fetch_all(description)
        try:
            weights = selection.weights(listing)
        except ValueError:
            vet(self._folder)  # its reason comes first
            raise
        if not all((self._folder / name).is_file() for name in weights):
            vet(self._folder)
            self._fetch_all(weights)
        cache.point(self._revision, self._commit)
        return Found(self._folder, description + weights, listing, cache.repo)

    def _look_up(self) -> tuple[str, list[str]]:
        cache, revision = self._cache, self._revision
        if is_commit(revision) and (files := cache.files_of(revision)):
            return revision, files
        with _asking_the_hub():
            info = _client().HfApi().model_info(cache.repo, revision=revision, timeout=self._timeout_s)
            if not is_commit(info.sha):
                raise BadInputError(f"{info.sha!r} is no commit")
            files = sorted(file.rfilename for file in info.siblings)
        cache.remember(info.sha, files, revision)
        return info.sha, files

    def _fetch_all(self, names: list[str]) -> None:
        missing = [name for name in names if not (self._folder / name).is_file()]
        map_on_threads(self._fetch, missing, _DOWNLOADS_AT_ONCE)

    def _fetch(self, name: str) -> Path:
        repo, client = self._cache.repo, _client()
        if (path := self._folder / name).is_file():
            return path
        if name not in self._files:
            raise BadInputError(f"{repo} has no {name}")
        if self._has_fallback or is_commit(self._revision):
            # A download that gets no answer is tried again for minutes, so first see that one comes.
            with _asking_the_hub():
                url = client.hf_hub_url(repo, name, revision=self._commit)
                client.get_hf_file_metadata(url, timeout=self._timeout_s)
        return _download(repo, self._commit, name)


def _download(repo: str, commit: str, name: str) -> Path:
    client = _client()

    class SlowOnly(client.utils.tqdm):  # type: ignore[name-defined, misc]
        """No bar for a file that comes at once."""

        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"delay": 1})

    with _asking_the_hub():
        return Path(client.hf_hub_download(repo, name, revision=commit, tqdm_class=SlowOnly))


@contextlib.contextmanager
def _asking_the_hub() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the Hub client's errors share no base class with its HTTP library's
        raise _HubError(error) from error


def _client() -> Any:
    """Imported late, so that a start from a folder does not pay for it."""
    with IMPORT_LOCK:
        import huggingface_hub.file_download
        import huggingface_hub.hf_api

    return huggingface_hub
