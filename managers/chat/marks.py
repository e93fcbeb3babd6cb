"""Secret strings that stand in a prompt's text while it is built. None of them reaches the model or a user."""

import hashlib
import re


class Marks:
    """The marks that come from one random secret, so that no user's text can contain them."""

    def __init__(self, secret: bytes) -> None:
        self.token_break = _digits(secret, b"break")  # inside a control token's text, it makes that plain text
        self.probe = _digits(secret, b"probe")  # added to a message, to find that message in a template's output
        self.image = "IMAGE" + _hex(secret, b"image")  # stands for an image in a message's text
        self.last_reply = "REPLY" + _hex(secret, b"reply")  # stands for the reply before a session's next turn
        self._character = self.token_break + _digits(secret, b"character")
        self._alias = _digits(secret, b"alias")

    def stand_in(self, character: str) -> str:
        """Returns the replacement for a control token of one character, which has no room for a break."""
        return f"{self._character}{ord(character):07d}"

    def without_breaks(self, text: str) -> str:
        """Returns escaped text as it was before escaping."""
        restored = re.sub(self._character + r"(\d{7})", lambda found: chr(int(found[1])), text)
        return restored.replace(self.token_break, "")

    def alias(self, token_id: int) -> str:
        """Returns a secret name for a control token."""
        return f"_{self._alias}_{token_id}_"


def _hex(secret: bytes, purpose: bytes) -> str:
    return hashlib.sha256(secret + purpose).hexdigest()[:24]


def _digits(secret: bytes, purpose: bytes) -> str:
    """Returns 14 digits, which pass unchanged through JSON, a change of case and any normalizer."""
    return f"{int(_hex(secret, purpose), 16) % 10**14:014d}"
