"""The run folder: where each file lives, and how it is opened, locked and archived."""

import os
import re
import shutil
import time
import uuid
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from fl_debias.base import storage
from fl_debias.base.errors import RunError, UserError
from fl_debias.base.settings import Flat
from fl_debias.base.storage import Json
from fl_debias.config.code import require_trusted
from fl_debias.config.layers import format_of, read_file
from fl_debias.config.model import Config
from fl_debias.config.resolve import combine, to_yaml
from fl_debias.debiasing.stages import GLOBAL, stored_stages
from fl_debias.folders.metrics_log import MetricsLog
from fl_debias.migration.runs import upgraded
from fl_debias.models.saved import SavedModel

TRAINING_PHASES = ("warm-up", "train")


@dataclass(frozen=True, eq=False)
class Lent:
    """What a run needs from its caller: objects that no folder holds, and leave to run code."""

    data: Any = None
    model: Any = None
    trust: Collection[str] | None = ()  # None where this program wrote or has checked the folder

    @classmethod
    def of(cls, data: Any, model: Any, trust: Collection[str]) -> "Lent":
        """From a Python caller's arguments. To pass a model by its name is to trust it."""
        names = [trust] if isinstance(trust, str) else list(trust)
        return (
            cls(data, None, [*names, model]) if isinstance(model, str) else cls(data, model, names)
        )

    def attached(self, config: Config) -> Config:
        held = {"data": config.data.holding(self.data), "model": config.model.holding(self.model)}
        return config.model_copy(update=held)

    def require_trusted(self, settings: Flat, where: Path) -> None:
        if self.trust is not None:
            require_trusted(settings, self.trust, where)


NOTHING, OWN = Lent(), Lent(trust=None)


