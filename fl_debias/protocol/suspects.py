"""The search for a shortcut that nobody has named."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fl_debias.base.tensors import Tensors
from fl_debias.data.dataset import Schema
from fl_debias.protocol.identifier import CountStandIns, GroupSums
from fl_debias.protocol.requests import BadReply, Request, Sizes
from fl_debias.protocol.sums import Counts, Numbers, Sum, zeros

CLUSTERS = "(clusters)"  # as an attribute
# Along the first axis of an attribute's table, whose others are the code and the value.
MOMENTS = "rows", "scores", "squares", "losses", "hits"


@dataclass(frozen=True)
class Clustering:
    """The features are those of the model before training, so they owe nothing to the labels."""

    untrained: Tensors
    centres: Tensor  # none where clusters are not wanted


@dataclass(frozen=True)
class ClusterSums(Sum):
    rows: Counts
    values: Numbers  # "totals": of the features in each cluster


@dataclass(frozen=True)
class Cluster(Clustering, Request[ClusterSums]):
    """The size and the total features of each cluster of rows, but for small ones."""

    def layout(self, schema: Schema) -> ClusterSums:
        return ClusterSums(zeros(len(self.centres)), {"totals": self.centres})

    def check(self, sums: ClusterSums, sizes: Sizes) -> None:
        if (sums.rows < 0).any() or sums.rows.sum() > sizes.train:
            raise BadReply("its clusters are impossible.")


@dataclass(frozen=True)
class Evidence(Sum):
    tables: Numbers  # for each attribute
    site: Numbers  # what tests the site, and yet holds no site's own table


@dataclass(frozen=True)
class Examine(Clustering, Request[Evidence]):
    """The rows and the model's losses, by label and by each possible shortcut."""

    model: Tensors

    def sizes(self, schema: Schema) -> dict[str, int]:
        sizes = {name: len(values) for name, values in schema.candidates.items()}
        return sizes | ({CLUSTERS: len(self.centres)} if len(self.centres) else {})

    def layout(self, schema: Schema) -> Evidence:
        codes = schema.group_shape[0]
        tables = {name: zeros(len(MOMENTS), codes, n) for name, n in self.sizes(schema).items()}
        answers = zeros(len(schema.task.tables(zeros(codes))))
        site = dict.fromkeys(("cells", "likelihood", "features", "squares"), answers)
        totals = zeros(codes, self.centres.shape[1])
        site |= {"sites": zeros(), "rows": zeros(codes), "totals": totals}
        return Evidence(tables, site)

    def check(self, sums: Evidence, sizes: Sizes) -> None:
        rows = torch.cat([sums.site["rows"], *(own[0].flatten() for own in sums.tables.values())])
        if rows.min() < 0 or rows.max() > sizes.train + sizes.validation:
            raise BadReply("its counts are impossible.")


@dataclass(frozen=True)
class TakeAsBias(Clustering, CountStandIns):
    """The training rows by label and by the shortcut that was found."""

    attribute: str

    def values(self, schema: Schema) -> int:
        return len(
            self.centres if self.attribute == CLUSTERS else schema.candidates[self.attribute]
        )

    def layout(self, schema: Schema) -> GroupSums:
        return GroupSums(zeros(schema.group_shape[0], self.values(schema)))
