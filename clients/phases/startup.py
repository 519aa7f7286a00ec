"""A client's part in start-up."""

from collections.abc import Callable
from typing import Any

from clients.node.client import Client
from clients.phases import secure
from fl_debias.base.errors import UserError
from fl_debias.base.tensors import Tensors
from fl_debias.preflight import group_counts
from fl_debias.protocol.requests import Sizes
from fl_debias.protocol.startup import (
    Compare,
    CountGroups,
    Describe,
    Description,
    Findings,
    Histograms,
    Measure,
)
from fl_debias.startup import figures, names
from fl_debias.startup.differences import unit_factors
from fl_debias.startup.rows import is_unnamed

_NEIGHBOURS = 8  # on each side, in the order of their names, may vouch for a client's values
_MOST_LEFT_OUT = 0.05  # of a client's rows, for having a label without a name


def describe(client: Client, question: Describe) -> Description:
    config, privacy, guard = client.config, client.config.privacy, None
    if client.is_real or privacy.secure or privacy.is_private:
        secrets, vouchers = _secrets(client), question.vouchers
        guard = names.Guard(client.name, client.is_real, privacy.is_private, secrets, vouchers)
    return Description(client.name, names.describe(client.shard, config, guard))


def _secrets(client: Client) -> dict[str, bytes]:
    if not client.config.privacy.secure:
        return {}
    ring = sorted(client.run.briefing.keys)
    at, steps = ring.index(client.name), range(-_NEIGHBOURS, _NEIGHBOURS + 1)
    near = {ring[(at + step) % len(ring)] for step in steps}
    return secure.common_secrets(client, sorted(near - {client.name}))


def measure(client: Client, request: Measure) -> Tensors:
    return figures.measure(client.shard, client.run.schema, client.name, request)


def histograms(client: Client, request: Histograms) -> Tensors:
    return figures.histograms(client.shard, request, client.shard.train)


def compare(client: Client, question: Compare) -> Findings:
    shard, schema, dataset = client.shard, client.run.schema, client.shard.dataset
    if client.is_real and schema.task.reads == "names":
        labelled = (dataset.labels.codes >= 0).nonzero()[0]
        left_out = is_unnamed(dataset.labels, schema.labels, labelled).sum()
        if left_out > max(names.FEW_PEOPLE, _MOST_LEFT_OUT * len(labelled)):
            raise UserError(
                "many of its rows have labels that too few people hold for them to be named. "
                "List all the classes in data.classes."
            )
    factors = unit_factors(shard, question)
    if client.config.privacy.is_private:
        return Findings(Sizes(0, 0, 0), 0, factors)
    sizes = Sizes(len(shard.train), len(shard.validation), len(shard.test))
    return Findings(sizes, len(dataset.notes) * client.is_real, factors)


def count(client: Client, request: CountGroups) -> Tensors:
    train = client.data.train
    if train.codes.shape[1] > request.answers:
        raise UserError("its rows have more labels than the request allows for.")
    return {"rows": group_counts(train, client.run.schema)}


HANDLERS: dict[type[Any], Callable[[Client, Any], Any]] = {
    Describe: describe,
    Measure: measure,
    Histograms: histograms,
    Compare: compare,
    CountGroups: count,
}
