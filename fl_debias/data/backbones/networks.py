"""Any model of timm or transformers, as a module from prepared pixels or tokens to features."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from bise_pruning.graph.calling import failure
from fl_debias.base.errors import UserError
from fl_debias.base.storage import Json
from fl_debias.data.backbones.files import Files

PADDING = -1  # among token ids
_IMAGENET = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
_FROM_TIMM = ("input_size", "fixed_input_size", "num_classes", "classifier", "first_conv")


class ImageNetwork(nn.Module):
    """Takes [rows, 3, side, side] from 0 to 1, or volumes as [rows, slices, 3, side, side]."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, files: Files, side: int) -> None:
        super().__init__()
        config = files.settings("config.json")
        self.is_timm = files.is_timm
        self.body = _timm_body(files, config, side) if self.is_timm else _body(files, "vision")
        parameters = inspect.signature(self.body.forward).parameters
        can_stretch = "interpolate_pos_encoding" in parameters and side != own_side(files)
        self.options = {"interpolate_pos_encoding": True} if can_stretch else {}
        for name, values in zip(("mean", "deviation"), _scaling(files, config), strict=True):
            self.register_buffer(name, values.view(-1, 1, 1), persistent=False)

    def forward(self, pixels: Tensor) -> Tensor:
        if pixels.dim() == 5:
            return self(pixels.flatten(0, 1)).unflatten(0, pixels.shape[:2]).mean(1)
        pixels = pixels.mean(1, keepdim=True) if len(self.mean) == 1 else pixels
        pixels = (pixels - self.mean) / self.deviation
        if self.is_timm:
            return self.body(pixels)
        output = self.body(pixel_values=pixels, **self.options)
        tokens, pooled = output.last_hidden_state, output.get("pooler_output")
        if hasattr(getattr(self.body, "embeddings", None), "cls_token"):  # as DINOv2 is probed
            return torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], 1)
        if pooled is not None:
            return pooled.flatten(1)
        return tokens.mean((2, 3) if tokens.dim() == 4 else 1)


class TextNetwork(nn.Module):
    """Takes token ids as [rows, pieces, tokens], filled up with PADDING, and averages them all."""

    def __init__(self, files: Files) -> None:
        super().__init__()
        self.body = _body(files, "text")
        if getattr(self.body, "pooler", None):  # the mean of the tokens takes its place
            self.body.register_module("pooler", None)

    def forward(self, tokens: Tensor) -> Tensor:
        pieces = tokens.flatten(0, 1)
        is_real = pieces != PADDING
        is_first = torch.arange(pieces.shape[1], device=pieces.device) == 0  # of an empty piece
        ids, mask = pieces * is_real, (is_real | is_first).long()
        states = self.body(input_ids=ids, attention_mask=mask).last_hidden_state
        # The last layer keeps the sense, but blurs the words.
        if (embed := getattr(self.body, "embeddings", None)) is not None:
            states = torch.cat([states, embed(input_ids=ids)], 2)
        sums = (states * is_real[:, :, None]).sum(1)
        counts = (tokens != PADDING).sum((1, 2)).clamp(min=1)
        return sums.unflatten(0, tokens.shape[:2]).sum(1) / counts[:, None]


def resized(slices: Tensor, side: int) -> Tensor:
    """[slices, height, width, 1 or 3] as a network takes them. Nothing is cropped away."""
    slices = slices.permute(0, 3, 1, 2)
    slices = functional.interpolate(slices, (side, side), mode="bicubic", antialias=True)
    return slices.clamp_(0, 1).expand(-1, 3, -1, -1)


def in_pieces(files: Files, text: str, length: int) -> Tensor:
    """[pieces, tokens]: all of the text, in pieces of at most `length` tokens."""
    encode = tokenizer_of(files)
    pieces = encode(text, truncation=True, max_length=length, return_overflowing_tokens=True)
    return padded([torch.tensor(own or [PADDING]) for own in pieces["input_ids"]])


