"""Find a pretrained model's files, in a folder or on the Hugging Face Hub. No code, no pickles."""

import hashlib
import json
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from pathlib import Path

from fl_debias.base.errors import UserError
from fl_debias.base.storage import Json

FOR_IMAGES = "facebook/dinov2-small"
FOR_TEXTS = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
IMAGENET = "timm/resnet18.a1_in1k"
DEFAULT_BACKBONES = frozenset((FOR_IMAGES, FOR_TEXTS, IMAGENET))

_WEIGHTS = ("model.safetensors", "model-*-of-*.safetensors", "open_clip_model.safetensors")
# How inputs are prepared. Of each list, the first that a model has is the one that counts.
_PREPARATION = {
    "images": ["preprocessor_config.json"],
    "texts": ["tokenizer.json", "vocab.txt", "vocab.json", "*.model"],
}
_OTHERS = ("config.json", "*.safetensors.index.json", "*token*.json", "merges.txt")


@dataclass(frozen=True)
class Files:
    name: str
    folder: Path
    reads: str  # images or texts
    changed: tuple[int, ...] = ()  # when each file did, so that nothing stale is remembered

    @property
    def weights(self) -> list[Path]:
        return self._first(_WEIGHTS)

    @property
    def is_timm(self) -> bool:
        return "architecture" in self.settings("config.json")

    @property
    def preparation(self) -> list[Path]:
        return [] if self.is_timm else self._first(_PREPARATION[self.reads])

    @cached_property
    def checksum(self) -> str:
        """Of what decides the features, and of nothing that some copies of a model lack."""
        digest = hashlib.sha256()
        for path in (*self.weights, self.folder / "config.json", *self.preparation):
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()

    def settings(self, name: str) -> Json:
        """Empty where the model has no such file."""
        path = self.folder / name
        try:
            return dict(json.loads(path.read_bytes())) if path.is_file() else {}
        except (OSError, ValueError, TypeError) as error:
            raise UserError(f"Cannot read {path}: {error}") from error

    def _first(self, patterns: Iterable[str]) -> list[Path]:
        return next(filter(None, (sorted(self.folder.glob(own)) for own in patterns)), [])


def locate(name: str, reads: str) -> Files:
    """A model that is on this machine is used as it is, so that no update changes a run."""
    files = Files(name, Path(name), reads) if Path(name).is_dir() else _from_hub(name, reads)
    if not (files.weights and (files.folder / "config.json").is_file()):
        raise UserError(
            f"The pretrained model {name} needs a config.json and a model.safetensors. Weights in "
            "a .bin or .pth file are pickles, which are never read: save them with save_pretrained."
        )
    present = filter(Path.is_file, files.folder.iterdir())
    return _remembered(replace(files, changed=tuple(path.stat().st_ctime_ns for path in present)))


@lru_cache(maxsize=4)
def _remembered(files: Files) -> Files:
    """With its checksum."""
    return files


def _from_hub(name: str, reads: str) -> Files:
    from huggingface_hub import snapshot_download

    if Path(name).is_absolute() or name.startswith((".", "~")):
        raise UserError(f"There is no folder {name} with a pretrained model on this machine.")
    repository, wanted = _repository(name), [*_WEIGHTS, *_PREPARATION[reads], *_OTHERS]
    with suppress(OSError, ValueError):
        folder = Path(snapshot_download(repository, allow_patterns=wanted, local_files_only=True))
        # Another program may have fetched the weights alone.
        if (files := Files(name, folder, reads)).weights and (files.is_timm or files.preparation):
            return files
    try:
        return Files(name, Path(snapshot_download(repository, allow_patterns=wanted)), reads)
    except Exception as error:  # each HTTP library has errors of its own
        raise UserError(
            f"The pretrained model {name} cannot be downloaded ({type(error).__name__}): the name "
            "is wrong, or there is no network. On a machine that has one, run `hf download "
            f"{repository} --local-dir FOLDER`, bring the folder, and set model.pretrained=FOLDER."
            " Or train from scratch, with model.pretrained=false."
        ) from error


def _repository(name: str) -> str:
    """timm's names have no owner, and may leave out the tag of their weights."""
    if "/" in name:
        return name.removeprefix("hf-hub:").removeprefix("hf_hub:")
    import timm

    with suppress(RuntimeError):  # a tag that timm does not know
        if (known := timm.get_pretrained_cfg(name)) and known.hf_hub_id:
            return known.hf_hub_id
    return name
