"""Whether surefoot was started from the command line, and how it tells a Python caller what that would print."""

import logging
from contextvars import ContextVar

from surefoot.core.errors import printable

COMMAND: ContextVar[str] = ContextVar("command", default="")  # empty when called from Python


def warn(message: str) -> None:
    """Log it as a warning of the logger "surefoot". The command line prints these itself, after the verdict."""
    if message and not COMMAND.get():
        logging.getLogger("surefoot").warning("surefoot: %s", printable(message))
