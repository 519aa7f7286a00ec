"""Orders and replies as Flower records."""

import json
from typing import Any

import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, RecordDict

from fl_debias.base.tensors import Tensors
from fl_debias.protocol.envelopes import T, pack, unpack


def to_arrays(tensors: Tensors) -> ArrayRecord:
    arrays = {k: Array(v.detach().cpu().contiguous().numpy()) for k, v in tensors.items()}
    return ArrayRecord(arrays)


def to_tensors(record: ArrayRecord) -> Tensors:
    # Flower reads arrays with allow_pickle=False.
    return {name: torch.from_numpy(array.numpy()) for name, array in record.items()}


def to_records(content: Any) -> RecordDict:
    plain, tensors = pack(content)
    config = ConfigRecord({"json": json.dumps(plain)})
    return RecordDict({"arrays": to_arrays(tensors), "config": config})


def from_records(kind: type[T], records: RecordDict) -> T:
    plain = json.loads(str(records.config_records["config"]["json"]))
    return unpack(kind, plain, to_tensors(records.array_records["arrays"]))
