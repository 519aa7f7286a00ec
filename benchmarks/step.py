"""One local step of the DBE paper's recipe on one thread, under several settings, taken in turns.

python benchmarks/step.py data.path=FASHION [KEY=VALUE]...
"""

import statistics
import sys
import time
from collections.abc import Callable

import torch

from clients.local.trainer import train_phase
from fl_debias.algorithms.registry import client_plugins
from fl_debias.config.layers import read_overrides
from fl_debias.config.resolve import resolve
from fl_debias.data.sources import pooled
from fl_debias.launch.tuning import prepare
from fl_debias.models.build import build_model
from fl_debias.preflight import Survey, survey

STEPS, TURNS = 50, 40
CASES = {
    "FedAvg": ["dbe.enabled=false"],
    "with DBE": [],
    "with DBE, train.kernels=torch": ["train.kernels=torch"],
    "with DBE, train.precision=bfloat16": ["train.precision=bfloat16"],
}
PRESET = "dbe-paper-fashion-mnist"


def stepper(found: Survey, words: list[str]) -> Callable[[], float]:
    config = resolve(PRESET, read_overrides(words))
    model = build_model(config.model, found.schema, 0).placed(torch.device("cpu"))
    everything = pooled(list(found.shards.values())).encode(found.schema).train
    rows = torch.linspace(0, len(everything) - 1, STEPS * config.train.batch_size).long()
    samples, algorithm = everything.subset(rows), config.algorithm.build()
    start = {name: value.clone() for name, value in model.state_dict().items()}
    plugins = client_plugins(algorithm, config.dbe, model)

    def seconds_per_step() -> float:
        model.load_state_dict(start)  # how sparse a gradient is depends on the weights
        for plugin in plugins.values():
            plugin.begin(model, {"mean": model.features(samples).mean(0)}, 0)
        (phase,), started = algorithm.phases(model, plugins), time.perf_counter()
        train_phase(phase, samples, config.train, config.train.lr, {})
        return (time.perf_counter() - started) / STEPS

    return seconds_per_step


def main(words: list[str]) -> None:
    prepare()  # as in a worker
    torch.set_num_threads(1)
    found = survey(resolve(PRESET, read_overrides(words)))
    steppers = {name: stepper(found, [*words, *own]) for name, own in CASES.items()}
    times = {name: list[float]() for name in CASES}
    for _ in range(TURNS):
        for name, step in steppers.items():
            if sum(times[name][1:]) * STEPS < 15:  # a very slow case needs few turns
                times[name].append(step())
    for name, own in times.items():
        ratio = statistics.median(a / b for a, b in zip(own[1:], times["FedAvg"][1:], strict=False))
        print(f"{name}: {1000 * statistics.median(own[1:]):.2f} ms, {ratio:.3f} of FedAvg's")


if __name__ == "__main__":
    main(sys.argv[1:])
