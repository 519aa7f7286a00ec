"""Noise can make any stage look best. So a later one is passed over only for a clear loss."""

import torch

from fl_debias.base.storage import Json

_OVER_CHANCE = 0.1


def allowing_for_noise(choice: Json, first: Json) -> Json:
    """`choice` took the counts for exact. `first` is the global stage's result."""
    if "scores" not in choice:
        return choice
    scores, rows = choice["scores"], torch.tensor(first["counts"]["validation"][1]).double()
    if choice["rule"] == "last-sound":  # hardly a row against the shortcut stands out of the noise
        least = min(scores[choice["stage"]], 1 / len(rows) + _OVER_CHANCE)
    else:
        each = 1 / rows[rows > 0]  # what one row of noise does to a group's accuracy
        effects = {
            "accuracy": len(each) ** 0.5 / rows.sum(),
            "balanced": each.norm() / len(each),
            "worst-group": each.max(),
        }
        least = max(scores.values()) - 2 * first["noised"]["noise"] * float(effects[choice["goal"]])
    stage = [name for name, score in scores.items() if score >= least][-1]
    return choice if stage == choice["stage"] else choice | {"stage": stage, "rule": "noise"}
