"""What summary.json's `privacy` means, for the report and the terminal alike."""

import math
from collections.abc import Iterator

from fl_debias.base.storage import Json
from fl_debias.folders.run import RunFolder
from fl_debias.protocol.private.account import Account
from fl_debias.report.tables import Summary
from fl_debias.scores.results import Tally

_MODES = {
    True: "Secure sums: the server saw each client's sizes and the names in its data, and "
    "otherwise only sums over three or more clients. Each client keeps its own figures.",
    False: "A plain run: the server could read each client's updates and counts.",
}
_NOISY_MODES = {
    True: "Secure sums: the server saw the names of each client's columns, labels and bias values, "
    "and otherwise only noised sums over three or more clients.",
    False: "The server saw the names of each client's columns, labels and bias values, and its "
    "noised replies. With privacy.secure=true the clients would share the noise, and add less.",
}


def privacy_entry(folder: RunFolder) -> Json:
    privacy = folder.config().privacy
    if not privacy.is_private:
        return {"secure": True} if privacy.secure else {}
    spent = privacy.budget.epsilon_of(Account(folder.account_file).cost(privacy.budget))
    epsilon = min(math.ceil(1000 * spent) / 1000, privacy.budget.epsilon)
    return {"secure": privacy.secure, "epsilon": epsilon, "delta": privacy.delta}


def on_noise(tally: Tally) -> Iterator[str]:
    """What the noise in a stage's test counts does to its figures."""
    if not tally.noise:
        return
    noise, rows = tally.noise, tally.counts["test"][1]
    if hidden := int((rows == 0).sum()):
        yield (
            f"{hidden:,} of the {rows.numel():,} groups have too few test rows to be told from the "
            "noise, and are in no figure. The true worst group may be among them."
        )
    if rows.any() and (doubt := 2 * noise / (fewest := int(rows[rows > 0].min()))) > 0.02:
        yield (
            f"Each test count carries noise of about {noise:.0f} rows, so the accuracy of the "
            f"smallest group (about {fewest:,} rows) may be off by {min(100, 100 * doubt):.0f} "
            "points. Each client has the exact figures for its own rows."
        )


def is_noisy(summary: Summary) -> bool:
    """Then no change is called better or worse, and no warning rests on a count."""
    return summary.get("privacy", {}).get("epsilon") is not None


def privacy_statement(summary: Summary) -> str:
    privacy = summary.get("privacy", {})
    mode = (_NOISY_MODES if is_noisy(summary) else _MODES)[bool(privacy.get("secure"))]
    if not is_noisy(summary):
        return f"{mode} There is no differential privacy."
    delta = f" at delta {privacy['delta']:g}" if privacy.get("delta") else ""
    return (
        f"{mode} Differential privacy: the run spent epsilon {privacy['epsilon']:g}{delta}. "
        "The counts behind every figure carry noise, which the intervals do not cover."
    )
