"""One stage's figures in summary.json, from its stored counts. Any count may be lacking."""

import statistics
from dataclasses import dataclass

import torch
from torch import Tensor

from bise_pruning.samples.weights import GroupWeights, against_labels
from fl_debias.base import storage
from fl_debias.base.storage import Json
from fl_debias.base.tensors import Tensors
from fl_debias.data.benchmarks.mnist import COLOURS
from fl_debias.data.dataset import Schema
from fl_debias.folders.run import RunFolder
from fl_debias.protocol.scoring import SPREAD_STEPS
from fl_debias.scores import paired
from fl_debias.scores.binary import calibration
from fl_debias.scores.choice import conflicting_rows
from fl_debias.scores.counts import accuracy, group_accuracies, pattern_accuracy, weighted_accuracy
from fl_debias.scores.fairness import Repeats, accuracy_intervals, gaps

HELD_OUT = "held_out_"  # before the keys of a result that count the held-out clients' rows


def tables(result: Json, part: str = "") -> Tensors:
    return {name: torch.tensor(table) for name, table in result.get(f"{part}counts", {}).items()}


@dataclass(frozen=True)
class Scorer:
    schema: Schema
    training: Tensor  # rows by group
    weights: GroupWeights | None  # where the run debiases with bias labels
    copies: int  # of each test row, one for each bias value

    @classmethod
    def of(cls, folder: RunFolder) -> "Scorer":
        config, roster = folder.config(), storage.read_json(folder.roster_file)
        training = torch.tensor(roster["counts"])
        is_weighted = config.thresholds or (config.debiases and not config.infers_bias)
        weights = (
            GroupWeights.of_any(training, target=Schema(**roster["schema"]).task)
            if is_weighted
            else None
        )
        copies = len(COLOURS) if config.data.name == "digits" else 1
        return cls(Schema(**roster["schema"]), training, weights, copies)

    def repeats(self, counts: Tensors) -> Repeats:
        rows = max(1, int(counts["test"][1].sum()))
        together = max(1.0, int(counts.get("repeats", 0)) / rows)
        return Repeats(together, together * self.copies)

    def scores(self, result: Json) -> Json:
        counts, held_out = tables(result), result.get("held_out", [])
        own = {k: torch.tensor(own["personal"]) for k, own in result["clients"].items() if own}
        each = {name: accuracy(hits) for name, hits in own.items()}
        trained = [s for name, s in each.items() if s is not None and name not in held_out]
        scores: Json = self._on_test(result, "") | {
            "personalized_accuracy": accuracy(counts.get("personal")),
            "parameters": result["parameters"],
            "macs": result["macs"],
            "client_spread": statistics.pstdev(trained) if trained else _spread(counts),
            "validation_accuracy": accuracy(validation := counts.get("validation")),
        }
        if self.weights:
            scores["weighted_validation_accuracy"] = weighted_accuracy(validation, self.weights)
        if self.weights and validation is not None:
            against = conflicting_rows(validation[1], self.weights)
            scores["conflicting_validation_samples"] = min(against)
        if self.training.dim() > 2 and scores["accuracy"] is not None:
            scores["pattern_accuracy"] = pattern_accuracy(counts["test"], self.training)
        if (apart := self._on_test(result, HELD_OUT))["accuracy"] is not None:
            scores["held_out"] = apart | {"clients": {name: each.get(name) for name in held_out}}
            scores["held_out_accuracy"] = apart["accuracy"]
        if late := [own[name] for name in result["late"] if name in own]:
            counts["late"] = torch.stack(late).sum(0)
        if result["late"] and "late" in counts:
            scores["late_client_accuracy"] = accuracy(counts["late"])
        return scores

    def changes(
        self, results: Json, old: str, new: str, part: str = "", level: float = paired.LEVEL
    ) -> list[Json]:
        """From one stage to a later one, on the same test rows."""
        before, after = tables(results[old], part), tables(results[new], part)
        if self.schema.task.reads != "names" or "test" not in before or "test" not in after:
            return []
        disagreements, names = after.get(f"disagreements/{old}"), list(self.schema.biases)
        found = paired.changes(before, after, disagreements, self.repeats(after), level)
        return [c | {"bias": None if c["bias"] is None else names[c["bias"]]} for c in found]

    def _on_test(self, result: Json, part: str) -> Json:
        counts = tables(result, part)
        scores: Json = group_accuracies(test := counts.get("test"))
        if test is None or scores["accuracy"] is None:
            return scores
        repeats = self.repeats(counts)
        scores |= {
            "rows": int(test[1].sum()),
            "smallest_group": int(test[1][test[1] > 0].min()),
            "intervals": accuracy_intervals(test, repeats),
            "gaps": {
                name: gaps(test, counts["predicted"], bias, repeats)
                for bias, name in enumerate(self.schema.biases)
                if "predicted" in counts and self.schema.task.reads == "names"
            },
        }
        if self.schema.task.reads == "names" and len(self.schema.labels) == 2:
            scores |= self._two_classes(test, result.get(f"{part}ranking"))
        return scores

    def _two_classes(self, test: Tensor, ranking: Json | None) -> Json:
        sets = [test.reshape(2, 2, -1).sum(2)]  # in the order of a ranking's
        for bias in range(len(self.schema.biases)):
            sets += torch.stack([against_labels(table, bias) for table in test]).unbind(2)
        found: list[Json] = [
            {"sensitivity": accuracy(own[:, 1]), "specificity": accuracy(own[:, 0])}
            | {"rows_by_class": own[1].tolist()}
            for own in sets
        ]
        for at, own in enumerate(found if ranking else ()):
            assert ranking is not None
            own |= {"auc": ranking["auc"][at]} | calibration(torch.tensor(ranking["chances"][at]))
        values = iter(found[1:])
        by_bias = {k: {v: next(values) for v in own} for k, own in self.schema.biases.items()}
        return found[0] | {"by_bias": by_bias}


def _spread(counts: Tensors) -> float | None:
    """From sums alone, where the server has no client's own figures."""
    clients, total, squares = counts["spread"].tolist() if "spread" in counts else (0, 0, 0)
    if clients <= 0:
        return None
    return float(max(0, clients * squares - total**2) ** 0.5 / clients / SPREAD_STEPS)
