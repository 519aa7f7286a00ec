"""One class for each row."""

import torch
from torch import Tensor
from torch.nn import functional

from bise_pruning.samples.targets import Classes
from fl_debias.base.storage import Json
from fl_debias.base.tensors import Tensors
from fl_debias.tasks.base import OF_RISKS, Task, mean, share, yes_or_no


class ClassesTask(Task, Classes):
    """Two classes make one question, about the second. More make one each, against the rest."""

    reads = "names"
    measures = Task.measures | OF_RISKS

    @property
    def purpose(self) -> str:
        shown = ", ".join(f"'{name}'" for name in self.names[:12])
        return f"one of {len(self.names):,} classes: {shown}" + " and more" * (self.outputs > 12)

    def values(self, outputs: Tensor) -> Tensor:
        return outputs.softmax(1)

    def answers(self, outputs: Tensor) -> Tensor:
        return outputs.argmax(1)

    def figures(self, sums: Tensors) -> Json:
        if self.is_yes_or_no:
            return super().figures(sums) | yes_or_no(sums["hits"], sums["rows"])
        each: Json = {}
        for at, name in enumerate(self.names):
            hits, rows = sums["hits"][at], sums["rows"][at]
            each[name] = {"rows": int(rows.sum()), "sensitivity": share(hits, rows)}
            if "predicted" in sums:
                given = sums["predicted"][at]
                each[name]["positive_predictive_value"] = share(hits, given)
                each[name]["f1"] = share(2 * hits, given + rows)
        f1 = mean(own.get("f1") for own in each.values())
        return super().figures(sums) | {"f1": f1, "by_class": each}

    @property
    def questions(self) -> list[str]:
        return self.names[self.is_yes_or_no :]

    @property
    def is_yes_or_no(self) -> bool:
        return self.outputs == 2

    def scores(self, outputs: Tensor) -> Tensor:
        if self.is_yes_or_no:
            return outputs[:, 1:] - outputs[:, :1]
        # The likeliest class is taken apart, since 1 - p would round to zero for it.
        is_top = torch.arange(self.outputs, device=outputs.device) == self.guesses(outputs)
        rest, logs = outputs.masked_fill(is_top, -1e30).logsumexp(1, True), outputs.log_softmax(1)
        return torch.where(is_top, outputs - rest, logs - (1 - logs.exp().clamp(max=0.5)).log())

    def from_scores(self, scores: Tensor) -> Tensor:
        pairs = torch.stack([torch.zeros_like(scores), scores], 2)
        return pairs[:, 0] if self.is_yes_or_no else pairs.log_softmax(2)[..., 1]

    def truths(self, labels: Tensor) -> Tensor:
        return functional.one_hot(labels, self.outputs)[:, int(self.is_yes_or_no) :]

    def by_question(self, counts: Tensor) -> Tensor:
        return torch.stack([counts.sum(0) - counts, counts], 1)[int(self.is_yes_or_no) :]
