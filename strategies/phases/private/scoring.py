"""Score a finished model from noised counts of right and wrong answers."""

import torch
from torch import Tensor

from bise_pruning.graph.cost import count_macs, count_parameters
from fl_debias.base.storage import Json
from fl_debias.base.tensors import snapshot
from fl_debias.debiasing.stages import GLOBAL, Stage
from fl_debias.models.build import example_inputs
from fl_debias.models.saved import SavedModel
from fl_debias.models.split import SplitModel
from fl_debias.protocol.private.releases import NoisyHits
from strategies.phases.private.budget import noise_for
from strategies.phases.private.estimates import estimate, not_negative
from strategies.session import Made, Session

_PARTS = {"": False, "held_out_": True}  # of a result: the keys' prefix, and whose rows they count
_CLEAR = 2.5  # deviations of its noise, by which a group's size must stand out


def score(session: Session, stage: Stage, made: Made) -> None:
    """Clients that missed a stored stage are asked again, and their counts are added to it."""
    config, folder, schema = session.config, session.folder, session.federation.schema
    result, unscored = folder.result(stage.name) or {}, folder.unscored(stage.name)
    if result and (stage.is_baseline or not unscored):
        return
    weights, quorum = snapshot(made.model.eval()), 0 if result else None
    if not stage.is_baseline:
        SavedModel(config.model, schema, weights, made.plan).save(folder.models / stage.name)
    request = NoisyHits(
        stage=stage.name,
        plan=made.plan,
        model=weights,
        counts=session.counts,
        late=session.late,
        noise=noise_for(config, "hits"),
    )
    clients: Json = result.get("clients", {})
    for part, is_held_out in _PARTS.items():
        if asked := [name for name in unscored if (name in session.held_out) == is_held_out]:
            sums, deviation, heard = estimate(
                session, request, f"Scoring '{stage.name}'", asked, quorum
            )
            clients |= {name: {} for name in heard}
            before = result.get(f"{part}noised", {"noise": 0})
            if any(own.any() for own in sums.values()):  # a latecomer joins no secure sum
                added = {k: (v + torch.tensor(before.get(k, 0))).tolist() for k, v in sums.items()}
                result[f"{part}noised"] = added | {
                    "noise": (before["noise"] ** 2 + deviation**2) ** 0.5
                }
    first = folder.result(GLOBAL.name) or result
    for part in _PARTS:
        if noised := result.get(f"{part}noised"):
            result[f"{part}counts"] = _counts(noised, first.get(f"{part}noised") or noised)

    network = SplitModel(made.model.extractor, made.model.head)  # without decision offsets
    result |= {
        "clients": {name: {} for name in session.federation.sizes if name in clients},
        "late": session.late,
        "held_out": session.held_out,
        "biases": list(schema.biases),
        "parameters": count_parameters(network),
        "macs": count_macs(network.eval(), example_inputs(schema)),
    }
    folder.write_result(stage.name, result)


def _counts(noised: Json, first: Json) -> Json:
    """Hits and rows. A group that the noise drowns is left out, of every stage alike."""
    counts = {}
    for split in ("validation", "test"):
        is_clear = torch.tensor(first[split]).sum(0) > _CLEAR * 2**0.5 * first["noise"]
        if split == "test" and not is_clear.any():
            is_clear = ~is_clear
        right, wrong = (_whole(own, is_clear) for own in torch.tensor(noised[split]))
        counts[split] = torch.stack([right, right + wrong])
    if len(right) == 2:
        counts["predicted"] = right + wrong.flip(0)
    return {name: table.tolist() for name, table in counts.items()}


def _whole(noised: Tensor, is_clear: Tensor) -> Tensor:
    counts = torch.zeros(noised.shape, dtype=torch.long)
    counts[is_clear] = not_negative(noised[is_clear]).round().long()
    return counts
