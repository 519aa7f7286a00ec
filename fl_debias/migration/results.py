"""Upgrade the stages' results, and the choice among them."""

from fl_debias.base.storage import Json
from fl_debias.migration.stored import OldRun

_STORED = "global", "pruned", "finetuned", "thresholded"
_MODELS = {"test": "shared", "personal": "own"}


def upgrade(run: OldRun) -> None:
    for name in run.names("results/*.json"):
        if "clients" in (result := run.json(name) or {}):
            _upgrade_stage(result)
    if (choice := run.json("results/choice.json")) and choice["rule"] != "only":
        choice["rule"] = "as-recorded"
        choice.pop("scores", None)

    # Without a choice, the last stage was used. A site's own folder has no status of its own.
    stages = [name for name in _STORED if run.names(f"results/{name}.json")]
    summary = run.json("summary.json") or {"status": "starting", "stages": {}}
    if stages and "chosen" not in summary:
        run.put_json("summary.json", summary | {"chosen": stages[-1]})
        if summary["status"] == "completed":
            made = {"goal": "balanced", "stage": stages[-1], "rule": "as-recorded", "untold": []}
            run.put_json("results/choice.json", made)


def _upgrade_stage(result: Json) -> None:
    for part in ("", "held_out_"):
        if "predicted" in (counts := result.get(f"{part}counts", {})):
            counts["predicted/test"] = counts.pop("predicted")
        if ranking := result.get(f"{part}ranking"):  # it had one question
            ranking |= {key: [[own] for own in ranking[key]] for key in ("auc", "chances")}
    for own in filter(None, result["clients"].values()):
        own["models"], own["by_code"] = {}, {}
        classes = own.pop("two_classes", {})
        for old, new in _MODELS.items():
            if old in own and own[old][1]:
                own["models"][new] = {"accuracy": own[old][0] / own[old][1]}
            if (figures := classes.get(old)) and new in own["models"]:
                pairs = {
                    "specificity": figures.pop("negative"),
                    "sensitivity": figures.pop("positive"),
                }
                own["by_code"][new] = list(map(list, zip(*pairs.values(), strict=True)))
                rates = {key: hits / rows for key, (hits, rows) in pairs.items() if rows}
                own["models"][new] |= figures | rates
