"""Puts other tools' lists of modules in the form that compressed-tensors has, which `StoredQuantization` takes."""

import re
from collections.abc import Sequence


def matching_any(names: Sequence[str]) -> tuple[str, ...]:
    """Returns targets for these modules and all inside them. A name may have wildcards, and may lack its parents'."""
    patterns = (re.escape(name).replace(r"\*", ".*") for name in names)
    return (rf"re:(.*\.)?({'|'.join(patterns)})(\.|$)",) if names else ()
