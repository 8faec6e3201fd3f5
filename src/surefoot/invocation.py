"""The command line that asked for a run, if one did, for its report to repeat."""

from contextvars import ContextVar

COMMAND: ContextVar[str] = ContextVar("command", default="")
