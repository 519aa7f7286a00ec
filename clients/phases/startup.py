"""A client's part in start-up."""

from clients.node.client import Client
from clients.phases.private.startup import form_only
from fl_debias.base.errors import UserError
from fl_debias.data.tables.cells import category_key
from fl_debias.preflight import group_counts
from fl_debias.protocol.startup import CountGroups, Describe, Description, GroupSums
from fl_debias.protocol.statistics import Measure, StatisticSums, names_only


def describe(client: Client, question: Describe) -> Description:
    own = client.shard.describe()
    if not ((privacy := client.config.privacy).secure or privacy.is_private):
        return Description(client.name, own)
    classes = client.config.data.classes
    if classes and set(map(category_key, own["labels"])) - set(map(category_key, classes)):
        raise UserError("it has labels outside data.classes.")
    shown = {"labels": classes or own["labels"], "biases": own["biases"], "sizes": own["sizes"]}
    shown |= form_only(client, own) if privacy.is_private else {"inputs": names_only(own["inputs"])}
    return Description(client.name, shown)


def measure(client: Client, request: Measure) -> StatisticSums:
    return request.part(client.shard.describe()["inputs"])


def count(client: Client, request: CountGroups) -> GroupSums:
    return GroupSums(group_counts(client.data.train, client.run.schema))
