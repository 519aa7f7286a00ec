"""The two ways a command fails on purpose. Neither shows a traceback."""


class UserError(Exception):
    """Bad settings or data, found before training. The exit status is 2."""


class RunError(Exception):
    """A run that started and could not go on. The exit status is 1."""
