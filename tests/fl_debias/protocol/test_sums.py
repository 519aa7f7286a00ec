"""Fixed-point sums: the same bits however they are added, and never a wrapped one."""

from dataclasses import dataclass

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fl_debias.base.errors import RunError
from fl_debias.data.sources import MAX_CLIENTS
from fl_debias.protocol.averaging import ModelSums
from fl_debias.protocol.envelopes import Reply
from fl_debias.protocol.sums import (
    CAPACITY,
    Changes,
    Counts,
    Numbers,
    Sum,
    Total,
    decode,
    encode,
    fits,
)
from strategies.federation.tally import Tally


@dataclass(frozen=True)
class Mixed(Sum):
    compact: Changes
    wide: Numbers
    whole: Counts


def mixed(compact=(0.0,), wide=(0.0,), whole=(0,)):
    compact, wide = (torch.as_tensor(v, dtype=torch.float64) for v in (compact, wide))
    return Mixed({"a": compact}, {"a": wide}, torch.as_tensor(whole))


def added(parts):
    return decode(sum(encode(part, parts[0], len(parts)) for part in parts), parts[0])


def spread(generator, *shape, smallest, largest):
    """Of either sign, and of every magnitude between two powers of ten."""
    exponents = torch.rand(shape, generator=generator).double() * (largest - smallest) + smallest
    return 10**exponents * torch.randn(shape, generator=generator).sign()


@given(st.integers(0, 2**32), st.integers(2, 40), st.data())
def test_a_sum_does_not_depend_on_order_or_grouping(seed, clients, data):
    generator = torch.Generator().manual_seed(seed)
    parts = [
        mixed(
            *spread(generator, 2, 50, smallest=-12, largest=5),
            torch.randint(2**50, (3,), generator=generator),
        )
        for _ in range(clients)
    ]
    words = [encode(part, parts[0], clients) for part in parts]
    order = data.draw(st.permutations(range(clients)))
    nodes = data.draw(st.lists(st.integers(0, 5), min_size=clients, max_size=clients))
    tally = Tally("test", clients, 1, lambda senders, reply: reply.tensors)
    for node in dict.fromkeys(nodes):
        own = [at for at in order if nodes[at] == node]
        tally.take(list(map(str, own)), Reply(tensors={"sums": sum(words[at] for at in own)}))
    assert torch.equal(tally.total["sums"], sum(words))

    total, exact = (
        decode(tally.total["sums"], parts[0]),
        torch.stack([p.compact["a"] for p in parts]),
    )
    assert (total.compact["a"] - exact.sum(0)).abs().max() < clients * 2.0**-36
    assert total.whole.tolist() == sum(part.whole for part in parts).tolist()
    # The same numbers as floats do depend on it, so this test could fail.
    assert clients < 10 or not torch.equal(sum(exact), sum(exact.flip(0)))


@given(
    st.integers(1, MAX_CLIENTS),
    st.sampled_from([-1, 1]),
    st.sampled_from(["compact", "wide", "whole"]),
)
def test_a_value_out_of_range_is_refused_and_the_largest_sum_does_not_wrap(among, sign, name):
    limit = CAPACITY / among / (2**36 if name == "compact" else 1)
    kind = int if name == "whole" else float
    with pytest.raises(RunError, match=f"'{name}.*too large"):
        encode(mixed(**{name: [kind(sign * limit * 1.001)]}), mixed(), among)
    words = encode(mixed(**{name: [kind(sign * limit * 0.999)]}), mixed(), among)
    (total,) = [v for k, (v, _) in decode(words * among, mixed()).parts().items() if name in k]
    assert float(total) == pytest.approx(sign * limit * 0.999 * among)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("name", ["compact", "wide"])
def test_a_value_that_is_not_finite_is_refused(name, value):
    with pytest.raises(RunError, match="NaN or infinite"):
        encode(mixed(**{name: [value]}), mixed(), 1)


@pytest.mark.parametrize("refused", [mixed([torch.nan], [1], [1]), mixed([1], [1], [CAPACITY])])
def test_a_refused_client_leaves_no_trace_in_a_nodes_total(refused):
    total = Total(mixed(), among=3)
    total.add(mixed([0.5], [2.25], [2**55 + 1]))
    with pytest.raises(RunError):
        total.add(refused)
    total.add(mixed([-2], [1e9], [2]))
    assert torch.equal(total.words, encode(mixed([-1.5], [1e9 + 2.25], [2**55 + 3]), mixed(), 3))


def test_the_server_refuses_words_that_could_wrap():
    assert fits(torch.tensor([CAPACITY // 2, -CAPACITY // 2]), 2, 4)
    assert not fits(torch.tensor([CAPACITY // 2 + 1]), 2, 4)
    assert not fits(torch.tensor([-(2**63)]), 4, 4)


def test_a_reply_of_another_shape_is_refused_by_its_client():
    with pytest.raises(RunError, match=r"'wide/a' has shape \[2\], not \[1\]"):
        encode(mixed(wide=[1, 2]), mixed(), 1)
    with pytest.raises(RunError, match="missing or unexpected entry, 'compact/a'"):
        encode(Mixed({}, mixed().wide, mixed().whole), mixed(), 1)


@given(st.integers(0, 2**32))
def test_small_gradients_keep_their_precision(seed):
    generator = torch.Generator().manual_seed(seed)
    gradients = spread(generator, 20, 100, smallest=-9, largest=-7).abs().float().double() / 20
    total = added([mixed(wide=own) for own in gradients]).wide["a"]
    torch.testing.assert_close(total, gradients.sum(0), rtol=2e-6, atol=0)


@given(st.integers(0, 2**32))
def test_a_column_near_1e9_keeps_its_mean_and_deviation(seed):
    column = 1e9 + torch.randn(20, 500, generator=torch.Generator().manual_seed(seed)).double()
    mean = added([mixed(wide=[own.sum()]) for own in column]).wide["a"] / column.numel()
    squares = added([mixed(wide=[(own - mean).square().sum()]) for own in column]).wide["a"]
    assert float(mean - column.mean()) == pytest.approx(0, abs=1e-6)
    assert float(squares / column.numel()) == pytest.approx(float(column.var(correction=0)))


def test_models_average_by_share_and_what_nobody_changed_stays_exact():
    fixed = {
        "mask": torch.tensor([0, -torch.inf]),
        "tiny": torch.tensor(1e-30),
        "id": torch.tensor(2**60 + 1),
    }
    before = fixed | {"var": torch.tensor(0.5), "batches": torch.tensor(1)}
    parts = [
        ModelSums.of(
            before, fixed | {"var": torch.tensor(var), "batches": torch.tensor(n)}, n, share
        )
        for var, n, share in ((1.0, 2, 0.1), (5.0, 7, 0.3))  # the other clients are away
    ]
    expected = fixed | {"var": torch.tensor(4.0), "batches": torch.tensor(6)}
    torch.testing.assert_close(added(parts).mean(before), expected, rtol=0, atol=0)
    assert added(parts).mean_loss == pytest.approx(5.75)