def padded(parts: Sequence[Tensor]) -> Tensor:
    """Tokens of any lengths, stacked."""
    shape = [max(sizes) for sizes in zip(*(part.shape for part in parts), strict=True)]
    stacked = torch.full((len(parts), *shape), PADDING)
    for place, part in zip(stacked, parts, strict=True):
        place[tuple(map(slice, part.shape))] = part
    return stacked


def own_side(files: Files) -> int:
    """The size of the images that the model was made for."""
    config, processor = files.settings("config.json"), files.settings("preprocessor_config.json")
    if files.is_timm:
        return config.get("pretrained_cfg", config).get("input_size", [224])[-1]
    size = processor.get("crop_size") if processor.get("do_center_crop") else processor.get("size")
    size = size or config.get("vision_config", config).get("image_size", 224)
    return min(filter(None, size.values())) if isinstance(size, dict) else size


def own_length(files: Files) -> int:
    """The most tokens that the model takes at once."""
    config = files.settings("config.json")
    positions = config.get("text_config", config).get("max_position_embeddings", 514) - 2
    return int(min(positions, files.settings("tokenizer_config.json").get("model_max_length", 512)))


@lru_cache(maxsize=2)
def tokenizer_of(files: Files) -> Any:
    if not files.preparation:  # transformers would make up one that knows no word
        raise UserError(
            f"The pretrained model {files.name} cannot read texts: it has no tokenizer."
        )
    with loading(files):
        return quiet_transformers().AutoTokenizer.from_pretrained(
            files.folder, trust_remote_code=False
        )


@contextmanager
def loading(files: Files) -> Iterator[None]:
    """The libraries raise errors of every kind. They also draw random weights, which none uses."""
    try:
        with torch.random.fork_rng([]):
            yield
    except UserError:
        raise
    except Exception as error:
        raise UserError(
            f"The pretrained model {files.name} cannot read {files.reads}: {failure(error)[:300]}"
        ) from error


def _scaling(files: Files, config: Json) -> tuple[Tensor, Tensor]:
    """Each channel's mean and deviation, on a scale of 0 to 1."""
    if files.is_timm:
        own = config.get("pretrained_cfg", config)
        return torch.tensor(own.get("mean", _IMAGENET[0])), torch.tensor(
            own.get("std", _IMAGENET[1])
        )
    own = files.settings("preprocessor_config.json")
    white = 255 * (own.get("rescale_factor", 1 / 255) if own.get("do_rescale", True) else 1)
    usual = own.get("image_mean", _IMAGENET[0]), own.get("image_std", _IMAGENET[1])
    mean, deviation = usual if own.get("do_normalize", True) else (0.0, 1.0)
    channels = torch.full((config.get("num_channels", 3),), 1 / white)
    return channels * torch.tensor(mean), channels * torch.tensor(deviation)


def _timm_body(files: Files, config: Json, side: int) -> nn.Module:
    """Built by its architecture's name alone, so that a config can name no other file."""
    import timm

    own = config.get("pretrained_cfg", config)
    source = {key: own[key] for key in _FROM_TIMM if key in own} | {"file": str(files.weights[0])}
    options = {"in_chans": own.get("input_size", [3])[0]} | config.get("model_args", {})
    options |= {"img_size": side} if own.get("fixed_input_size") else {}
    options |= {"pretrained_cfg": source, "pretrained_cfg_overlay": None, "num_classes": 0}
    return timm.models.model_entrypoint(config["architecture"])(pretrained=True, **options)


def _body(files: Files, tower: str) -> nn.Module:
    body, found = quiet_transformers().AutoModel.from_pretrained(
        files.folder, use_safetensors=True, trust_remote_code=False, output_loading_info=True
    )
    if lacking := [key for key in found["missing_keys"] if not key.startswith("pooler.")]:
        raise UserError(f"The pretrained model {files.name} has no weights for {min(lacking)}.")
    if found["missing_keys"]:  # it would be random
        body.pooler = None
    body.config.use_cache = False
    if body.config.is_encoder_decoder:
        body = body.get_encoder()
    return getattr(body, f"{tower}_model", body).float()  # CLIP has one of each


def quiet_transformers() -> Any:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers
