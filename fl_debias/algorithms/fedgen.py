"""FedGen (Zhu et al., 2021): the server distils the clients' heads into a feature generator."""

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from bise_pruning.samples.indexed import Samples
from fl_debias.algorithms.base import (
    Algorithm,
    Plugin,
    ServerPlugin,
    Settings,
    Step,
    Update,
    frozen,
)
from fl_debias.base.tensors import Tensors, prefixed, section, snapshot
from fl_debias.models.split import SplitModel

NOISE, HIDDEN = 32, 256


class FedGenSettings(Settings):
    mu: float = Field(default=1.0, ge=0)
    """Weight of the loss on generated features."""
    generator_steps: int = Field(default=100, ge=1)
    """Adam steps that the server gives the generator each round."""
    generator_lr: float = Field(default=0.005, gt=0)
    """Their rate."""


class Generator(nn.Module):
    def __init__(self, head: nn.Linear) -> None:
        super().__init__()
        self.classes = head.out_features
        self.layers = nn.Sequential(
            nn.Linear(NOISE + self.classes, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, head.in_features)
        )

    def forward(
        self, frequencies: Tensor, size: int, rng: torch.Generator | None
    ) -> tuple[Tensor, Tensor]:
        """Features, and the labels that they were made for."""
        labels = torch.multinomial(frequencies, size, replacement=True, generator=rng)
        seeds = [torch.randn(size, NOISE, generator=rng), functional.one_hot(labels, self.classes)]
        return self.layers(torch.cat(seeds, dim=1)), labels


class Distillation(Plugin):
    def __init__(self, mu: float) -> None:
        super().__init__()
        self.mu = mu

    def begin(self, model: SplitModel, broadcast: Tensors, seed: int) -> None:
        self.frequencies = broadcast.get("frequencies")  # none until the generator is trained
        self.rng = torch.Generator().manual_seed(seed)
        generator = Generator(model.head)
        generator.load_state_dict(section("generator", broadcast))
        self.generate = frozen(generator)

    def penalty(self, step: Step) -> Tensor | None:
        if self.frequencies is None:
            return None
        generated = self.generate(self.frequencies, len(step.labels), self.rng)
        features, labels = (
            tensor.to(step.labels.device, non_blocking=True) for tensor in generated
        )
        return self.mu * functional.cross_entropy(step.model.head(features), labels)

    def finish(self, model: SplitModel, samples: Samples) -> Tensors:
        counts = samples.labels.bincount(minlength=model.head.out_features)
        return {"frequencies": counts / len(samples)}


class GeneratorTraining(ServerPlugin):
    def __init__(self, head: nn.Linear, settings: FedGenSettings) -> None:
        self.settings, self.generator = settings, Generator(head)

    def initial_state(self) -> Tensors:
        return prefixed("generator", snapshot(self.generator))

    def report_shapes(self) -> dict[str, tuple[int, ...]]:
        return {"frequencies": (self.generator.classes,)}

    def next_state(self, state: Tensors, mean: Update) -> Tensors:
        # The heads are linear, so the mean of their logits is the logits of their mean.
        weight, bias = mean.weights["head.weight"], mean.weights.get("head.bias")
        self.generator.load_state_dict(section("generator", state))
        optimizer = torch.optim.Adam(self.generator.parameters(), self.settings.generator_lr)
        for _ in range(self.settings.generator_steps):
            features, labels = self.generator(mean.report["frequencies"], 64, None)
            logits = functional.linear(features, weight, bias)
            functional.cross_entropy(logits, labels).backward()
            optimizer.step()
            optimizer.zero_grad()
        return prefixed("generator", snapshot(self.generator)) | mean.report


class FedGen(Algorithm):
    settings_type = FedGenSettings
    needs_classes = True

    def plugins(self, model: SplitModel) -> dict[str, Plugin]:
        return {"fedgen": Distillation(self.settings.mu)}

    def server_plugins(self, model: SplitModel) -> dict[str, ServerPlugin]:
        return {"fedgen": GeneratorTraining(model.head, self.settings)}
