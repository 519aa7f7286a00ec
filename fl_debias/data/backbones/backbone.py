"""A pretrained model as a schema names it: which weights, at what size, and what was cut."""

import base64
import hashlib
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, lru_cache

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from bise_pruning.graph.cost import count_macs, count_parameters
from bise_pruning.graph.structure import Plan
from bise_pruning.graph.surgery import cut
from fl_debias.base import storage
from fl_debias.base.errors import UserError
from fl_debias.base.storage import Json
from fl_debias.base.tensors import Tensors
from fl_debias.data.backbones import networks
from fl_debias.data.backbones.files import Files, locate
from fl_debias.data.copies import private_copies_in
from fl_debias.data.dataset import Array
from fl_debias.data.settings import DataSettings

OPENED = "opened"  # in an encoding: the backbone is part of the model, which takes pixels or tokens
CPU = torch.device("cpu")
_READS = {False: "images", True: "texts"}
_PARTS_AT_ONCE = 32  # slices or pieces
_MOST_OPEN_PARTS = 16  # of one row, where gradients pass through them


@dataclass(frozen=True)
class Backbone:
    name: str
    checksum: str
    reads_texts: bool
    size: int  # an image's side, or the tokens in a piece of text
    plan: Plan = field(default_factory=dict, hash=False)
    # What is added to the weights that remain: safetensors as base64, since a schema is JSON.
    mends: str = field(default="", repr=False)
    # These follow from the above.
    width: int = field(default=0, compare=False)
    parameters: int = field(default=0, compare=False)
    macs: int = field(default=0, compare=False)  # for one slice, or one full piece

    @classmethod
    def named(cls, data: DataSettings, reads_texts: bool) -> "Backbone":
        files = locate(str(data.backbone), _READS[reads_texts])
        with networks.loading(files):
            if reads_texts:
                size = min(data.max_tokens, networks.own_length(files))
            else:
                size = data.image_size or networks.own_side(files)
        backbone = cls(files.name, files.checksum, reads_texts, size)
        # Kept, so that a run that finds all its features loads no model.
        if not (path := private_copies_in(data.cache) / f"costs-{backbone.digest}.json").exists():
            storage.write_json(path, backbone.costs())
        return replace(backbone, **storage.read_json(path))

    @classmethod
    def of(cls, encoding: Json) -> "Backbone":
        return cls(**encoding["backbone"])

    def encoding(self) -> Json:
        return {"kind": "vector", "shape": [self.width], "backbone": asdict(self)}

    def opened_encoding(self) -> Json:
        if self.reads_texts:
            inputs = {"kind": "text", "shape": [1, self.size], "integers": True}
        else:
            inputs = {"kind": "image", "shape": [3, self.size, self.size]}
        return self.encoding() | inputs | {OPENED: True}

    def costs(self) -> Json:
        network, example = self.loaded(CPU), self.example()
        return {
            "width": network(example).shape[1],
            "parameters": count_parameters(network),
            "macs": count_macs(network, example),
        }

    def without(self, plan: Plan, mends: Tensors) -> "Backbone":
        text = base64.b64encode(safetensors.torch.save(mends)).decode()
        smaller = replace(self, plan=plan, mends=text)
        return replace(smaller, **smaller.costs())

    @cached_property
    def digest(self) -> str:
        """Of all that decides the features. A model's name and folder do not."""
        fields = json.dumps([self.checksum, self.reads_texts, self.size, self.plan], sort_keys=True)
        return hashlib.sha256((fields + self.mends).encode()).hexdigest()[:32]

    @cached_property
    def files(self) -> Files:
        if (files := locate(self.name, _READS[self.reads_texts])).checksum != self.checksum:
            raise UserError(
                f"The files of the pretrained model {self.name} are not those that this run began "
                f"with (checksum {self.checksum[:12]}, now {files.checksum[:12]}). Put them back."
            )
        return files

    def network(self) -> nn.Module:
        """A new one, in eval mode."""
        with networks.loading(self.files):
            if self.reads_texts:
                network: nn.Module = networks.TextNetwork(self.files)
                self.pieces_of("")  # it sets the tokenizer up, which threads could not do together
            else:
                network = networks.ImageNetwork(self.files, self.size)
            network.eval().requires_grad_(False)
            if self.plan:
                network = cut(network, self.plan)
                for name, change in safetensors.torch.load(base64.b64decode(self.mends)).items():
                    network.get_parameter(name).add_(change)
            network(self.example())
        return network

    def loaded(self, device: torch.device) -> nn.Module:
        """The one that this process shares."""
        return _loaded(self, self.files, device)

    def example(self) -> Tensor:
        """One row, with one piece or slice."""
        if self.reads_texts:
            return torch.arange(self.size).view(1, 1, -1) % 5
        return torch.zeros(1, 1, 3, self.size, self.size)

    def preparation(self) -> Json:
        """What a program without this package must do before it calls `network`."""
        if not self.reads_texts:
            resize = "bicubic with antialiasing, to a square, without cropping"
            return {"side": self.size, "resize": resize, "channels": "RGB", "range": [0, 1]}
        tokenizer = networks.tokenizer_of(self.files).backend_tokenizer.to_str()
        return {"tokenizer": tokenizer, "piece": self.size, "padding": networks.PADDING}

    def pieces_of(self, text: str) -> Tensor:
        return networks.in_pieces(self.files, text, self.size)

    def slices_of(self, slices: Array) -> Tensor:
        return networks.resized(torch.from_numpy(np.array(slices, np.float32)), self.size)

    @torch.no_grad()
    def features(self, rows: Sequence[Tensor], device: torch.device) -> Array:
        """Each row's mean over all its slices, or over the tokens of all its pieces."""
        parts = [part for row in rows for part in row]
        network, found = self.loaded(device), []
        for at in range(0, len(parts), _PARTS_AT_ONCE):
            own = parts[at : at + _PARTS_AT_ONCE]
            batch = networks.padded(own)[:, None] if self.reads_texts else torch.stack(own)
            found.append(network(batch.to(device)).cpu())
        counts = [(part != networks.PADDING).sum() if self.reads_texts else 1 for part in parts]
        weights, sizes = torch.tensor(counts).float().clamp(min=1), [len(row) for row in rows]
        pairs = zip(weights.split(sizes), torch.cat(found).split(sizes), strict=True)
        return torch.stack([own / own.sum() @ features for own, features in pairs]).numpy()

    def stacked(self, rows: Sequence[Tensor]) -> Tensor:
        """As `network` takes them."""

        def spread(row: Tensor, count: int) -> Tensor:
            return row[((torch.arange(count) + 0.5) * len(row) / count).long()]

        if not rows:
            return self.stacked(list(self.example()))[:0]
        if self.reads_texts:
            return networks.padded([spread(row, min(len(row), _MOST_OPEN_PARTS)) for row in rows])
        if all(len(row) == 1 for row in rows):
            return torch.cat(list(rows))
        return torch.stack([spread(row, _MOST_OPEN_PARTS) for row in rows])


@lru_cache(maxsize=1)
def _loaded(backbone: Backbone, files: Files, device: torch.device) -> nn.Module:
    """The `files` are part of the key: the weights are mapped from them, and change with them."""
    return backbone.network().to(device)
