"""The package's exceptions. Each is also the built-in one that a caller would expect."""


class Error(Exception):
    """Any failure of Shardline's."""


class InputError(Error, ValueError):
    """An argument, an option or a file is at fault. Nothing has changed."""


class RunError(Error, RuntimeError):
    """The system or the run has failed."""


class OutOfMemoryError(Error, MemoryError):
    """Memory ran out."""


class StateError(Error, RuntimeError):
    """The call was made in the wrong order, or follows a failure or `close`."""
