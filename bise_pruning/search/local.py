"""The search's work on one holder's data: all of a central search, or one client's part."""

import torch
from torch import Tensor
from torch.nn import functional

from bise_pruning.graph.gates import GatedModel, straight_through
from bise_pruning.samples.indexed import Samples, draw, in_batches
from bise_pruning.samples.weights import GroupWeights
from bise_pruning.search.masks import Masks
from bise_pruning.search.objective import mutual_information

# With the sampled schedule, the probes first train on this many draws, in small batches.
PROBE_SAMPLES, PROBE_BATCH = 1024, 100


class LocalSource:
    def __init__(
        self,
        gated: GatedModel,
        masks: Masks,
        samples: Samples,
        weights: GroupWeights,
        validation: Samples | None = None,
        total_rows: int | None = None,
    ) -> None:
        """`total_rows` counts all holders' samples, so that each keeps its share of `max_rows`."""
        limit, total = masks.settings.max_rows, total_rows or len(samples)
        if limit is not None and limit < total:
            order = torch.randperm(len(samples), generator=torch.Generator().manual_seed(0))
            samples = samples.subset(order[: max(1, len(samples) * limit // total)])
        self.gated, self.masks, self.samples, self.weights = gated, masks, samples, weights
        self.settings, self.structure = masks.settings, gated.structure
        self.codes, self.target = samples.codes, samples.target
        self.sample_weights = weights.of(self.codes, samples.biases)
        self.validation, self.samples_processed = validation, 0

    def backward(self, indices: Tensor, loss_weights: Tensor, tau: float) -> float:
        """The mask step's loss on one batch; leaves gradients on the logits and the probes."""
        device, logits = self.gated.device, self.masks.logits
        labels, biases = self.samples.labels[indices], self.samples.biases[indices]
        conflicting = self.weights.conflicting(self.codes[indices], biases).to(device)
        labels, biases = labels.to(device), biases.to(device)
        if self.settings.gates == "random":
            chances = torch.sigmoid(logits.detach() / tau)
            open_ = torch.rand(len(indices), len(logits), device=device) < chances
        else:
            open_ = self.mask()

        inputs = self.samples.inputs(indices, device)
        output, features = self.gated(inputs, straight_through(open_, logits, tau), self.target)
        loss = (self.target.losses(output, labels) * loss_weights.to(device)).mean()
        features = features.float()
        if self.settings.gamma > 0:
            for probe, bias, rows in zip(self.masks.probes, biases.T, conflicting.T, strict=True):
                information = mutual_information(probe(features[rows]), bias[rows])
                loss = loss + self.settings.gamma * information
            self._probe_loss(features.detach(), biases).backward()
        loss.backward(inputs=[logits])
        self.samples_processed += len(indices)
        return loss.item()

    def gradient(self, round_: int, batch_size: int | None = None) -> float:
        """Drawing by weight gives the weighted loss's expected gradient, with less noise."""
        indices = draw(self.sample_weights, batch_size or self.settings.batch_size)
        shares = self.weights.shares(self.codes[indices], self.samples.biases[indices])
        return self.backward(indices, shares, self.settings.tau(round_))

    def epoch(self, round_: int) -> float:
        """One weighted pass over the data; returns its mean loss."""
        batches = in_batches(torch.randperm(len(self.samples)), self.settings.batch_size)
        total = 0.0
        for indices in batches:
            weights = self.weights.of_answers(self.codes[indices], self.samples.biases[indices])
            total += self.backward(indices, weights, self.settings.tau(round_))
            self.masks.step(total_steps=len(batches) * self.settings.epochs)
        return total / len(batches)

    def train_probes(self, round_: int) -> None:
        """The masks stand still meanwhile, so each sample's features are computed once."""
        samples, batch_size = self.samples, self.settings.batch_size
        if self.settings.schedule == "sampled":
            samples = samples.subset(draw(self.sample_weights, PROBE_SAMPLES))
            batch_size = min(PROBE_BATCH, batch_size)
        _, features = self._infer(samples)
        biases = samples.biases.to(features.device)
        for _ in range(self.settings.probe_epochs):
            for indices in torch.randperm(len(samples)).split(batch_size):
                self._probe_loss(features[indices], biases[indices]).backward()
                self.masks.step_probes()
        self.samples_processed += len(samples)

    def validate(self, round_: int) -> float:
        hits, total = self.weighted_hits()
        return hits / total if total else 0.0

    def weighted_hits(self) -> tuple[float, float]:
        """The weight of the validation answers that the masks get right, and that of all."""
        if not (validation := self.validation):
            return 0.0, 0.0
        correct = self.target.hits(self._infer(validation)[0].cpu(), validation.labels)
        weights = self.weights.of_answers(validation.codes, validation.biases)
        weights = weights if self.settings.weigh_validation else (validation.codes >= 0).float()
        return float(weights[correct].sum()), float(weights.sum())

    def mask(self) -> Tensor:
        return self.structure.mask(self.masks.logits.detach())

    def _probe_loss(self, features: Tensor, biases: Tensor) -> Tensor:
        pairs = zip(self.masks.probes, biases.T, strict=True)
        return torch.stack([functional.cross_entropy(p(features), b) for p, b in pairs]).sum()

    @torch.no_grad()
    def _infer(self, samples: Samples) -> tuple[Tensor, Tensor]:
        mask = self.mask()
        batches = samples.batches(self.gated.device, self.settings.batch_size)
        outputs, features = zip(*(self.gated(x, mask, self.target) for x in batches), strict=True)
        return torch.cat(outputs), torch.cat(features).float()