class RunFolder:
    def __init__(self, path: Path, lent: Lent = OWN) -> None:
        """A folder that a user names is opened with `open`."""
        self.path, self.lent = path.expanduser().resolve(), lent
        self.origin = self.path  # differs where `path` is a passing copy, which is only read
        self.config_file = self.path / "config.yaml"
        self.summary_file = self.path / "summary.json"
        self.metrics_file = self.path / "metrics.jsonl"
        self.progress_file = self.path / "progress.json"
        self.roster_file = self.path / "federation.json"
        self.report_file = self.path / "report.html"
        self.card_file = self.path / "model-card.md"
        self.log_file = self.path / "flower.log"
        self.notes_file = self.path / "notes.json"
        self.splits_file = self.path / "splits.csv"
        self.absences_file = self.path / "absences.json"
        self.sites_file = self.path / "sites.json"
        self.account_file = self.path / "account.json"  # of what it spent of privacy.epsilon
        self.checkpoints = self.path / "checkpoints"
        self.models = self.path / "models"
        self.results = self.path / "results"
        self.clients = self.path / "clients"  # in simulation, the clients' own disks

    @classmethod
    def create(cls, path: Path, config: Config) -> "RunFolder":
        folder = cls(path, Lent(config.data.thing, config.model.thing, None))
        cls.require_vacant(path)
        try:
            storage.make_private_folder(folder.path)
            with folder.lock():
                cls.require_vacant(path)
                folder.write_config(config)
        except (OSError, RunError) as error:
            raise UserError(f"Cannot make the run folder {path}: {error}") from error
        return folder

    @classmethod
    def open(cls, path: Path, lent: Lent = NOTHING) -> "RunFolder":
        if not cls(path).config_file.is_file():
            raise UserError(f"{path} is not a run folder: it has no config.yaml.")
        return cls.at(path, lent)

    @classmethod
    def at(cls, path: Path, lent: Lent = NOTHING) -> "RunFolder":
        """In today's format. It need not be there yet."""
        folder = cls(path, lent)
        if folder.config_file.is_file() and format_of(folder.config_file) < storage.FORMAT:
            folder, origin = cls(upgraded(folder.path), lent), folder.path
            folder.origin = origin
        return folder

    def require_writable(self) -> None:
        if self.path != self.origin or not os.access(self.path, os.W_OK):
            raise UserError(f"{self.origin} is read-only, or in use by a run that is still going.")
        storage.require_no_way_out(self.path)

    @classmethod
    def require_vacant(cls, path: Path) -> None:
        folder = cls(path)
        if folder.config_file.exists() and folder.summary_file.exists():
            raise UserError(
                f"{path} already holds a run. Choose another --out, or use `fl-debias resume`."
            )
        is_file = folder.path.is_file()
        if is_file or any(not p.name.startswith(".") for p in folder.path.glob("*")):
            raise UserError(
                f"{path} already exists and is not an empty folder. Choose another --out."
            )

    @staticmethod
    def new_path(name: str) -> Path:
        stem = f"{storage.file_name(name)}-{time.strftime('%Y%m%d-%H%M%S')}"
        suffixes = ("", *(f"-{number}" for number in range(2, 1000)))
        return next(p for s in suffixes if not (p := Path("runs", stem + s)).exists())

    @contextmanager
    def lock(self, name: str = "server", patience: float = 0) -> Iterator[None]:
        """Held while the folder is written. The system frees it when its holder dies."""
        lock = FileLock(self.path / f".{name}.lock", timeout=patience)
        try:
            lock.acquire()
        except Timeout:
            raise UserError(
                f"{self.path} is in use by a run that is still going. `fl-debias status` shows "
                "it, and `fl-debias stop` ends it."
            ) from None
        try:
            yield
        finally:
            lock.release()

    def is_locked(self) -> bool:
        with suppress(UserError), self.lock():
            return False
        return True

    def identity(self) -> str:
        """The run's name on each site's disk. It lasts through resuming and moving the folder."""
        path = self.path / "identity.json"
        if not path.exists():
            name = re.sub(r"[^a-z0-9_]+", "-", self.path.name.lower()).strip("-_")[:40] or "run"
            storage.write_json(path, {"identity": f"{name}-{uuid.uuid4().hex[:8]}"})
        return str(storage.read_json(path)["identity"])

    def settings(self) -> Flat:
        """As they are stored, and unchecked."""
        settings, state = read_file(self.config_file)
        return state | settings

    def config(self) -> Config:
        settings = self.settings()
        # An algorithm is imported for its settings. Other code is imported only to be run.
        self.lent.require_trusted({"algorithm.name": settings.get("algorithm.name")}, self.origin)
        return self.lent.attached(combine(settings, {}))

    def require_trusted(self) -> None:
        """Before it is run again."""
        self.lent.require_trusted(self.settings(), self.origin)
        self.given()

    def saved(self, stage: str) -> SavedModel:
        saved = SavedModel.read(self.models / stage, self.lent.model)
        self.lent.require_trusted({"model.name": saved.settings.name}, self.origin)
        return saved

    def given(self) -> SavedModel | None:
        """The model to score, in a folder of `evaluate`."""
        return self.saved("given") if (self.models / "given.json").exists() else None

    def write_config(self, config: Config) -> None:
        storage.write_bytes(self.config_file, to_yaml(config).encode())
        self.set_status("starting")

    def summary(self) -> Json:
        if not self.summary_file.exists():
            return {"status": "starting", "stages": {}}
        return {"status": "starting", "stages": {}} | storage.read_json(self.summary_file)

    def set_status(self, status: str, error: str | None = None) -> None:
        summary = self.summary() | {"status": status, "error": error}
        storage.write_json(self.summary_file, summary)

    def notes(self) -> list[str]:
        return storage.read_json(self.notes_file)["notes"] if self.notes_file.exists() else []

    def absences(self) -> Json:
        """For each client that was ever left out of an exchange: how often, and the last cause."""
        path = self.absences_file
        return storage.read_json(path)["clients"] if path.exists() else {}

    def record_absences(self, what: str, causes: dict[str, str]) -> None:
        known = self.absences()
        for client, cause in causes.items():
            count = known.get(client, {}).get("count", 0) + 1
            known[client] = {"count": count, "what": what, "cause": cause}
        storage.write_json(self.absences_file, {"clients": known})

    def unscored(self, name: str) -> list[str]:
        """The clients that have not yet scored, and so received, the model of this result."""
        scored = (self.result(name) or {}).get("clients", {})
        return [c for c in storage.read_json(self.roster_file)["sizes"] if c not in scored]

    def undelivered(self) -> dict[str, list[str]]:
        """The finished stages that some clients lack, with those clients."""
        return {s: c for s in stored_stages() if self.result(s) and (c := self.unscored(s))}

    def editions(self) -> int:
        """How many sets of earlier results are kept."""
        return max((int(p.name) for p in self.path.glob("earlier/[0-9]*")), default=0)

    def rounds_done(self) -> int:
        return max((int(p.stem) for p in self.checkpoints.glob("train/[0-9]*")), default=0)

    def result(self, name: str) -> Json | None:
        path = self.results / f"{name}.json"
        return storage.read_json(path) if path.exists() else None

    def write_result(self, name: str, result: Json) -> None:
        storage.write_json(self.results / f"{name}.json", result)

    def metrics(self) -> list[Json]:
        return MetricsLog(self.metrics_file).rows()

    def archive(self, keep_global: bool) -> Path:
        """Copy the results to earlier/N, then clear what is about to be made anew."""
        earlier = self.path / "earlier"
        target = earlier / str(1 + self.editions())
        partial = earlier / ".partial"
        personal = list(self.clients.glob("*/personal"))
        files = (
            self.config_file,
            self.summary_file,
            self.metrics_file,
            self.roster_file,
            self.report_file,
            self.card_file,
        )
        try:
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir(parents=True)
            for source in filter(Path.exists, (*files, self.models, self.results, *personal)):
                copy = shutil.copytree if source.is_dir() else shutil.copy2
                copy(source, partial / source.relative_to(self.path))
            partial.rename(target)
        except OSError as error:
            raise RunError(f"Cannot keep the earlier results in {earlier}: {error}") from error

        storage.write_json(self.summary_file, {"status": "starting", "stages": {}})
        self.report_file.unlink(missing_ok=True)
        self.card_file.unlink(missing_ok=True)
        kept = (GLOBAL.name, "analysis", "suspects") if keep_global else ()
        for folder in (self.results, self.models, *personal):
            for path in folder.glob("*"):
                if path.stem not in kept:
                    path.unlink()
        for phase in self.checkpoints.glob("*"):
            if phase.name not in (*TRAINING_PHASES, "centre", "head", *["clusters"] * keep_global):
                shutil.rmtree(phase)
        MetricsLog(self.metrics_file).keep(TRAINING_PHASES)
        return target
