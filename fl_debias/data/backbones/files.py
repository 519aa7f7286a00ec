"""Find a pretrained model's files, in a folder or on the Hugging Face Hub. No code, no pickles."""

import hashlib
import json
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path

from fl_debias.base.errors import UserError
from fl_debias.base.storage import Json

FOR_IMAGES = "facebook/dinov2-small"
FOR_TEXTS = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
IMAGENET = "timm/resnet18.a1_in1k"
DEFAULT_BACKBONES = frozenset((FOR_IMAGES, FOR_TEXTS, IMAGENET))

_WEIGHTS = ("model.safetensors", "model-*-of-*.safetensors", "open_clip_model.safetensors")
_OTHERS = (
    *("config.json", "preprocessor_config.json", "model.safetensors.index.json"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.txt", "vocab.json", "merges.txt", "spiece.model", "sentencepiece.bpe.model"),
)


@dataclass(frozen=True)
class Files:
    name: str
    folder: Path

    @property
    def weights(self) -> list[Path]:
        return next(filter(None, (sorted(self.folder.glob(own)) for own in _WEIGHTS)), [])

    @cached_property
    def checksum(self) -> str:
        """Of all that decides the features: the weights, the scaling and the tokenizer."""
        digest = hashlib.sha256()
        for path in filter(Path.is_file, (*self.weights, *(self.folder / n for n in _OTHERS))):
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()

    def settings(self, name: str) -> Json:
        """Empty where the model has no such file."""
        path = self.folder / name
        return json.loads(path.read_bytes()) if path.is_file() else {}


def locate(name: str) -> Files:
    """A model that is on this machine is used as it is, so that no update changes a run."""
    files = Files(name, Path(name)) if Path(name).is_dir() else _from_hub(name)
    if not (files.weights and (files.folder / "config.json").is_file()):
        raise UserError(
            f"The pretrained model {name} needs a config.json and a model.safetensors. Weights in "
            "a .bin or .pth file are pickles, which are never read: save them with save_pretrained."
        )
    return _remembered(files, tuple(path.stat().st_ctime_ns for path in files.folder.iterdir()))


@lru_cache(maxsize=4)
def _remembered(files: Files, version: tuple[int, ...]) -> Files:
    """With its checksum, until a file changes."""
    return files


def _from_hub(name: str) -> Files:
    from huggingface_hub import snapshot_download

    if Path(name).is_absolute() or name.startswith((".", "~")):
        raise UserError(f"There is no folder {name} with a pretrained model on this machine.")
    repository, wanted = _repository(name), [*_WEIGHTS, *_OTHERS]
    with suppress(OSError, ValueError):
        folder = Path(snapshot_download(repository, allow_patterns=wanted, local_files_only=True))
        if (files := Files(name, folder)).weights:
            return files
    try:
        return Files(name, Path(snapshot_download(repository, allow_patterns=wanted)))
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
