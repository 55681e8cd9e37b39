"""The roots of Pinyon's exception hierarchy, arranged by who can act on the error."""


class PinyonError(Exception):
    """Base class of every exception that Pinyon defines."""


class ActionableError(PinyonError):
    """An expected failure whose message states the cause and the fix, and can be shown verbatim.

    Handlers catch this class. Code raises one of its subclasses.
    """


class UserError(ActionableError):
    """A message, command or argument is invalid or cannot be fulfilled. The user can change the request."""


class ConfigurationError(ActionableError):
    """A setting, persona, skill, `mcp.json` entry or the installation is invalid. The owner can correct it."""


class StorageError(ActionableError):
    """The database, a backup or another file in the home directory cannot be read or written."""


class ToolError(ActionableError):
    """A tool call failed. The message is returned to the model as the result of the call."""


class WorkerError(PinyonError):
    """A worker process failed without a response. The caller translates this into an error for the user."""


class WorkerCrashedError(WorkerError):
    """A worker process exited unexpectedly."""


class WorkerTimeoutError(WorkerError):
    """A worker process did not respond within its timeout."""


class WorkerMemoryError(WorkerError):
    """A worker process exceeded its memory limit."""
