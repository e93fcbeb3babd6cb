"""Which workers there are. They can be added and drained while the engine serves."""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import Future, InvalidStateError

from continuo.configs.derived import Stage, stage_sizes
from continuo.configs.model_files import ModelFiles
from continuo.configs.settings import EngineSettings
from continuo.engine.orchestrator.crew import Crew, Site
from continuo.engine.orchestrator.launching import num_ranks


class Roster:
    def __init__(self, settings: EngineSettings, site: Site) -> None:
        self._settings, self._site = settings, site
        self._numbers: defaultdict[Stage, Iterator[int]] = defaultdict(itertools.count)
        self.crews: dict[str, Crew] = {}  # always a new dict, because other threads read it
        self.joining: dict[Crew, Future[str]] = {}
        self.leaving: dict[Crew, list[Future[str]]] = {}

    @property
    def serving(self) -> list[Crew]:
        """Those that can generate now, and are staying."""
        return [own for own in self.crews.values() if own.is_ready and own.stage != "encode" and not own.is_draining]

    def files_in_use(self) -> list[ModelFiles]:
        """A worker that is loading may still need weights that the others have left behind."""
        return [own.state.files for own in self.crews.values() if own.state]

    def hire_first(self) -> None:
        sizes = stage_sizes(self._settings)
        for stage, size in sizes.items():
            for _ in range(size):
                self.hire(stage, is_sole=sizes == {"worker": 1}).spawn()

    def hire(self, stage: Stage, is_sole: bool = False) -> Crew:
        number = next(self._numbers[stage])
        crew = Crew(stage if is_sole else f"{stage}-{number}", stage, num_ranks(self._settings, stage), self._site)
        self.crews = self.crews | {crew.name: crew}
        return crew

    def has_substitute(self, crew: Crew) -> bool:
        """Whether the engine can go on without it."""
        others = [own for own in self.crews.values() if own is not crew and own not in self.joining]
        return any(own.stage != "encode" and not own.is_draining for own in others)

    def dismiss(self, crew: Crew, failure: Exception | None = None) -> None:
        self.crews = {name: own for name, own in self.crews.items() if own is not crew}
        crew.dismiss()
        if done := self.joining.pop(crew, None):
            settle(done, failure or ValueError(f"{crew.name} was drained before it had loaded"))
        for done in self.leaving.pop(crew, ()):
            settle(done, crew.name)


def settle(done: Future[str], outcome: str | Exception) -> None:
    with contextlib.suppress(InvalidStateError):  # the engine has been closed meanwhile
        done.set_exception(outcome) if isinstance(outcome, Exception) else done.set_result(outcome)
