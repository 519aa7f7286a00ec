"""The releases of one run, on disk. Each client keeps an account, and so does the server."""

import json
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING

from fl_debias.base import storage
from fl_debias.base.errors import UserError
from fl_debias.protocol.private.accounting import Budget

if TYPE_CHECKING:  # `serve` reads accounts, and has no use for torch
    from fl_debias.protocol.releases import Release

DIGEST_LENGTH = 32


class Account:
    """Changes stay in memory until `save`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        # By the request's digest: its kind, the splits that it read, its noise and its sampling.
        self.releases: storage.Json = storage.read_json(path)["releases"] if path.exists() else {}

    def add(self, digest: str, release: "Release") -> None:
        entry = type(release).__name__, " ".join(release.reads), release.noise, release.sampling
        self.releases[digest] = list(entry)

    def save(self, durable: bool) -> None:
        text = json.dumps({"format": storage.FORMAT, "releases": self.releases})
        storage.write_bytes(self.path, text.encode(), durable=durable)

    def cost(self, budget: Budget) -> float:
        """A record is in one split for the whole run, so it pays for that split's releases only."""
        costs: dict[str, float] = {}
        for (_, splits, *how), count in Counter(map(tuple, self.releases.values())).items():
            for split in splits.split():
                costs[split] = costs.get(split, 0) + count * budget.cost(*how)
        return max(costs.values(), default=0.0)

    def require_within(self, budget: Budget) -> None:
        if not self.cost(budget) <= budget.allowance:
            raise UserError(f"The run's budget, privacy.epsilon={budget.epsilon:g}, is spent.")


def cost_of_all(ledger: Path, budget: Budget, but: Path | None = None) -> float:
    """Of a site's runs. They add, since each may split the records in its own way."""
    return sum(Account(path).cost(budget) for path in ledger.glob("*.json") if path != but)
