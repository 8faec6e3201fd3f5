"""Records the command line that started surefoot, and logs for a Python caller what the command would print."""

import logging
from contextvars import ContextVar

from surefoot.core.errors import printable

COMMAND: ContextVar[str] = ContextVar("command", default="")  # empty when called from Python


def warn(message: str) -> None:
    """Log a warning to the logger "surefoot". The command line prints these messages itself, after the verdict."""
    if message and not COMMAND.get():
        logging.getLogger("surefoot").warning("surefoot: %s", printable(message))
