"""Have every client compute the features that it lacks, in parts, so that no reply is long due."""

import time

from fl_debias.protocol.features import ComputeFeatures
from strategies.session import Session

_PARTS = 100
_SHORTEST_EXCHANGE = 10  # seconds; the clients wait for each other at the end of each


def compute(session: Session) -> None:
    if session.config.data.backbone is None:
        return
    federation, done, step = session.federation, 0, 1
    while done < _PARTS:
        session.show_progress("features", done, _PARTS)
        step, began = min(step, _PARTS - done), time.monotonic()
        question = ComputeFeatures(step / (_PARTS - done))
        federation.gather(question, list(federation.sizes), "Computing features", lambda *_: None)
        done += step
        step *= 2 if time.monotonic() - began < _SHORTEST_EXCHANGE else 1
    session.show_progress("features", _PARTS, _PARTS)
