"""Whole runs, through the real phases of server and clients."""

import json
import re
import shutil

import pytest
import torch

from clients.phases import own as own_models
from fl_debias import load_model, personalize
from fl_debias.base import storage
from fl_debias.base.errors import UserError
from fl_debias.commands.runs import reopen_to_prune
from fl_debias.config.layers import read_overrides
from fl_debias.folders.run import RunFolder
from fl_debias.preflight import survey
from tests.support import layouts
from tests.support.grid import (
    LocalGrid,
    clients_of,
    kind_of,
)
from tests.support.runs import (
    QUICK,
    TRAINING_ONLY,
    finish,
    prepare,
    private_state,
    run,
    same,
    weights,
)

STAGE_KEYS = {
    "accuracy",
    "balanced_accuracy",
    "worst_group_accuracy",
    "personalized_accuracy",
    "parameters",
    "macs",
}


def clients_data(folder):
    found = survey(folder.config())
    return {name: shard.encode(found.schema) for name, shard in found.shards.items()}


def predictions(model, samples):
    return model(samples.fetch(torch.arange(len(samples)))).argmax(1)


def test_the_run_folder(finished):
    summary = json.loads(finished.summary_file.read_text())
    assert (summary["format"], summary["status"], summary["rounds"]) == (2, "completed", 3)
    assert list(summary["stages"]) == ["global", "pruned", "finetuned"]
    assert all(scores.keys() >= STAGE_KEYS for scores in summary["stages"].values())
    assert summary["stages"]["pruned"]["parameters"] < summary["stages"]["global"]["parameters"]
    curve = [row for row in finished.metrics() if row["phase"] == "train"]
    assert [row["round"] for row in curve if {"loss", "personalized_accuracy"} <= row.keys()] == [
        1,
        2,
        3,
    ]
    page = finished.report_file.read_text()
    assert page.count('src="data:image/png') == 11
    assert not re.search(r'(src|href)="(?!data:)', page)


@pytest.mark.parametrize("stage", ["global", "pruned", "finetuned"])
def test_the_stored_models_give_the_reported_figures(finished, stage):
    shared, groups, own = load_model(finished.path, stage), {}, []
    for name, data in clients_data(finished).items():
        test = data.test
        own += (predictions(load_model(finished.path, stage, name), test) == test.labels).tolist()
        for label, bias, guess in zip(
            test.labels, test.biases, predictions(shared, test), strict=True
        ):
            groups.setdefault((int(label), int(bias)), []).append(bool(guess == label))
    each = [sum(hits) / len(hits) for hits in groups.values()]
    scores = finished.summary()["stages"][stage]
    assert scores["balanced_accuracy"] == pytest.approx(sum(each) / len(each))
    assert scores["worst_group_accuracy"] == min(each)
    assert scores["personalized_accuracy"] == pytest.approx(sum(own) / len(own), abs=1e-3)
    assert scores["parameters"] == sum(p.numel() for p in shared.parameters())


def test_prbm_follows_the_pruning(finished, tmp_path, monkeypatch):
    monkeypatch.setattr(own_models, "calibrate", lambda model, samples, offset, *_: offset)
    folder = RunFolder(shutil.copytree(finished.path, tmp_path / "run"))
    (folder.results / "pruned.json").unlink()
    own = finish(folder).clients / "0/personal/pruned.safetensors"
    # The head's surviving columns show which features stayed.
    whole, smaller = (weights(folder, stage)["head.weight"].T for stage in ("global", "pruned"))
    kept = (whole[:, None] == smaller).all(2).any(1)
    assert 0 < kept.sum() < len(kept)
    prbm = private_state(folder)["plugins/dbe/prbm"]
    assert torch.equal(storage.read_tensors(own)[0]["offset"], prbm[kept])


@pytest.mark.parametrize("nodes", [1, 2])
def test_weights_do_not_depend_on_how_clients_share_messages(finished, tmp_path, nodes):
    sizes = set()
    grid = LocalGrid(
        nodes, lambda m, reply: sizes.add(len(clients_of(m)) if m.content else 0) or reply
    )
    folder = grid.finish(prepare(tmp_path, *QUICK))
    assert 4 - nodes in sizes
    assert same(weights(folder, "finetuned"), weights(finished, "finetuned"))
    assert folder.summary()["stages"] == finished.summary()["stages"]


