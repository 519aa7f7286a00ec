"""What summary.json's `privacy` means, for the report and the terminal alike."""

from fl_debias.base.storage import Json

_MODES = {
    True: "Secure sums: the server saw each client's sizes and the names in its data, and "
    "otherwise only sums over three or more clients. Each client keeps its own figures.",
    False: "A plain run: the server could read each client's updates and counts.",
}


def is_noisy(summary: Json) -> bool:
    """Then no change is called better or worse, and no warning rests on a count."""
    return summary.get("privacy", {}).get("epsilon") is not None


def privacy_statement(summary: Json) -> str:
    privacy = summary.get("privacy", {})
    mode = _MODES[bool(privacy.get("secure"))]
    if not is_noisy(summary):
        return f"{mode} There is no differential privacy."
    delta = f" at delta {privacy['delta']:g}" if privacy.get("delta") else ""
    return (
        f"{mode} Differential privacy: the run spent epsilon {privacy['epsilon']:.3g}{delta}. "
        "The counts behind every figure carry noise, which the intervals do not cover."
    )
