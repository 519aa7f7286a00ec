"""A program written against the first release, which uses each of its public names.

python script.py FOLDER, for a folder of the fixtures. It prints what it found, as JSON.
"""

import json
import sys
import tempfile
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import TensorDataset

import fl_debias
from bise_pruning import BiseError, Extraction, FinetuneSettings, SearchSettings, extract, load
from fl_debias import Predictor, RunError, UserError, load_model, personalize
from fl_debias.algorithms import base


def network():
    return nn.Sequential(nn.Linear(6, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 2))


def numbers(rows, columns):
    return torch.arange(rows * columns).view(rows, columns).float().sin()


def extraction():
    torch.manual_seed(0)
    labels = torch.arange(96) % 2
    data = TensorDataset(numbers(96, 6) + labels[:, None], labels, labels ^ (torch.arange(96) < 20))
    return extract(
        network(),
        data,
        "3",
        validation=data,
        settings=SearchSettings(steps=10),
        finetune=FinetuneSettings(steps=3, batch_size=8, optimizer="adam"),
        identifier=None,
        seed=1,
        gamma=2,
    )


def raises(kind, call):
    try:
        call()
    except kind:
        return True
    return False


def main(folder):
    run, found = folder / "finished", {}
    for stage in (None, "global", "pruned", "finetuned"):
        for client in (None, "north"):
            predictions = Predictor(run, stage=stage, client=client).predict(folder / "visits.csv")
            found[f"{stage} {client}"] = predictions.probabilities[:8, 0].tolist()
    row = Predictor(str(run)).predict([{"weight": 80, "visits": 2, "ward": "ear"}])
    assert (list(row.rows), row.classes) == (["1"], ["no", "yes"])
    assert row.to_csv().splitlines()[1].startswith(f"1,{row.labels[0]},")

    shared, inputs = load_model(run, stage="global", client=None), numbers(12, 4)
    assert torch.equal(shared.head(shared.extractor(inputs)), shared(inputs))
    own = personalize(shared, inputs=inputs, labels=(torch.arange(12) < 3).long())
    found["personalized"] = own(inputs).softmax(1)[:, 0].tolist()
    found["loaded"] = load(network(), folder / "pruned.safetensors")(numbers(4, 6))[:, 0].tolist()

    result = extraction()
    assert isinstance(result, Extraction)
    assert result.sparsity == 1 - result.parameters[1] / result.parameters[0]
    assert result.macs[1] <= result.macs[0]
    assert result.pruned[0].out_features == int(result.masks["0"].sum())
    assert (result.left_whole, type(result.plan), result.samples_processed > 0) == ({}, dict, True)
    with tempfile.TemporaryDirectory() as scratch:
        result.save(path := Path(scratch, "again.safetensors"))
        assert torch.equal(load(network(), path)(numbers(4, 6)), result.model(numbers(4, 6)))

    assert SearchSettings.paper(epochs=2).schedule == "epochs"
    assert raises(BiseError, lambda: extract(network(), []))
    assert raises(UserError, lambda: load_model(run, client="nobody"))
    assert not issubclass(RunError, UserError)
    for name in ("Algorithm", "Phase", "Plugin", "ServerPlugin", "Settings", "Step", "Update"):
        assert getattr(fl_debias, name) is getattr(base, name)
    return found


if __name__ == "__main__":
    print(json.dumps(main(Path(sys.argv[1]))))
