"""Orders and replies as Flower records."""

import json
from typing import Any

import safetensors.numpy
import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, RecordDict

from fl_debias.base.tensors import Tensors
from fl_debias.protocol.envelopes import T, pack, unpack

HELD = 100  # the code of the error with which a site asks for an order to be sent again later

_DIGITS = 6  # of a tensor's place, before its name: safetensors does not keep the order


def to_arrays(tensors: Tensors) -> ArrayRecord:
    """All in one array, since between machines Flower makes two requests for each."""
    data = safetensors.numpy.save(
        {
            f"{place:0{_DIGITS}}{name}": value.detach().cpu().contiguous().numpy()
            for place, (name, value) in enumerate(tensors.items())
        }
    )
    return ArrayRecord({"all": Array("uint8", (len(data),), "safetensors", data)})


def to_tensors(record: ArrayRecord) -> Tensors:
    try:
        arrays = safetensors.numpy.load(record["all"].data)
    except safetensors.SafetensorError as error:
        raise ValueError(error) from error
    return {key[_DIGITS:]: torch.from_numpy(arrays[key]) for key in sorted(arrays)}


def to_records(content: Any) -> RecordDict:
    plain, tensors = pack(content)
    config = ConfigRecord({"json": json.dumps(plain)})
    return RecordDict({"arrays": to_arrays(tensors), "config": config})


def from_records(kind: type[T], records: RecordDict) -> T:
    plain = json.loads(str(records.config_records["config"]["json"]))
    return unpack(kind, plain, to_tensors(records.array_records["arrays"]))