def test_an_inline_run_leaves_the_callers_threads_and_random_state(tmp_path):
    folder, state = (
        prepare(tmp_path, *TRAINING_ONLY, "rounds=1", "threads=2"),
        torch.get_rng_state(),
    )
    finish(folder)
    assert (torch.get_num_threads(), torch.equal(torch.get_rng_state(), state)) == (1, True)


def test_pruning_later_equals_pruning_at_once_and_keeps_earlier_results(finished, tmp_path):
    folder = run(tmp_path / "run", *TRAINING_ONLY)
    for _ in range(2):
        settings = read_overrides(word for word in QUICK if word.startswith("bise."))
        earlier = reopen_to_prune(folder, settings)
        finish(folder)
        assert same(weights(folder, "finetuned"), weights(finished, "finetuned"))
    assert list(RunFolder(earlier.with_name("1")).summary()["stages"]) == ["global"]
    assert same(
        load_model(earlier, client="1").state_dict(),
        load_model(finished.path, client="1").state_dict(),
    )


def test_a_refused_prune_changes_nothing(finished, tmp_path):
    folder = RunFolder(shutil.copytree(finished.path, tmp_path / "run"))
    with pytest.raises(UserError, match=r"cannot change 'train\.lr'"):
        reopen_to_prune(folder, {"train.lr": "1"})
    assert folder.summary() == finished.summary()


@pytest.mark.parametrize("where", ["federated", "central"])
def test_baselines_and_inferred_bias(tmp_path, where):
    names = ["random", "magnitude", "last-layer", "finetune-only", "reweighted"]
    settings = [word for word in QUICK if where == "federated" or "finetune.rounds" not in word]
    extra = (
        f"bise.where={where}",
        f"bise.baselines={','.join(names)}",
        "bise.bias_labels=false",
        "bise.select=best",
    )
    folder = run(tmp_path, *settings, *extra)
    summary = folder.summary()
    stages, baselines = summary["stages"], summary["baselines"]
    assert list(baselines) == names
    assert (
        baselines["random"]["parameters"]
        == baselines["magnitude"]["parameters"]
        == stages["pruned"]["parameters"]
    )
    worst_stage = min(stages[name]["balanced_accuracy"] for name in ("pruned", "finetuned"))
    wins = re.findall(
        r"A baseline wins: .*? reaches balanced accuracy ([\d.]+)%", folder.report_file.read_text()
    )
    assert wins
    assert all(float(figure) > 100 * worst_stage + 1 for figure in wins)
    last_layer = storage.read_tensors(max((folder.checkpoints / "last-layer").iterdir()))[0]
    assert {k for k, v in weights(folder).items() if not torch.equal(v, last_layer[k])} == {
        "head.weight",
        "head.bias",
    }


def test_a_harmed_model_is_not_served(tmp_path):
    folder = run(
        tmp_path,
        *QUICK,
        "bise.initial_logit=0",
        "bise.steps=1",
        "bise.gamma=1000",
        "bise.finetune.enabled=false",
        "bise.baselines=last-layer",
    )
    assert folder.summary()["chosen"] == "global"
    assert "Use the global model." in folder.report_file.read_text()


def test_central_bise_on_the_operators_own_data(mnist_folder, tmp_path):
    routes = set()

    def watch(message, reply):
        routes.add(kind_of(message))
        return reply

    settings = [word for word in QUICK if "finetune.rounds" not in word]
    data = (
        f"data.path={mnist_folder}",
        "data.rho=0.8",
        "bise.where=central",
        f"bise.data_path={mnist_folder}",
    )
    folder = run(tmp_path / "run", *settings, *data, preset="biased-mnist", intercept=watch)
    assert "finetuned" in folder.summary()["stages"]
    assert not routes & {"TrainProbes", "MaskGradient", "Finetune"}


