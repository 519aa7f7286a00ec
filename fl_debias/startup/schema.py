"""The steps from the clients' descriptions to the schema. A server and `check` take the same."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from fl_debias.base.errors import UserError
from fl_debias.base.storage import Json
from fl_debias.base.tensors import Tensors
from fl_debias.config.model import Config
from fl_debias.data.agreement import agree, agree_encoding, number_target
from fl_debias.data.dataset import Schema, Shard, natural_order
from fl_debias.data.inputs.aggregates import standardisation
from fl_debias.data.tables.cells import MISSING, category_key
from fl_debias.protocol.releases import Estimate
from fl_debias.protocol.startup import Compare, Histograms, Measure
from fl_debias.startup import quantiles, scales
from fl_debias.startup.differences import (
    may_differ,
    require_same_codes,
    require_same_units,
    title_of,
    unit_factors,
)
from fl_debias.startup.figures import (
    ARRAY,
    TARGET,
    Pooled,
    figures_of,
    histograms,
    measure,
    with_figures,
)
from fl_debias.startup.names import MOST_COMPARED, WITHHELD, describe
from fl_debias.startup.rows import OTHER, only_at
from fl_debias.tasks.number import NumberTask

Ask = Callable[[Measure | Histograms], Estimate]
_TARGET_BANDS, _CANDIDATE_BANDS = 3, 4
_THIRDS = -0.43, 0.43  # of a normal distribution
_MOST_APART = 32  # under noise, an array with more channels gets one scale for all


def simulated_schema(shards: Mapping[str, Shard], config: Config) -> Schema:
    """From all the rows at once, with no name held back and no noise."""
    agreement = Agreement(
        {name: describe(own, config) for name, own in shards.items()}, config, None
    )
    form = agreement.form()

    def ask(request: Measure | Histograms) -> Estimate:
        sums: Tensors = {}
        for name, shard in shards.items():
            if isinstance(request, Measure):
                own = measure(shard, form, name, request)
            else:
                own = histograms(shard, request, shard.train)
            sums = {key: part + sums.get(key, 0) for key, part in own.items()}
        return Estimate(sums, {}, list(shards))

    schema = agreement.exactly(form, ask)
    factors = {name: unit_factors(own, agreement.comparison) for name, own in shards.items()}
    require_same_units(factors, config.data)
    return schema


class Agreement:
    def __init__(self, told: Mapping[str, Json], config: Config, given: Schema | None) -> None:
        """`given` is of a finished model, whose inputs and outputs are settled."""
        self.told, self.data, self.given = told, config.data, given
        # Rows that were dealt out at random are from one source, however unlike the clients are.
        is_whose = config.is_deployed or config.data.client or config.partition.file
        self.is_natural = bool(is_whose) and config.data.is_own
        self.hides_sites = (
            self.is_natural and config.privacy.secure and not config.privacy.is_private
        )
        self.codes_pieces = not config.model.is_users  # whose width is given
        self.notes: list[str] = []
        self.comparison = Compare([], torch.empty(0), torch.empty(0))

    def form(self) -> Schema:
        """All that needs no figure. Whatever it refuses is refused before anything is spent."""
        if self.is_natural:
            require_same_codes(self.told, self.data)
        self._require_named_labels()
        descriptions = {
            site: own | {"inputs": with_figures(own["inputs"])} | self._attributes(site)
            for site, own in self.told.items()
        }
        form = agree(descriptions, self.data, self.given)
        if nameless := [name for name, values in form.biases.items() if not values]:
            raise UserError(
                f"No value of the bias {nameless[0]} is held by enough people to be named outside "
                "its site. Choose a column with larger groups."
            )
        biases, audits = (
            {k: own for k, own in getattr(form, role).items() if own and not self._is_site(role, k)}
            for role in ("biases", "audits")
        )
        if gone := [name for name in form.audits if name not in audits]:
            self.notes.append(
                f"Not audited, since that would single out a site or a person: {gone}."
            )
        by_site, candidates = len(biases) < len(form.biases), self._candidates()
        return replace(form, biases=biases, audits=audits, by_site=by_site, candidates=candidates)

    def exactly(self, form: Schema, ask: Ask) -> Schema:
        counted, columns = self._wanted(form)
        columns += [f"candidate/{name}" for name, values in form.candidates.items() if not values]
        is_guarded = any("vouchers" in own for own in self.told.values())
        attributes = [
            f"{role}/{name}"
            for role in ("biases", "audits") * is_guarded + ("candidates",)
            for name, values in getattr(form, role).items()
            if values and OTHER not in values
        ]
        if not (counted or columns or attributes):
            return self._finished(form, Pooled(), [])
        request = Measure(counted=counted, measured=columns, attributes=attributes)
        pooled = Pooled.of(request, ask(request).sums)
        for role, _, name in (key.partition("/") for key, n in pooled.unnamed.items() if n):
            values = getattr(form, role)
            form = replace(form, **{role: values | {name: [*values[name], OTHER]}})

        columns = [key for key in columns if not key.startswith("channel/")]
        scale = {key: standardisation([pooled.moments[key]])[1:] for key in columns}
        bands: dict[str, list[float]] = {}
        if columns:
            edges = np.stack([quantiles.grid(*scale[key], len(columns)) for key in columns])
            counts = ask(Histograms(columns=columns, edges=torch.from_numpy(edges))).sums["rows"]
            self._compare(columns, torch.from_numpy(edges), counts)
            for key, *own in zip(columns, edges, counts.numpy(), strict=True):
                if not key.startswith("column/"):
                    wanted = _TARGET_BANDS if key == TARGET else _CANDIDATE_BANDS
                    bands[key] = quantiles.band_edges(own[0], own[1], scale[key][1], wanted)
                elif self.codes_pieces and form.encoding["kind"] == "table":
                    pooled.pieces[key] = quantiles.pieces(own[0], own[1], len(columns)) or {}
        return self._finished(_with_bands(form, bands, pooled), pooled, bands.get(TARGET, []))

    def through_noise(self, form: Schema, ask: Ask) -> Schema:
        """Every category is hashed, and every number may have gaps."""
        columns, pooled = self._wanted(form)[1], Pooled(rows=2)
        if sum(key.startswith("channel/") for key in columns) > _MOST_APART:
            columns = [ARRAY, *(key for key in columns if not key.startswith("channel/"))]

        def count(edges: Tensor) -> tuple[Tensor, float]:
            sums, variance, _ = ask(Histograms(columns=columns, edges=edges))
            noise = variance["rows"] ** 0.5
            if not self.comparison.columns:
                self._compare(columns, edges, sums["rows"] * (sums["rows"] > scales.CLEAR * noise))
            return sums["rows"], noise

        found = scales.measure(len(columns), count) if columns else []
        for key, own in zip(columns, found, strict=True):
            mean, deviation = own or (0.0, 1.0)
            pooled.moments[key] = [1, mean, deviation**2]
            if own is None:
                self.notes.append(
                    f"The {key.replace('/', ' ')} has too few values to be measured through the "
                    "noise, and is not scaled."
                )
        _, mean, variance = pooled.moments.get(TARGET, (0, 0, 0))
        thirds = [float(f"{mean + z * variance**0.5:.6g}") for z in _THIRDS]
        return self._finished(form, pooled, sorted(set(thirds)))

    def _wanted(self, form: Schema) -> tuple[dict[str, list[str]], list[str]]:
        """The names to count, and the numbers to measure."""
        if self.given:
            return {}, []
        counted: dict[str, set[str]] = {}
        for own in self.told.values():
            names, measured = figures_of(own["inputs"])
            for key, found in names.items():
                counted.setdefault(key, set()).update(found)
        columns = [*measured, *[TARGET] * (form.task.reads == "numbers")]
        return {key: sorted(names) for key, names in counted.items()}, columns

    def _finished(self, form: Schema, pooled: Pooled, edges: list[float]) -> Schema:
        if self.given:
            return form
        descriptions = {
            site: own | {"inputs": with_figures(own["inputs"], Pooled() if at else pooled)}
            for at, (site, own) in enumerate(self.told.items())
        }
        form = replace(form, encoding=agree_encoding(descriptions, self.data))
        if form.task.reads != "numbers":
            return form
        return replace(form, target=form.target | number_target(pooled.moments[TARGET], edges))

    def _compare(self, columns: list[str], edges: Tensor, counts: Tensor) -> None:
        at = [
            at
            for at, key in enumerate(columns)
            if self.is_natural
            and key.partition("/")[0] in ("column", TARGET)
            and not may_differ(title_of(key, self.data), self.data)
        ]
        self.comparison = Compare([columns[own] for own in at], edges[at], counts[at])

    def _held(self, role: str, name: str) -> dict[str, set[str]]:
        held = {site: own["held"].get(role, {}).get(name) for site, own in self.told.items()}
        return {site: set(values) for site, values in held.items() if values}

    def _withholds(self, site: str, role: str, name: str) -> bool:
        held = self.told[site]["held"].get(role, {}).get(name, ())
        return any(value.startswith(WITHHELD) for value in held)

    def _require_named_labels(self) -> None:
        for site, own in self.told.items():
            for name in own["held"].get("labels", ()):
                if self._withholds(site, "labels", name) and not self.given:
                    raise UserError(
                        f"Client '{site}' has a value of '{name}' that no other client confirms, "
                        "so its name stays there. List all the classes in data.classes, or map "
                        f"the value under [codes.{name}] in that site's node.toml."
                    )

    def _attributes(self, site: str) -> Json:
        """With a stand-in for the values that only this client has."""
        return {
            role: {
                name: values + [only_at(site)] * self._withholds(site, role, name)
                for name, values in self.told[site][role].items()
            }
            for role in ("biases", "audits")
        }

    def _is_site(self, role: str, name: str) -> bool:
        """Whether a table by this column would show some client's own figures."""
        if not (self.hides_sites and (held := self._held(role, name).values())):
            return False
        holders = Counter(value for values in held for value in values)
        is_alone = any(all(holders[value] == 1 for value in values) for values in held)
        return is_alone or (len(holders) > 1 and all(len(values) == 1 for values in held))

    def _candidates(self) -> dict[str, list[str]]:
        """Those that all clients have, in one sort. A column of numbers has no names yet."""
        found: dict[str, list[str]] = {}
        for name in next(iter(self.told.values()))["candidates"]:
            lists = [own["candidates"].get(name, False) for own in self.told.values()]
            if all(own is None for own in lists):
                found[name] = []
            elif all(isinstance(own, list) for own in lists):
                spelling = {category_key(value): value for own in lists for value in own}
                holders = Counter(category_key(value) for own in lists for value in own)
                values = [spelling[key] for key, _ in holders.most_common(MOST_COMPARED)]
                if values and not self._is_site("candidates", name):
                    found[name] = natural_order(values)
        return found


def _with_bands(form: Schema, bands: dict[str, list[float]], pooled: Pooled) -> Schema:
    """A candidate that is left with one value is dropped."""
    candidates, edges = dict(form.candidates), {}
    for name in form.candidates:
        if own := bands.get(key := f"candidate/{name}"):
            names = NumberTask([], {"mean": 0, "deviation": 1, "edges": own}).code_names
            has_gaps = pooled.moments[key][0] < pooled.rows
            candidates[name], edges[name] = names + [MISSING] * has_gaps, own
    return replace(
        form, candidates={k: v for k, v in candidates.items() if len(v) > 1}, bands=edges
    )
