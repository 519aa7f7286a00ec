"""What travels between server and client, and its form as Flower records."""

import json
from dataclasses import dataclass, field

import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, RecordDict

from fl_debias.base.storage import Json
from fl_debias.base.tensors import Tensors

BAD_DATA = 100  # an error code beyond Flower's own: the fault is in a client's data or set-up


@dataclass
class Packet:
    """A message's content: JSON fields, and sections of named tensors."""

    fields: Json = field(default_factory=dict)
    sections: dict[str, Tensors] = field(default_factory=dict)

    @property
    def size(self) -> int:
        """Bytes of tensors."""
        return sum(t.nbytes for tensors in self.sections.values() for t in tensors.values())


def to_record(tensors: Tensors) -> ArrayRecord:
    arrays = {k: Array(v.detach().cpu().contiguous().numpy()) for k, v in tensors.items()}
    return ArrayRecord(arrays)


def to_tensors(record: ArrayRecord) -> Tensors:
    # Flower reads arrays with allow_pickle=False.
    return {name: torch.from_numpy(array.numpy()) for name, array in record.items()}


class Packer:
    """Encodes each section once, however many of a round's packets share it."""

    def __init__(self) -> None:
        self._records: dict[int, tuple[Tensors, ArrayRecord]] = {}

    def pack(self, packet: Packet) -> RecordDict:
        content = RecordDict({"fields": ConfigRecord({"json": json.dumps(packet.fields)})})
        for name, tensors in packet.sections.items():
            if id(tensors) not in self._records:
                self._records[id(tensors)] = tensors, to_record(tensors)
            content[name] = self._records[id(tensors)][1]
        return content


def unpack(content: RecordDict) -> Packet:
    fields = json.loads(str(content.config_records["fields"]["json"]))
    if not isinstance(fields, dict):
        raise TypeError("The fields are not a JSON object.")
    return Packet(fields, {k: to_tensors(v) for k, v in content.array_records.items()})
