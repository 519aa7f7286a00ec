"""The client's half of DBE, for a training loop of your own. The server's is `strategies.dbe`."""

from collections.abc import Iterable
from typing import Any

import torch
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, RecordDict
from flwr.clientapp.mod import LocalDpMod
from torch import Tensor, nn

from bise_pruning.samples.indexed import Samples
from clients.head_hook import HeadHook
from fl_debias.algorithms.base import Step
from fl_debias.algorithms.calibration import CalibrationSettings, calibrate
from fl_debias.algorithms.dbe import Dbe, DbeSettings
from fl_debias.base.callers import is_called_by
from fl_debias.base.errors import UserError
from fl_debias.models.split import SplitModel

__all__ = ["attach", "finish", "parameters", "penalty", "personalize"]

_STATE, _HEAD = "dbe-prbm", "dbe-head"


def attach(model: nn.Module, message: Message, context: Context) -> None:
    """Begin a round of training: `model` now adds this client's offset ahead of its last layer.

    The offset (PRBM) is no part of `model.parameters()` or `model.state_dict()`.

        model.load_state_dict(message.content["arrays"].to_torch_state_dict())
        dbe.attach(model, message, context)
    """
    _Round(model, message, context)


def parameters(model: nn.Module) -> list[nn.Parameter]:
    """What DBE trains in private, for the optimiser.

    It trains at the model's own rate:

        optimizer = torch.optim.SGD([*model.parameters(), *dbe.parameters(model)], lr=0.01)
    """
    round_ = _round_of(model)
    round_.optimized = True
    return [parameter for plugin in round_.plugins.values() for parameter in plugin.parameters()]


def penalty(model: nn.Module) -> Tensor:
    """The pull of the last batch's features towards the consensus mean.

    Call it once for each batch:

        loss = criterion(model(inputs), labels) + dbe.penalty(model)
    """
    round_ = _round_of(model)
    features, round_.features = round_.features, None
    if features is None:
        raise UserError("Call dbe.penalty(model) once after each call of model(...).")
    # DBE reads neither the inputs nor the labels of a step.
    value = round_.plugin.penalty(Step(round_.view, features, torch.empty(0), features))
    round_.penalized = True
    if len(features) > 1:
        round_.reportable = features.detach(), round_.plugin.running_mean
    return features.new_zeros(()) if value is None else value


def finish(model: nn.Module, content: RecordDict, batches: Iterable[Any] | None = None) -> None:
    """End the round: keep the offset in `context.state`, and add DBE's report to the reply.

    `batches` are the training data as (inputs, labels), needed for `client_mean="exact"` only.

        content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
        dbe.finish(model, content)
        return Message(content, reply_to=message)
    """
    round_ = _round_of(model)
    if not isinstance(content, RecordDict):
        raise UserError("dbe.finish takes the reply's RecordDict, such as reply.content.")
    settings, report = round_.settings, ConfigRecord()
    if round_.head is None and round_.was_bypassed:
        raise UserError("DBE finds the model's head in a call of model(...), and there was none.")
    if round_.head is not None:  # else this client had no data
        plugin = round_.plugin
        if settings.prbm and not round_.optimized:
            raise UserError("DBE's offset was not trained: optimise dbe.parameters(model) too.")
        if settings.mean_regularization and not round_.penalized:
            raise UserError("DBE's penalty was not used: add dbe.penalty(model) to the loss.")
        due = plugin.warming_up or settings.consensus == "every-round"
        features = torch.empty(0)
        if settings.mean_regularization and due and settings.client_mean == "exact":
            if batches is None:
                raise UserError("client_mean='exact' needs dbe.finish(model, content, batches).")
            features, _ = round_.read(model, batches)
        elif round_.reportable:
            features, plugin.running_mean = round_.reportable
        for name, mean in plugin.finish(round_.view, _samples(features)).items():
            report[name] = mean.tolist()
        # An offset that diverged would spoil every later round.
        if plugin.prbm is not None and plugin.prbm.isfinite().all():
            round_.state[_STATE] = ArrayRecord(plugin.state_dict())
            round_.state[_HEAD] = ConfigRecord({"name": round_.name or ""})
    # Flower's strategies allow one ArrayRecord and one MetricRecord, but any ConfigRecords.
    content["dbe"] = report
    round_.remove(model)


