"""Python work that one of the kernels' threads does during a forward pass, while the others go on with the pass."""

from collections.abc import Callable
from typing import Any, TypeVar

from continuo.kernels.cpu.interface import SideCall

T = TypeVar("T")


class SideTask:
    """Holds one piece of work at a time."""

    def __init__(self) -> None:
        self._work: Callable[[], Any] | None = None
        self._result: Any = None
        self._error: BaseException | None = None
        self.callback = SideCall(self._run)

    @property
    def is_waiting(self) -> bool:
        return self._work is not None

    def post(self, work: Callable[[], T]) -> Callable[[], T]:
        """Returns a function for the result, which does the work itself if no pass has."""
        self._work = work
        return self._take_result

    def _run(self) -> None:
        work, self._work = self._work, None
        if work is None:
            return
        try:
            self._result = work()
        except BaseException as error:  # it cannot pass through native code
            self._error = error

    def _take_result(self) -> Any:
        self._run()
        result, self._result = self._result, None
        error, self._error = self._error, None
        if error:
            raise error
        return result
