import pytest
import torch
from flwr.app import Array, ArrayRecord

from fl_debias.protocol.wire import to_arrays, to_tensors


def test_tensors_travel_as_one_array_and_keep_their_order_types_and_values():
    tied = torch.arange(6.0).reshape(2, 3)
    sent = {
        "z": tied,
        "tied": tied,
        "turned": tied.T,
        "flag": torch.tensor([True, False, True]),
        "count": torch.tensor(-(2**62)),
        "none": torch.zeros(0, 4),
        "images": torch.rand(2, 3, 2, 2).contiguous(memory_format=torch.channels_last),
    } | {str(number): torch.tensor([number]) for number in range(12, 0, -1)}
    record = to_arrays(sent)
    received = to_tensors(record)
    assert len(record) == 1
    assert list(received) == list(sent)
    torch.testing.assert_close(received, sent, rtol=0, atol=0)
    assert to_tensors(to_arrays({})) == {}


def test_damaged_bytes_are_a_value_error():
    data = to_arrays({"sums": torch.arange(9)})["all"].data[:-8]
    with pytest.raises(ValueError, match="deserializing"):
        to_tensors(ArrayRecord({"all": Array("uint8", (len(data),), "safetensors", data)}))
