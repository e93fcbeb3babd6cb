"""Gives a request's wish for reasoning to a template, in the variables and the words that the template knows."""

from collections.abc import Collection
from typing import Any

from continuo.managers.replies.probes import QUESTION, Render

_EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")
# A variable, with its values for on and off.
_SWITCHES: tuple[tuple[str, Any, Any], ...] = (
    ("enable_thinking", True, False),
    ("thinking", True, False),
    ("thinking_mode", "enabled", "disabled"),
    ("thinking_mode", "thinking", "chat"),
    ("reasoning_effort", "high", "none"),
    ("reasoning_effort", "high", "no_think"),
    ("thinking_budget", -1, 0),
)
SWITCH_VARIABLES = frozenset(name for name, _, _ in _SWITCHES)


class ThinkingSwitch:
    def __init__(self, render: Render, template_words: Collection[str]) -> None:
        def prompt(name: str, value: Any) -> str | None:
            return render([{"role": "user", "content": QUESTION}], {"add_generation_prompt": True, name: value})

        self._on: dict[str, Any] = {"enable_thinking": True}
        self._off: dict[str, Any] = {"enable_thinking": False}
        has_switch = False
        prompt_when_off = None
        for name, on, off in _SWITCHES:
            prompts = (prompt(name, on), prompt(name, off))
            is_known = not isinstance(off, str) or off in template_words  # a template may print any word
            if is_known and None not in prompts and prompts[0] != prompts[1]:
                has_switch = True
                self._on[name] = on
                self._off[name] = off
                prompt_when_off = prompts[1] if name == "reasoning_effort" else None
                break
        self._efforts = [own for own in _EFFORTS if prompt("reasoning_effort", own) not in (None, prompt_when_off)]
        self._least_effort: str | None = None  # what "none" becomes
        if prompt("reasoning_effort", "none") is not None:
            self._least_effort = "none" if has_switch or "none" in template_words else "low"

    def variables(self, thinks: bool | None, effort: str | None) -> dict[str, Any]:
        """An effort that the template does not know becomes the nearest that it does."""
        given: dict[str, Any] = {}
        if effort in _EFFORTS and self._efforts:
            wanted = _EFFORTS.index(effort)
            effort = min(reversed(self._efforts), key=lambda own: abs(_EFFORTS.index(own) - wanted))
        if effort == "none":
            effort = self._least_effort
        if effort is not None:
            given["reasoning_effort"] = effort
        if thinks is None:
            return given
        return self._on | given if thinks else given | self._off
