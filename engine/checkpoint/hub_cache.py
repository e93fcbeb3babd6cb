"""Reads one repository's folder in the Hub's cache, and records there which files each commit has."""

import contextlib
import re
import uuid
from pathlib import Path
from typing import Any

import msgspec

from continuo.engine.checkpoint.listing import Found, Listing, NamesListing, Selection

RECORD_FORMAT_VERSION = 1
DEFAULT_REVISION = "main"


class _Record(msgspec.Struct):
    version: int
    files: list[str]
    revisions: list[str]  # the names by which the commit has been asked for


class _Tree(msgspec.Struct):
    """What newer versions of the Hub's client store when they fetch a snapshot."""

    files: dict[str, Any]


class _UnrecordedListing(NamesListing):
    """A snapshot with no list of its commit's files. It has only what another program happened to download."""

    def __init__(self, title: str, snapshot: Path, absences: Path) -> None:
        paths = [path for path in snapshot.rglob("*") if not path.is_dir()]
        super().__init__(title, [path.relative_to(snapshot).as_posix() for path in paths], snapshot.joinpath)
        self._absences = absences

    def may_lack(self, name: str) -> bool:
        return name not in self and not (self._absences / name).exists()


def is_commit(revision: str) -> bool:
    return bool(re.fullmatch(r"[0-9a-f]{40}", revision))


class RepoCache:
    def __init__(self, cache: Path, repo: str) -> None:
        self.repo = repo
        self.folder = cache / f"models--{repo.replace('/', '--')}"

    def snapshot(self, commit: str) -> Path:
        return self.folder / "snapshots" / commit

    def files_of(self, commit: str) -> list[str] | None:
        """Returns the names of all the commit's files on the Hub, if they are known."""
        if record := self._record(commit):
            return record.files
        with contextlib.suppress(OSError, msgspec.DecodeError):
            tree = msgspec.json.decode((self.folder / "trees" / f"{commit}.json").read_bytes(), type=_Tree)
            return list(tree.files)
        return None

    def record_files(self, commit: str, files: list[str], revision: str) -> None:
        before = self._record(commit)
        revisions = sorted({revision, *(before.revisions if before else ())})
        _write(self._record_path(commit), msgspec.json.encode(_Record(RECORD_FORMAT_VERSION, files, revisions)))

    def set_ref(self, revision: str, commit: str) -> None:
        """Points a branch or tag at a commit. Other libraries follow it offline, so all its files must be cached."""
        if not is_commit(revision):
            _write(self.folder / "refs" / revision, commit.encode())

    def newest_complete(self, revision: str, selection: Selection) -> tuple[Found | None, str]:
        """Returns the newest cached commit that has all the selected files, and a message for when there is none."""
        problems: list[str] = []
        complete: list[Found] = []
        described: set[str] = set()
        for commit in self._commits_of(revision):
            snapshot = self.snapshot(commit)
            listing = self._listing(commit)
            try:
                description = selection.description(listing)
                names = description + selection.weights(listing)
            except ValueError as error:
                problems.append(str(error))
                continue
            missing = [name for name in names if not (snapshot / name).is_file()]
            if missing:
                problems.append(f"its cached copy lacks {', '.join(missing[:5])}")
                continue
            complete.append(Found(snapshot, names, listing, self.repo))
            described.update(description)
            if not isinstance(listing, _UnrecordedListing):
                break
        # A commit with no list of its files counts as half downloaded if it lacks a file that an older one has.
        sure = [found for found in complete if not any(map(found.listing.may_lack, described))]
        best = next(iter(sure or complete), None)
        problem = problems[0] if problems else "it is not in the cache"
        return best, problem

    def _listing(self, commit: str) -> Listing:
        snapshot = self.snapshot(commit)
        files = self.files_of(commit)
        if files is None:
            return _UnrecordedListing(f"the cached copy of {self.repo}", snapshot, self.folder / ".no_exist" / commit)
        return NamesListing(self.repo, files, snapshot.joinpath)

    def _commits_of(self, revision: str) -> list[str]:
        """Returns a revision's cached commits, newest first. Those of other branches and tags are left out."""
        snapshots = sorted(self.folder.glob("snapshots/*/"), key=lambda path: path.stat().st_mtime_ns, reverse=True)
        commits = [path.name for path in snapshots]
        if is_commit(revision):
            return [revision] if revision in commits else []
        folder = self.folder / "refs"
        refs = {
            path.relative_to(folder).as_posix(): path.read_text(errors="replace").strip()
            for path in folder.rglob("*")
            if path.is_file()
        }

        def belongs_to_revision(commit: str) -> bool:
            if record := self._record(commit):
                return revision in record.revisions
            return revision == DEFAULT_REVISION and commit not in refs.values()

        head = [commit for commit in commits if commit == refs.get(revision)]
        return head + [commit for commit in commits if commit not in head and belongs_to_revision(commit)]

    def _record(self, commit: str) -> _Record | None:
        with contextlib.suppress(OSError, msgspec.DecodeError):
            record = msgspec.json.decode(self._record_path(commit).read_bytes(), type=_Record)
            return record if record.version == RECORD_FORMAT_VERSION else None
        return None

    def _record_path(self, commit: str) -> Path:
        return self.folder / ".continuo" / f"{commit}.json"


def _write(path: Path, content: bytes) -> None:
    """Replaces a file atomically, unless it has this content already."""
    with contextlib.suppress(OSError):  # the cache may be read-only
        if path.is_file() and path.read_bytes() == content:
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        part = path.with_name(f".{uuid.uuid4().hex}.part")
        try:
            part.write_bytes(content)
            part.replace(path)
        finally:
            part.unlink(missing_ok=True)
