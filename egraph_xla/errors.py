"""The errors that users see."""


class Error(Exception):
    """Base of every error that egraph_xla raises on purpose."""


class InputError(Error, ValueError):
    """A program or an inputs file cannot be read. The message names the file and the cause."""


class LockError(InputError):
    """A lock file cannot be read or written, or a frozen one lacks an entry. No fallback hides it."""


class RuleError(Error, ValueError):
    """A rule is malformed. The message names its file and line."""


class OptimizationError(Error, RuntimeError):
    """The optimizer failed on a valid program."""
