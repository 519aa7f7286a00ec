"""Flower tells neither a strategy nor a handler what it is wrapped in. The call stack does."""

import traceback


def is_called_by(*kinds: type) -> bool:
    """Whether a method of such an object is running."""
    frames = traceback.walk_stack(None)
    return any(isinstance(frame.f_locals.get("self"), kinds) for frame, _ in frames)
