"""A client's part in start-up."""

from clients.node.client import Client
from fl_debias.preflight import group_counts
from fl_debias.protocol.startup import CountGroups, Describe, Description, GroupSums


def describe(client: Client, question: Describe) -> Description:
    return Description(client.name, client.shard.describe())


def count(client: Client, request: CountGroups) -> GroupSums:
    return GroupSums(group_counts(client.data.train, client.run.schema))
