"""Sends the engine's log to stderr, unless the application has set logging up itself."""

import logging


def configure_logging(level: str) -> None:
    logger = logging.getLogger("continuo")
    logger.setLevel(level.upper())
    if not logger.hasHandlers():
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s continuo: %(message)s", "%H:%M:%S"))
        logger.addHandler(handler)
