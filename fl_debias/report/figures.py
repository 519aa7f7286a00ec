"""One stage's figures in summary.json, from its stored sums. Any of those may be lacking."""

import itertools
import math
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
from fl_debias.models.decision import Decision
from fl_debias.protocol.scoring import SPREAD_STEPS
from fl_debias.scores import binary, paired
from fl_debias.scores.counts import (
    accuracy,
    attributes,
    audited,
    named_sums,
    pattern_accuracy,
    ranked,
    weighted_accuracy,
)
from fl_debias.scores.fairness import Repeats, Z, accuracy_intervals, gaps
from fl_debias.scores.results import Ranking, StageResult, Tally
from fl_debias.tasks.base import Task, mean

FEWEST_JUDGED = 5  # test rows of a group
_MOST_NAMED = 50


@dataclass(frozen=True)
class Scorer:
    schema: Schema
    training: Tensor  # rows by group
    weights: GroupWeights | None  # where the run debiases with bias labels
    copies: int  # of each test row, one for each bias value

    @classmethod
    def of(cls, folder: RunFolder) -> "Scorer":
        config, roster = folder.config(), storage.read_json(folder.roster_file)
        schema, training = Schema(**roster["schema"]), torch.tensor(roster["counts"])
        is_weighted = config.thresholds or (config.debiases and not config.infers_bias)
        is_weighted = is_weighted and bool(schema.biases)
        weights = GroupWeights.of_any(training, target=schema.task) if is_weighted else None
        return cls(schema, training, weights, len(COLOURS) if config.data.name == "digits" else 1)

    def repeats(self, counts: Tensors) -> Repeats:
        rows = max(1, int(counts["floor"][1]) if "floor" in counts else 1)
        together = max(1.0, int(counts.get("repeats", 0)) / rows)
        return Repeats(together, together * self.copies)

    def scores(self, result: StageResult) -> Json:
        task, counts = self.schema.task, result.trained.counts
        own = {k: torch.tensor(own["personal"]) for k, own in result.clients.items() if own}
        each = {name: accuracy(hits) for name, hits in own.items()}
        scores = self._on_test(result.trained) | {
            "parameters": result.parameters,
            "macs": result.macs,
            "decision": result.decision
            | {"text": Decision(self.schema, result.decision).describe()},
        }
        for key, scope in (("personalized", "own"), ("alone", "alone")):
            if scope in counts:
                found = _brief(task.figures(named_sums(task, counts, scope)))
                scores[key] = found | _calibration(task, counts[f"chances/{scope}"])
                scores[f"{key}_{task.goals['accuracy']}"] = found[task.goals["accuracy"]]
        if "rows" in (apart := self._on_test(result.apart)):
            scores["held_out"] = apart | {"clients": {k: each.get(k) for k in result.held_out}}
            scores[f"held_out_{task.goals['accuracy']}"] = apart[task.goals["accuracy"]]
        if "accuracy" not in task.measures:
            return scores | {"personalized_accuracy": None}

        trained = [s for name, s in each.items() if s is not None and name not in result.held_out]
        scores.setdefault("personalized_accuracy", accuracy(counts.get("personal")))
        scores["client_spread"] = statistics.pstdev(trained) if trained else _spread(counts)
        scores["validation_accuracy"] = accuracy(validation := counts.get("validation"))
        if self.weights:
            scores["weighted_validation_accuracy"] = weighted_accuracy(validation, self.weights)
        if self.weights and validation is not None:
            scores["conflicting_validation_samples"] = min(
                int(against_labels(validation[1], at)[cells].sum())
                for at, cells in enumerate(self.weights.conflicts)
            )
        if self.training.dim() > 2 and "rows" in scores and "by_label" not in scores:
            scores["pattern_accuracy"] = pattern_accuracy(counts["test"], self.training)
        if late := [own[name] for name in result.late if name in own]:
            counts = counts | {"late": torch.stack(late).sum(0)}
        if result.late and "late" in counts:
            scores["late_client_accuracy"] = accuracy(counts["late"])
        return scores

    def changes(
        self, old: str, one: Tally, other: Tally, level: float = paired.LEVEL
    ) -> list[Json]:
        """From the stage `old` to a later one, on the same test rows."""
        if "test" not in one.counts or "test" not in other.counts:
            return []
        task, names = self.schema.task, list(self.schema.biases)
        before, after = (named_sums(task, own.counts, "test") for own in (one, other))
        split, repeats = other.counts.get(f"disagreements/{old}"), self.repeats(other.counts)
        found = paired.changes(task, before, after, split, repeats, level)
        return [c | {"bias": None if c["bias"] is None else names[c["bias"]]} for c in found]

    def group_name(self, at: list[int]) -> str:
        values = (
            f"{k} '{own[v]}'"
            for (k, own), v in zip(self.schema.biases.items(), at[1:], strict=True)
        )
        code = self.schema.task.code_names[at[0]]
        return " with ".join(filter(None, [f"'{code}'", " and ".join(values)]))

    def _on_test(self, tally: Tally) -> Json:
        task, counts = self.schema.task, tally.counts
        scores: Json = dict.fromkeys((*Task.measures, "auc"))
        if "test" not in counts or not counts["test"][1].any():
            return scores
        sums, test, repeats = named_sums(task, counts, "test"), counts["test"], self.repeats(counts)
        rows, answers = sums["rows"], task.tables(sums["rows"])
        scores |= self._of_set(sums, tally.ranking, 0, is_whole=True)
        worst = (task.summed_merits(sums)[0] / rows).where(rows > 0, torch.inf)
        unjudged = ((rows < FEWEST_JUDGED) & (rows + self.training > 0)).nonzero().tolist()
        scores |= {
            "rows": int(counts["floor"][1])
            if "floor" in counts
            else max(int(t.sum()) for t in answers),
            "smallest_group": int(rows[rows > 0].min()),
            "worst_group": self.group_name((worst == worst.min()).nonzero()[0].tolist()),
            "unjudged": len(unjudged),
            "unjudged_groups": [self.group_name(at) for at in unjudged[:_MOST_NAMED]],
            "intervals": {},
            "gaps": {},
        }
        if "confusion" in counts:
            scores["confusion"] = counts["confusion"].tolist()
        answered = list(scores.get("by_label", {"": scores}).values()) if task.questions else []
        for own, at in zip(answered, task.tables(torch.arange(len(rows))), strict=False):
            if test[1, at].any():
                own["intervals"] = accuracy_intervals(test[:, at], repeats)
                own["gaps"] = {
                    name: gaps(test[:, at], sums["predicted"][at], bias, repeats)
                    for bias, name in enumerate(self.schema.biases)
                    if "predicted" in sums
                }
        if tally.ranking and scores["auc"] is not None:
            self._add_auc_intervals(scores, tally.ranking, rows, repeats)
        if judged := {
            k: own for k, own in scores.get("by_label", {}).items() if "intervals" in own
        }:
            key = "balanced_accuracy" if scores["auc"] is None else "auc"
            name = min(judged, key=lambda k: 2 if judged[k].get(key) is None else judged[k][key])
            scores["worst_label"] = {"label": name} | judged[name]
        return scores | self._by_attribute(sums, tally)

    def _of_set(
        self, sums: Tensors, ranking: Ranking | None, at: int | None, is_whole: bool = False
    ) -> Json:
        """Of some test rows, which are set number `at` of the ranking."""
        task = self.schema.task
        figures: Json = task.figures(sums) | {
            "rows": max(int(t.sum()) for t in task.tables(sums["rows"]))
        }
        if ranking and at is not None and at < len(ranking["auc"]):
            areas, each = ranking["auc"][at], figures.get("by_label") or figures.get("by_class", {})
            chances = torch.tensor(ranking["chances"][at]) if "chances" in ranking else None
            figures |= {"auc": mean(areas)} | _calibration(task, chances)
            for question, own in enumerate(each.values()):
                own["auc"] = areas[question]
                own |= {} if chances is None else binary.calibration(chances[question, None])
        return figures if is_whole else {k: v for k, v in figures.items() if k != "by_class"}

    def _add_auc_intervals(
        self, scores: Json, ranking: Ranking, rows: Tensor, repeats: Repeats
    ) -> None:
        """That of a mean is as wide as if its terms went together."""
        sizes = self.schema.task.by_question(rows.reshape(len(rows), -1).sum(1)) / repeats.overall
        bounds = [
            None
            if area is None or not own.all()
            else [min(1, max(0, area + z * binary.auc_error(area, *own.tolist()))) for z in (-Z, Z)]
            for area, own in zip(ranking["auc"][0], sizes, strict=True)
        ]
        if known := list(filter(None, bounds)):
            scores["intervals"]["auc"] = list(map(statistics.fmean, zip(*known, strict=True)))
        for own, interval in zip(scores.get("by_label", {}).values(), bounds, strict=False):
            if interval:
                own["intervals"]["auc"] = interval

    def _by_attribute(self, sums: Tensors, tally: Tally) -> Json:
        schema, values = self.schema, attributes(self.schema)
        sets = {
            own: at
            for at, own in enumerate(
                ((k, v) for k, names in ranked(schema).items() for v in names), 1
            )
        }

        def each(names: tuple[str, ...], tables: Tensors) -> Json:
            cells = map(", ".join, itertools.product(*(values[name] for name in names)))
            return {
                cell: self._of_set(
                    {k: t[:, at] for k, t in tables.items()},
                    tally.ranking,
                    sets.get((", ".join(names), cell)),
                )
                for at, cell in enumerate(cells)
            }

        by_bias = {
            name: each((name,), {k: against_labels(table, at) for k, table in sums.items()})
            for at, name in enumerate(schema.biases)
        }
        by_audit, start = {name: by_bias[name] for name in schema.audits if name in by_bias}, 0
        for names, shape in audited(schema).items() if "audited" in tally.counts else ():
            cells, every = (
                slice(start, start := start + math.prod(shape)),
                named_sums(schema.task, tally.counts, "audited"),
            )
            by_audit[", ".join(names)] = each(names, {k: t[:, cells] for k, t in every.items()})
        return {"by_bias": by_bias} | ({"by_audit": by_audit} if by_audit else {})


def _brief(figures: Json) -> Json:
    return {key: own for key, own in figures.items() if not isinstance(own, dict)}


def _calibration(task: Task, chances: Tensor | None) -> Json:
    """Of many classes, the mean risk is the same for every model."""
    if chances is None or not task.questions:
        return {}
    found = binary.calibration(chances)
    return found if task.is_yes_or_no else {"calibration_error": found["calibration_error"]}


def _spread(counts: Tensors) -> float | None:
    """From sums alone, where the server has no client's own figures."""
    clients, total, squares = counts["spread"].tolist() if "spread" in counts else (0, 0, 0)
    if clients <= 0:
        return None
    return float(max(0, clients * squares - total**2) ** 0.5 / clients / SPREAD_STEPS)
