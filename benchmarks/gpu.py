"""Check every phase on CUDA against the CPU, check that a seed repeats, and time a round.

python benchmarks/gpu.py [data.path=FASHION] [KEY=VALUE]...
python benchmarks/gpu.py data.path=FASHION device=cpu data.share=0.1   # a rehearsal

The settings are for the timed rounds. It exits with status 1 if a check fails.
"""

import sys
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path

import joblib
import torch
from plain_loop import round_times
from product import absolute, run

from clients import handlers
from clients.node.simulated import SimulatedNode
from fl_debias.base import storage
from fl_debias.base.devices import gpu_memories
from fl_debias.config.layers import read_overrides
from fl_debias.config.resolve import resolve
from fl_debias.data.dataset import Schema
from fl_debias.folders.run import RunFolder
from fl_debias.preflight import survey
from fl_debias.protocol.envelopes import Order, Reply, unpack
from fl_debias.protocol.sums import decode
from strategies.federation.transport import InlineTransport
from strategies.pipeline import run_experiment

# Of a reply's norm. A count moves by a whole row when two logits nearly tie.
TOLERANCE, COUNT_TOLERANCE = 0.01, 0.05
BRIEF = "rounds=2", "bise.finetune.steps=6", "analysis=false"
SHORT = (*BRIEF, "bise.finetune.rounds=2")
SAMPLED = (*SHORT, "bise.steps=4")
HARD = "bise.gates=hard"  # a GPU draws other random gates than the CPU
EPOCHS = (*SHORT, "bise.schedule=epochs", "bise.epochs=1", "bise.select=best")
# Between them they send every kind of request.
CASES = (*SAMPLED, HARD), (*EPOCHS, HARD, "bise.bias_labels=false")
CENTRAL = (*BRIEF, "bise.steps=4", HARD, "bise.where=central")
PAPER = "dbe-paper-fashion-mnist"


class Twin:
    """Answers on the CPU and on the device. The run goes on with the first, so none drifts."""

    def __init__(self, device: str) -> None:
        # In a rehearsal a second thread stands in for the device's other order of adding.
        self.changes = {"device": device, "threads": 2 if device == "cpu" else 1}
        self.reference, self.other = SimulatedNode(), SimulatedNode()
        self.errors: dict[tuple[str, float], float] = defaultdict(float)

    def answer(self, order: Order, names: Sequence[str]) -> Reply:
        own = order.briefing
        briefing = replace(own, config=own.config | self.changes, state_root=f"{own.state_root}2")
        expected = handlers.answer(self.reference, order, names, debug=True)
        found = handlers.answer(self.other, replace(order, briefing=briefing), names, debug=True)
        for failure in found.failures.values():
            sys.exit(f"{order.kind} failed on the device: {failure.cause}")
        if own.agreed and "sums" in expected.tensors:
            request = unpack(handlers.HANDLERS[order.kind][0], order.fields, order.tensors)
            layout = request.layout(Schema(**own.agreed))
            parts = (decode(r.tensors["sums"], layout).parts() for r in (expected, found))
            for (name, (one, scale)), (_, (other, _)) in zip(*map(dict.items, parts), strict=True):
                if not name.endswith("_seconds"):
                    key = order.kind, TOLERANCE if scale.bits else COUNT_TOLERANCE
                    self.errors[key] = max(self.errors[key], distance(one, other))
        return expected


def distance(expected: torch.Tensor, found: torch.Tensor) -> float:
    error = (found - expected).double().norm() / expected.double().norm().clamp(min=1e-6)
    return float(error.nan_to_num(torch.inf))


def report(what: str, holds: bool) -> bool:
    print(f"{'ok' if holds else 'FAILED':6} {what}", flush=True)
    return holds


def check_phases(scratch: Path, device: str) -> bool:
    twin = Twin(device)
    for number, words in enumerate(CASES):
        config = resolve("demo", read_overrides([*words, "device=cpu"]))
        folder = survey(config).create_folder(scratch / f"phases-{number}")
        run_experiment(InlineTransport(twin.answer), folder)
    checks = [
        report(f"{kind}: {error:.1e} from the CPU's, and may be {limit}", error <= limit)
        for (kind, limit), error in twin.errors.items()
    ]
    return all(checks)


def models(folder: RunFolder) -> dict[str, torch.Tensor]:
    """Each stage's weights in one vector."""
    files = {path.stem: storage.read_tensors(path)[0] for path in folder.models.glob("*.safet*")}
    return {k: torch.cat([t.flatten() for t in own.values()]) for k, own in sorted(files.items())}


def check_runs(scratch: Path, device: str) -> bool:
    def weights(name: str, *words: str) -> dict[str, torch.Tensor]:
        return models(run(scratch / name, "demo", f"device={device}", *words).folder)

    one = weights("one", *SAMPLED, "engine=inline")
    several = weights("several", *SAMPLED, "workers=3")
    checks = [
        report(f"{stage}: a seed repeats, with 1 worker or 3", torch.equal(own, several[stage]))
        for stage, own in one.items()
    ]
    expected = weights("central-cpu", *CENTRAL, "engine=inline", "device=cpu")
    for stage, own in weights("central", *CENTRAL, "engine=inline").items():
        is_alike = own.shape == expected[stage].shape
        error = distance(expected[stage], own) if is_alike else torch.inf
        what = f"{stage}, with central BISE: {error:.1e} from the CPU's, and may be {TOLERANCE}"
        checks.append(report(what, error <= TOLERANCE))
    return all(checks)


def time_rounds(scratch: Path, words: list[str]) -> None:
    cores, seconds = joblib.cpu_count(), {}
    for workers in dict.fromkeys((1, min(cores, 8))):
        outcome = run(scratch / f"timed-{workers}", PAPER, "rounds=3", *words, f"workers={workers}")
        seconds[workers] = outcome.median("seconds")
    # The plain loop runs as PyTorch does by default.
    torch.set_num_threads(cores)
    torch.set_deterministic_debug_mode("default")
    torch.backends.cudnn.allow_tf32 = True
    plain = min(islice(round_times(survey(outcome.folder.config())), 2))
    print(f"the plain loop: {plain:.2f} s a round")
    for workers, own in seconds.items():
        print(f"{workers} at a time: {own:.2f} s a round, {plain / own:.2f} times as fast")


def main(scratch: Path, words: list[str]) -> None:
    device = read_overrides(words).get("device") or "cuda"
    if device != "cpu" and not gpu_memories():
        sys.exit("PyTorch finds no GPU that it can use. To rehearse, pass device=cpu.")
    print(torch.__version__, "on", "the CPU" if device == "cpu" else torch.cuda.get_device_name())
    checks = check_phases(scratch, device), check_runs(scratch, device)
    time_rounds(scratch, [*words, f"device={device}"])
    sys.exit(not all(checks))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary), absolute(sys.argv[1:]))
