"""What `fl-debias check` shows: the clients and the groups."""

import torch
from rich.console import Console

from bise_pruning.samples.weights import TINY_GROUP, against_labels, conflicting_cells
from fl_debias.base.console import print_table
from fl_debias.data.dataset import Schema
from fl_debias.preflight import Survey

_MOST_ROWS, _MOST_COLUMNS = 50, 16


def print_survey(console: Console, survey: Survey) -> None:
    config, schema = survey.config, survey.schema
    console.print(
        f"{config.data.name}: {_target(schema)}, "
        f"inputs of shape {schema.encoding['shape']}, {len(survey.shards)} clients."
    )
    for sort, title in (("numeric", "Numbers"), ("categorical", "Categories")):
        if names := list(schema.encoding.get(sort, ())):
            more = f" and {len(names) - _MOST_ROWS} more" * (len(names) > _MOST_ROWS)
            console.print(f"{title}: {', '.join(names[:_MOST_ROWS])}{more}.")
    names = schema.task.code_names
    rows = [["client", "train", "validation", "test", "classes", "commonest label"]]
    for name, shard in list(survey.shards.items())[:_MOST_ROWS]:
        by_label = survey.counts[name].reshape(len(names), -1).sum(1)
        commonest = f"{names[int(by_label.argmax())]} ({by_label.max() / by_label.sum():.0%})"
        if name in config.data.holdout:
            rows.append([name, "0", "0", str(len(shard.test)), "", "held out"])
            continue
        sizes = (
            len(shard.train),
            len(shard.validation),
            len(shard.test),
            int((by_label > 0).sum()),
        )
        rows.append([name, *map(str, sizes), commonest])
    print_table(console, rows)
    if len(survey.shards) > _MOST_ROWS:
        console.print(f"... and {len(survey.shards) - _MOST_ROWS} more clients.")

    counts = torch.stack(list(survey.counts.values())).sum(0)
    for position, (bias, values) in enumerate(schema.biases.items()):
        table = against_labels(counts, position)
        body = zip(names[:_MOST_ROWS], table[:, :_MOST_COLUMNS].tolist(), strict=False)
        console.print(f"Training samples by label and {bias}:")
        print_table(
            console,
            [["label", *values[:_MOST_COLUMNS]], *([label, *map(str, row)] for label, row in body)],
        )
        each = schema.task.tables(table)
        alone = sum(own.max(0).values.sum() for own in each) / table.sum()
        usual = sum(own.sum(1).max() for own in each) / table.sum()
        against = sum(int(own[conflicting_cells(own, 0)].sum()) for own in each)
        console.print(
            f"{bias} alone predicts {alone:.1%} of the labels, against {usual:.1%} for the "
            f"commonest label. {against:,} samples go against it."
        )
        if tiny := int((table < TINY_GROUP).sum()):
            console.print(
                f"Warning: {tiny} of {table.numel()} groups have under {TINY_GROUP} samples."
            )
    for note in survey.notes:
        console.print(note)
    console.print("The settings and the data are fine.")


def _target(schema: Schema) -> str:
    is_named = schema.task.reads == "names"
    return f"{len(schema.labels)} classes" if is_named else schema.task.purpose
