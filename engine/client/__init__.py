"""The caller's side of an engine: requests, outputs, sessions and admin calls."""
