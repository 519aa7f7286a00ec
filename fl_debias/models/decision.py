"""From a model's outputs to calibrated probabilities, and to the answers of its decision rule.

Its fields are stored with the model. Without any, the outputs are taken as they are.

    scale, shift   for each question: risk = sigmoid(scale * log-odds + shift). Several classes
                   are each taken against the rest, and their risks then scaled to add up to 1
    thresholds     yes is the answer above this risk. Of several classes, the answer is the one
                   whose risk is the largest multiple of it. Without these, the outputs decide
    offsets        what a thresholded model adds for each bias value. It is no part of the risk
    rule           what the thresholds were fitted for; with `sensitivity`, the share to be found
"""

import torch
from pydantic import Field
from torch import Tensor, nn

from fl_debias.base.settings import Settings
from fl_debias.base.storage import Json
from fl_debias.data.dataset import Schema

_AIMS = {
    "balanced": "so that every group counts alike",
    "worst-group": "for the worst group",
    "accuracy": "for overall accuracy",
    "likeliest": "for overall accuracy",
}


class DecisionSettings(Settings):
    sensitivity: float | None = Field(default=None, gt=0, lt=1)
    """For two classes or several labels: answer yes so that this share of the positive rows is
    found. By default the threshold follows from `goal`."""


class Decision(nn.Module):
    scale: Tensor
    shift: Tensor
    lines: Tensor
    offsets: Tensor

    def __init__(self, schema: Schema, fields: Json) -> None:
        super().__init__()
        self.task, self.fields = schema.task, fields
        for name in ("scale", "shift", "offsets"):
            self.register_buffer(name, torch.tensor(fields.get(name, []), dtype=torch.float32))
        risks = torch.tensor([fields.get("thresholds", [])], dtype=torch.float64)
        lines = self.task.from_scores(risks.logit(1e-15)) if risks.numel() else risks
        self.register_buffer("lines", lines.float())

    def forward(self, outputs: Tensor, biases: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The probabilities or numbers, and the answers. Only a thresholded model has `biases`."""
        values = self.task.values(self.calibrated(outputs, biases))
        return values, self.task.answers(self.decided(outputs, biases))

    def calibrated(self, outputs: Tensor, biases: Tensor | None = None) -> Tensor:
        if "scale" not in self.fields:
            return outputs
        scores = self.task.scores(outputs)
        if "offsets" in self.fields and biases is not None:
            scores = (
                scores - self.offsets[biases.reshape(-1, self.offsets.dim()).unbind(1)][:, None]
            )
        return self.task.from_scores(self.scale * scores + self.shift)

    def decided(self, outputs: Tensor, biases: Tensor | None = None) -> Tensor:
        """Outputs whose plain guess is the rule's answer."""
        if "thresholds" not in self.fields:
            return outputs
        return self.calibrated(outputs, biases) - self.lines

    def describe(self) -> str:
        """The rule, as a sentence; empty where there are no probabilities."""
        task, fields = self.task, self.fields
        if not task.questions:
            return ""
        if "offsets" in fields:
            return "Its threshold differs by bias value."
        rule = fields.get("rule", "model")
        aim = _AIMS.get(rule) or f"to find {fields.get('sensitivity', 0):.0%} of the positive rows"
        if "thresholds" not in fields:
            weighed = "" if rule in ("model", "likeliest") else f", as it was trained {aim}"
            return f"It gives the answer that the model rates highest{weighed}."
        if not task.is_yes_or_no:
            how = (
                "highest"
                if rule in ("accuracy", "likeliest")
                else "highest beside that class's usual share"
            )
            return f"It answers with the class whose probability is {how}."
        pairs = zip(task.questions, fields["thresholds"], strict=True)
        lines = ", ".join(f"'{name}' above a risk of {risk:.1%}" for name, risk in pairs)
        return f"It answers {lines}. That was set {aim}."