def personalize(
    model: nn.Module, message: Message, context: Context, batches: Iterable[Any] | None = None
) -> None:
    """Make `model` predict with this client's offset, for evaluation.

    With `batches`, the client's training data as (inputs, labels), a copy of the offset is first
    fitted to these very weights. That also serves a client that has never trained.

        dbe.personalize(model, message, context, train_loader)
        loss, accuracy = test(model, test_loader)
    """
    round_ = _Round(model, message, context)
    round_.training = False
    name = context.state.config_records.get(_HEAD, ConfigRecord()).get("name")
    if name in dict(model.named_modules()):  # at once, for methods that bypass `forward`
        round_.settle(model, str(name))
    if batches is None or not round_.settings.prbm:
        return
    features, labels = round_.read(model, batches)
    if not len(features):
        return
    view, prbm = _as_classifier(round_.view.head), round_.plugin.prbm
    classes = torch.arange(view.head.out_features)
    if prbm is None or len(labels) != len(features) or not torch.isin(labels, classes).all():
        raise UserError(
            f"Fitting the offset needs one class from 0 to {len(classes) - 1} for each sample. "
            "For other labels, call dbe.personalize without batches."
        )
    start = prbm.detach().cpu()
    fitted = calibrate(view, _samples(features, labels.long()), start, CalibrationSettings())
    prbm.requires_grad_(False).copy_(fitted)


class _Round(HeadHook):
    """DBE on one model, for one message."""

    def __init__(self, model: nn.Module, message: Message, context: Context) -> None:
        records = message.content.config_records.values()
        config: Any = next((record for record in records if "dbe-settings" in record), None)
        if config is None:
            raise UserError(
                "This client uses DBE, but the server does not. Wrap its strategy: "
                "strategies.dbe.DBE(strategy)."
            )
        super().__init__(model)
        self.settings = DbeSettings.model_validate_json(config["dbe-settings"])
        if is_called_by(LocalDpMod):  # which adds noise to the weights alone
            self.settings = self.settings.model_copy(update={"mean_regularization": False})
        self.state, mean = context.state, config.get("dbe-consensus")
        self.broadcast = {} if mean is None else {"mean": torch.tensor(mean)}
        # An optimiser is built before the first batch shows the head, so each width gets an offset.
        self.plugins = {
            layer.weight.shape[1]: Dbe(layer.weight.shape[1], self.settings).to(layer.weight.device)
            for layer in self.layers
        }
        self.training, self.optimized, self.penalized = True, False, False
        self.features: Tensor | None = None
        # The last batch of two or more, and the running mean then: one sample's is not sent.
        self.reportable: tuple[Tensor, Tensor] | None = None

    def found(self, head: nn.Linear) -> None:
        self.view, self.plugin = SplitModel(nn.Identity(), head), self.plugins[head.in_features]
        saved = self.state.array_records.get(_STATE, ArrayRecord()).to_torch_state_dict()
        for tensor in (*saved.values(), *self.broadcast.values()):
            if len(tensor) != head.in_features:
                raise UserError(
                    f"The model has {head.in_features} features, but DBE began with {len(tensor)}."
                )
        if saved and self.settings.prbm:
            self.plugin.load_state_dict(saved)
        self.plugin.begin(self.view, self.broadcast, seed=0)

    def shifted(self, features: Tensor) -> Tensor:
        if self.training:
            self.features = features.reshape(-1, features.shape[-1]).float()
        offset = self.plugin.offset() if self.training else self.plugin.prbm
        return features if offset is None else features + offset.to(features)


def _round_of(model: nn.Module) -> _Round:
    round_ = HeadHook.of(model)
    if not (isinstance(round_, _Round) and round_.training):
        raise UserError("DBE is not on this model: call dbe.attach(model, message, context) first.")
    return round_


def _samples(features: Tensor, labels: Tensor | None = None) -> Samples:
    labels = torch.zeros(len(features)) if labels is None else labels
    return Samples(features.__getitem__, labels, torch.empty(len(features), 0))


@torch.no_grad()
def _as_classifier(head: nn.Linear) -> SplitModel:
    """A copy of the head on the CPU, without hooks. A lone logit z becomes (-z / 2, z / 2)."""
    weight = head.weight.float().cpu()
    bias = torch.zeros(len(weight)) if head.bias is None else head.bias.float().cpu()
    if len(weight) == 1:
        weight, bias = torch.cat([-weight, weight]) / 2, torch.cat([-bias, bias]) / 2
    copy = nn.Linear(weight.shape[1], len(weight), device="meta")
    copy.weight, copy.bias = nn.Parameter(weight, False), nn.Parameter(bias, False)
    return SplitModel(nn.Identity(), copy)
