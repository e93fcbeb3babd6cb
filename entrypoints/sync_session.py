"""The blocking API's sessions."""

from typing import Self, Unpack

from continuo.entrypoints.arguments import ChatOptions, Messages, Prompt, single_prompt
from continuo.entrypoints.base_session import BaseSession
from continuo.entrypoints.sync_stream import Stream
from continuo.managers.outputs import Result
from continuo.managers.sampling_params import Params


class Session(BaseSession):
    """A token history, which each turn adds its prompt and its output to."""

    def generate(
        self, prompt: Prompt | Messages | None = None, sampling_params: Params = None, **options: Unpack[ChatOptions]
    ) -> Result:
        """Runs one turn. The prompt is only what is new; with none, the model goes on from where it stopped."""
        return self.stream(prompt, sampling_params, **options)._results(use_tqdm=False)[0]

    def stream(
        self, prompt: Prompt | Messages | None = None, sampling_params: Params = None, **options: Unpack[ChatOptions]
    ) -> Stream:
        """Runs one turn, and yields its output as it is made. Leaving the stream cancels the turn."""
        return Stream(self._engine, [single_prompt(prompt, options)], sampling_params, self.id)

    def cancel(self) -> Result | None:
        """Stops the latest turn, if it is still running, and returns its output. Any thread may call it."""
        wait_for_output = self._sessions.cancel(self.id)
        return wait_for_output()

    def end(self) -> None:
        """Cancels any turn and closes the session. It can be repeated."""
        self._end()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._end()