def test_sampled_clients_follow_the_seed(tmp_path):
    def sampled(seed, name):
        seen = []

        def watch(message, reply):
            seen.append((kind_of(message), message.content and clients_of(message)[0]))
            return reply

        run(
            tmp_path / name,
            *TRAINING_ONLY,
            "clients=8",
            "participation=0.25",
            f"seed={seed}",
            intercept=watch,
        )
        return [node for route, node in seen if route == "Train"]

    first = sampled(0, "a")
    assert len(first) == 6 >= len(set(first)) > 2
    assert first == sampled(0, "b") != sampled(1, "c")


def test_a_late_client_gains_from_calibration_alone(tmp_path):
    folder = run(
        tmp_path,
        *TRAINING_ONLY,
        "clients=5",
        "late_clients=1",
        "partition.kind=pathological",
        "partition.classes=4",
    )
    data, shared = clients_data(folder)["4"], load_model(tmp_path)
    assert not list((folder.clients / "4").glob("state-*"))
    joined = personalize(shared, data.train.fetch(torch.arange(len(data.train))), data.train.labels)
    before, after = (
        float((predictions(m, data.test) == data.test.labels).float().mean())
        for m in (shared, joined)
    )
    assert folder.summary()["stages"]["global"]["late_client_accuracy"] == pytest.approx(
        after, abs=0.01
    )
    assert after > before + 0.05


def test_tiny_clients_with_awkward_names_train_a_batchnorm_model(mnist_folder, tmp_path):
    owners = ["../x", *["<script>"] * 3, *["=1+1"] * 33, *["big"] * 23]
    lines = [f"{row},{owner},train" for row, owner in enumerate(owners)] + [
        f"{row},big,test" for row in range(60, 70)
    ]
    (tmp_path / "split.csv").write_text("\n".join(["index,client,split", *lines]))
    settings = [word for word in QUICK if not word.startswith(("clients", "model."))]
    data = (
        f"data.path={mnist_folder}",
        "data.rho=0.8",
        "data.validation=0",
        "partition.file=split.csv",
    )
    folder = run(
        tmp_path / "run",
        *settings,
        *data,
        "rounds=1",
        "train.batch_size=32",
        "model.name=mobilenet-v2",
        "bise.steps=1",
        preset="biased-mnist",
    )
    state = weights(folder)
    assert {v.dtype for k, v in state.items() if k.endswith("num_batches_tracked")} == {torch.int64}
    assert all(v.abs().sum() > 0 for k, v in state.items() if k.endswith("running_mean"))
    assert len(list(folder.clients.glob("*/state-*"))) == 4
    assert {path.name for path in tmp_path.iterdir()} == {"run", "split.csv"}
    assert "<script>" not in folder.report_file.read_text()


@pytest.mark.parametrize(
    "name", ["biased-mnist", "multicolor-mnist", "corrupted-cifar10", "celeba", "civilcomments"]
)
def test_each_bise_paper_preset_runs_federated(name, mnist_folder, tmp_path):
    data = tmp_path / "data"
    path, *own = {
        "biased-mnist": lambda: (mnist_folder, "data.rho=0.85", "data.share=0.15"),
        "multicolor-mnist": lambda: (mnist_folder, "data.rho=0.9"),
        "corrupted-cifar10": lambda: (layouts.corrupted_cifar(data), "model.pretrained=null"),
        "celeba": lambda: (layouts.celeba(data), "data.image_size=32", "model.pretrained=null"),
        "civilcomments": lambda: (
            layouts.civilcomments(data),
            f"model.pretrained={layouts.tiny_bert(tmp_path / 'bert')}",
        ),
    }[name]()
    short = (
        *("clients=2", "rounds=1", "analysis=false", "bise.epochs=2", "bise.probe_epochs=1"),
        *("bise.baselines=[]", "bise.finetune.steps=1", "bise.finetune.batch_size=8"),
    )
    folder = run(tmp_path / "run", f"data.path={path}", *own, *short, preset=f"bise-paper-{name}")
    stages = folder.summary()["stages"]
    assert (
        stages["finetuned"]["parameters"]
        == stages["pruned"]["parameters"]
        < stages["global"]["parameters"]
    )
    assert ("pattern_accuracy" in stages["pruned"]) == (name == "multicolor-mnist")
