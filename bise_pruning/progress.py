"""Plain lines on stderr, which read as well in a notebook or a log as on a terminal."""

import sys
import time
from collections.abc import Iterator, Sequence
from typing import TypeVar

Item = TypeVar("Item")

SECONDS_BETWEEN_LINES = 5


class Progress:
    def __init__(self, shown: bool = False) -> None:
        self.shown = shown

    def say(self, text: str) -> None:
        if self.shown:
            print(f"BISE: {text}", file=sys.stderr, flush=True)

    def over(self, task: str, items: Sequence[Item]) -> Iterator[Item]:
        self.say(f"{task}, 0 of {len(items):,}")
        start = said = time.monotonic()
        for done in range(len(items)):
            if done and (now := time.monotonic()) - said >= SECONDS_BETWEEN_LINES:
                said, left = now, (now - start) * (len(items) - done) / done
                self.say(f"{task}, {done:,} of {len(items):,}, about {left:,.0f} s left")
            yield items[done]
