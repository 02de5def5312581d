"""The exceptions that reach users as one line of text."""

import difflib
from collections.abc import Iterable


class UserError(ValueError):
    """Invalid user input. The message names the cause and, if possible, the fix."""


class TrainingInterrupted(Exception):
    """A signal ended training early, after its state was saved."""

    def __init__(self, signal: int, step: int) -> None:
        super().__init__(f"stopped at step {step:,}; run the same command again to resume")
        self.signal = signal


def find_nearest(name: str, known: Iterable[str]) -> str:
    """Return the name in `known` that is most similar to `name`."""
    return difflib.get_close_matches(name, list(known), n=1, cutoff=0)[0]


def get_first_line(error: BaseException) -> str:
    """Return the first line of `error`'s message, or its type's name if the message is empty."""
    return (str(error).strip().splitlines() or [type(error).__name__])[0]
