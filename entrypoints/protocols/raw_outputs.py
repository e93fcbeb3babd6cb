"""Logits and last hidden states in JSON. Hidden states have SGLang's shapes, and logits are .npy files in base64."""

from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np

from continuo.entrypoints.protocols.bodies import Json
from continuo.entrypoints.protocols.npy import encoded_array
from continuo.managers.outputs import Delta, Output, Result, Rows


def has_rows(part: Delta | Output) -> bool:
    return part.logits is not None or part.hidden_states is not None


def with_choice_defaults(params: Json) -> Json:
    """Returns the parameters of a chat or text completion, where SGLang takes `true` for the last state alone."""
    return params | ({"return_hidden_states": "last"} if params.get("return_hidden_states") is True else {})


def add_to_choice(choice: Json, params: Json, part: Delta | Output, prompt: Result | None) -> None:
    """Adds the rows of a choice, or of a chunk of one. `prompt` is given with its first part."""
    if prompt and prompt.prompt_logits is not None:
        choice["prompt_logits"] = encoded_array(prompt.prompt_logits)
    if prompt and prompt.prompt_hidden_states is not None:
        choice["prompt_hidden_states"] = _lists(prompt.prompt_hidden_states)
    if part.logits is not None:
        choice["logits"] = encoded_array(part.logits)
    if part.hidden_states is None:
        return
    if params["return_hidden_states"] == "last":
        choice.get("delta", choice)["hidden_states"] = _last(part.hidden_states)
    else:
        choice["hidden_states"] = _lists(part.hidden_states)


def meta_info(params: Json, result: Result, deltas: Sequence[Delta]) -> Json:
    """Returns /generate's fields for a finished output, from the deltas that had rows."""
    meta: Json = {}
    if result.prompt_logits is not None:
        meta["prompt_logits"] = encoded_array(result.prompt_logits)
    if logits := [delta.logits for delta in deltas if delta.logits is not None]:
        meta["logits"] = encoded_array(np.concatenate(logits))
    if not params.get("return_hidden_states"):
        return meta
    rows = [row for delta in deltas if delta.hidden_states is not None for row in _lists(delta.hidden_states)]
    states: Any = rows
    if params["return_hidden_states"] == "last":
        states = rows[-1] if rows else None
    elif result.prompt_hidden_states is not None:  # the first token's entry has a row for each token of the prompt
        states = [_lists(result.prompt_hidden_states) + rows[:1], *rows[1:]]
    return meta | {"hidden_states": states}


def _lists(rows: Rows) -> list[msgspec.Raw]:
    # Row by row, because the encoder holds the GIL and the unencoded form is large.
    return [msgspec.Raw(msgspec.json.encode(row.tolist())) for row in rows]


def _last(rows: Rows) -> msgspec.Raw | None:
    return _lists(rows)[-1] if len(rows) else None
