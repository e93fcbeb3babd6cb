"""What building a prompt depends on, besides the model and the request."""

from typing import NamedTuple, Protocol

from continuo.managers.chat.marks import Marks


class Timestamp(Protocol):
    """A fixed local time, such as a `datetime`. Templates print it through `strftime_now`."""

    def strftime(self, pattern: str, /) -> str: ...


class PromptOptions(NamedTuple):
    marks: Marks
    started: Timestamp  # for renderings that belong to no request, such as probes of a template
    tool_parser: str = "auto"
    reasoning_parser: str = "auto"
    allow_control_tokens: bool = False
