"""A stage's answers on the test rows. They stay on the client, for later stages to be compared."""

from pathlib import Path

from torch import Tensor

from clients.node.client import Client
from fl_debias.base import storage
from fl_debias.debiasing.stages import STAGES


def keep_logits(client: Client, stage: str, logits: Tensor) -> None:
    answers = {"labels": logits.argmax(1)} | ({"logits": logits} if logits.shape[1] == 2 else {})
    storage.write_tensors(_file(client, stage), answers, may_wait=True)


def kept_labels(client: Client, stage: str) -> Tensor | None:
    path = _file(client, stage)
    return storage.read_tensors(path)[0]["labels"] if path.exists() else None


def kept_logits(client: Client, stage: str) -> Tensor:
    """Only of two classes."""
    return storage.read_tensors(_file(client, stage))[0]["logits"]


def _file(client: Client, stage: str) -> Path:
    return client.folder / "answers" / f"{STAGES[stage].name}.safetensors"
