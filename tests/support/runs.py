"""Whole runs in this process."""

import io

import torch

from fl_debias.base import storage
from fl_debias.base.console import plain_console
from fl_debias.commands.inline import run_inline
from fl_debias.config.layers import read_overrides
from fl_debias.config.resolve import resolve
from fl_debias.preflight import survey
from tests.support.grid import LocalGrid

TRAINING = ("rounds=3", "clients=3", "model.width=0.25", "analysis=false")
TRAINING_ONLY = (*TRAINING, "bise.enabled=false")
QUICK = (
    *TRAINING,
    *(
        "bise.steps=4",
        "bise.batch_size=48",
        "bise.lr=1",
        "bise.probe_epochs=1",
        "bise.baselines=[]",
    ),
    *("bise.finetune.steps=6", "bise.finetune.rounds=3"),
)


def prepare(out, *settings, preset="demo"):
    return survey(resolve(preset, read_overrides(settings))).create_folder(out)


def finish(folder, intercept=None):
    """Inline; or, to `intercept` its messages, through a grid with a node for each client."""
    if intercept:
        return LocalGrid(folder.config().clients, intercept).finish(folder)
    run_inline(folder, plain_console(file=io.StringIO()))
    return folder


def run(out, *settings, preset="demo", intercept=None):
    return finish(prepare(out, *settings, preset=preset), intercept)


def weights(folder, stage="global"):
    return storage.read_tensors(folder.models / f"{stage}.safetensors")[0]


def same(one, other):
    return one.keys() == other.keys() and all(torch.equal(one[key], other[key]) for key in one)


def private_state(folder, client="0"):
    return storage.read_tensors(max((folder.clients / client).glob("state-*")))[0]
