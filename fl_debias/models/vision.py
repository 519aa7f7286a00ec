"""torchvision's ResNet-18 and MobileNetV2, optionally pretrained."""

from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from fl_debias.base.errors import UserError
from fl_debias.models.split import SplitModel

ARCHITECTURES = {"resnet18": ("resnet18", "fc"), "mobilenet-v2": ("mobilenet_v2", "classifier.1")}


class _ThreeChannels(nn.Module):
    def forward(self, images: Tensor) -> Tensor:
        return images.expand(-1, 3, -1, -1)


def vision_model(name: str, classes: int, pretrained: str | None) -> SplitModel:
    from torchvision import models

    architecture, head = ARCHITECTURES[name]
    body = models.get_model(architecture)
    features = body.get_parameter(f"{head}.weight").shape[1]
    body.set_submodule(head, nn.Identity())
    if pretrained:
        try:
            missing, _ = body.load_state_dict(_weights(architecture, pretrained), strict=False)
        except (OSError, RuntimeError, ValueError, SafetensorError) as error:
            raise UserError(
                f"Cannot load model.pretrained={pretrained} ({str(error)[:200]}). It may be "
                "'imagenet', a .safetensors file, or a Hugging Face repository."
            ) from error
        if missing:
            raise UserError(f"model.pretrained={pretrained} is no {name}: it lacks {missing[0]}.")
    return SplitModel(nn.Sequential(_ThreeChannels(), body), nn.Linear(features, classes))


def _weights(architecture: str, source: str) -> dict[str, Tensor]:
    from torchvision import models

    if source == "imagenet":
        official = models.get_model_weights(architecture)["IMAGENET1K_V1"]
        return dict(official.get_state_dict(progress=False, check_hash=True, weights_only=True))
    if Path(source).suffix == ".safetensors":
        return load_file(source)
    from huggingface_hub import hf_hub_download

    return load_file(hf_hub_download(source, "model.safetensors"))
