"""Translates each API's request body into one call of the engine, and its deltas into replies, with no I/O."""
