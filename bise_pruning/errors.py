"""The one exception that this package raises on purpose."""


class BiseError(ValueError):
    """The model, data or settings cannot be used; the message names the cause."""
