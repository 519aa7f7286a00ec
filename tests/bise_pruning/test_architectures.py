"""Pruned equals gated, for every family, under random masks."""

import pytest
import timm
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torchvision import models
from torchvision.models.convnext import CNBlockConfig
from torchvision.models.efficientnet import MBConvConfig
from torchvision.models.googlenet import Inception
from torchvision.models.inception import InceptionA, InceptionB
from torchvision.models.regnet import BlockParams
from torchvision.models.resnet import BasicBlock, Bottleneck

from bise_pruning import BiseError
from bise_pruning.graph.analysis import find_structure
from bise_pruning.graph.calling import logits_of
from bise_pruning.graph.cost import count_macs, count_parameters
from bise_pruning.graph.gates import GatedModel
from bise_pruning.graph.structure import ChannelGroup, Slice, Structure
from bise_pruning.graph.surgery import remove
from fl_debias.models import small

BERT = {
    "vocab_size": 50,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 48,
}
VIT = BERT | {"image_size": 16, "patch_size": 4}
WITH_HEADS = ("timm-vit", "hf-vit", "dinov2", "bert", "roberta", "distilbert")


def narrow_classifier(model, features):
    """The published classifier of AlexNet would cost the test a gigabyte."""
    model.classifier = nn.Sequential(nn.Linear(features, 32), nn.ReLU(), nn.Linear(32, 10))
    return model


def pooled(body, features):
    return nn.Sequential(body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(features, 10))


def without_weights(build):
    with torch.device("meta"):
        return build()


# Name -> how to build it, and the side of its images; None for text.
FAMILIES = {
    "mlp": (lambda: small.mlp([3, 8, 8], 10, 1, 3), 8),
    "cnn": (lambda: small.cnn([3, 28, 28], 10), 28),
    "compact": (lambda: small.compact([3, 28, 28], 10, 1), 28),
    "bise-convnet": (lambda: small.bise_convnet([3, 12, 12], 10), 12),
    "resnet": (lambda: models.ResNet(BasicBlock, [2, 1, 1, 1]), 32),
    "resnext": (lambda: models.ResNet(Bottleneck, [1, 1, 1, 1], groups=8, width_per_group=4), 32),
    "mobilenet-v2": (lambda: models.MobileNetV2(10, 0.25, [[1, 16, 1, 1], [6, 64, 2, 2]]), 32),
    "mobilenet-v3": (models.mobilenet_v3_small, 32),
    "mnasnet": (lambda: models.MNASNet(0.1, 10), 32),
    "efficientnet": (lambda: models.EfficientNet([MBConvConfig(6, 3, 2, 16, 24, 2)], 0.2), 32),
    "regnet": (
        lambda: models.RegNet(BlockParams([1, 2], [16, 32], [8, 8], [1, 1], [2, 2], 0.25)),
        32,
    ),
    "shufflenet": (lambda: models.ShuffleNetV2([2, 2, 2], [8, 16, 32, 64, 256]), 32),
    "squeezenet": (models.squeezenet1_1, 32),
    "densenet": (lambda: models.DenseNet(8, (2, 3, 2), 16), 32),
    "googlenet": (lambda: pooled(Inception(3, 8, 8, 8, 8, 8, 8), 32), 8),
    "inception": (lambda: pooled(nn.Sequential(InceptionA(3, 32), InceptionB(256)), 736), 8),
    "alexnet": (
        lambda: narrow_classifier(without_weights(models.alexnet), 9216).to_empty(device="cpu"),
        64,
    ),
    "vgg": (
        lambda: pooled(models.vgg.make_layers([8, "M", 16, 16, "M"], batch_norm=True), 16),
        32,
    ),
    "convnext": (
        lambda: models.ConvNeXt(
            [CNBlockConfig(16, 32, 2), CNBlockConfig(32, None, 2)], layer_scale=1, num_classes=10
        ),
        32,
    ),
    "vit": (lambda: models.VisionTransformer(16, 4, 2, 2, 16, 64, num_classes=10), 16),
    "swin": (
        lambda: models.SwinTransformer([4, 4], 16, [2, 2], [2, 2], [4, 4], num_classes=10),
        32,
    ),
    "timm-resnet": (lambda: timm.create_model("test_resnet"), 32),
    "timm-vit": (
        lambda: timm.models.VisionTransformer(16, 4, embed_dim=32, depth=2, num_heads=4),
        16,
    ),
    "hf-vit": (lambda: transformers.ViTForImageClassification(transformers.ViTConfig(**VIT)), 16),
    "dinov2": (
        lambda: transformers.Dinov2ForImageClassification(transformers.Dinov2Config(**VIT)),
        16,
    ),
    "bert": (
        lambda: transformers.BertForSequenceClassification(transformers.BertConfig(**BERT)),
        None,
    ),
    "roberta": (
        lambda: transformers.RobertaForSequenceClassification(transformers.RobertaConfig(**BERT)),
        None,
    ),
    "distilbert": (
        lambda: transformers.DistilBertForSequenceClassification(
            transformers.DistilBertConfig(
                vocab_size=50, dim=32, n_layers=2, n_heads=4, hidden_dim=48
            )
        ),
        None,
    ),
}


@torch.no_grad()
def enliven(model):
    """Weights under which every unit matters, and BatchNorm statistics far from 0 and 1."""
    for module in model.modules():
        if isinstance(module, nn.Linear | nn.Conv2d):
            nn.init.normal_(module.weight, std=module.weight[0].numel() ** -0.5)
            if module.bias is not None:
                nn.init.normal_(module.bias, std=0.2)
        elif isinstance(module, nn.BatchNorm2d):
            module.weight.uniform_(0.8, 1.6)
            module.bias.normal_(std=0.3)
            module.running_mean.normal_(std=0.3)
            module.running_var.uniform_(0.6, 1.5)
    return model.eval()


@pytest.mark.parametrize("family", FAMILIES)
def test_pruned_equals_gated(family):
    build, side = FAMILIES[family]
    if side:
        example = torch.randn(2, 3, side, side)
    else:
        example = {
            "input_ids": torch.randint(3, 50, (2, 9)),
            "attention_mask": (torch.arange(9) < torch.tensor([[9], [6]])).long(),
        }
    model = enliven(build())
    structure = find_structure(model, example)
    gated, unpruned = GatedModel(model, structure), logits_of(model, example)

    @settings(max_examples=2)
    @given(st.integers(0, 2**31), st.floats(0.4, 0.8))
    def holds(seed, removed):
        generator = torch.Generator().manual_seed(seed)
        mask = structure.mask(torch.rand(structure.units, generator=generator) - removed)
        pruned = remove(model, structure, mask, example)
        output = logits_of(pruned, example)
        torch.testing.assert_close(output, gated(example, mask)[0], atol=1e-4, rtol=0)
        assert (output - unpruned).abs().max() > 1e-2
        assert count_parameters(pruned) < 0.9 * count_parameters(model)
        if family in WITH_HEADS[:3]:
            macs = count_macs(pruned, example) / count_macs(model, example)
            assert structure.shares(mask)[1] == pytest.approx(macs)

    holds()
    heads = [group.size for group in structure.groups if group.name.endswith("(heads)")]
    assert heads == ([4, 4] if family in WITH_HEADS else [])


def test_a_batch_taken_in_parts_has_the_same_gradient(monkeypatch):
    model, example = enliven(FAMILIES["dinov2"][0]()), torch.randn(7, 3, 16, 16)
    gated, batches = GatedModel(model, find_structure(model, example)), []
    gated.model.register_forward_pre_hook(lambda _, args: batches.append(len(args[0])))
    gates = torch.rand(7, gated.structure.units, requires_grad=True)

    def gradient():
        logits, features = gated(example, gates)
        return torch.autograd.grad(logits.square().sum() + features.std(0).sum(), gates)

    whole = gradient()
    monkeypatch.setattr("bise_pruning.graph.gates.MAX_KEPT_VALUES", 1)
    torch.testing.assert_close(gradient(), whole)
    assert batches[:4] == [7, 3, 2, 2]


def test_kept_weights_are_bit_identical():
    example = torch.randn(2, 3, 8, 8)
    layers = (
        nn.Conv2d(3, 4, 3),
        nn.BatchNorm2d(4),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d((1, 2)),
        nn.Flatten(),
        nn.Linear(8, 2),
    )
    model = enliven(nn.Sequential(*layers))
    pruned = remove(
        model, find_structure(model, example), torch.tensor([True, False, False, True]), example
    )
    for name, kept in pruned.state_dict().items():
        original = model.state_dict()[name]
        if name == "5.weight":
            original = original[:, [0, 1, 6, 7]]
        elif original.shape[:1] == (4,):
            original = original[[0, 3]]
        assert torch.equal(kept, original), name
    assert count_macs(pruned, example) == 6 * 6 * 27 * 2 + 4 * 2


class Between(nn.Module):
    def __init__(self, operation):
        super().__init__()
        self.first, self.operation = nn.Conv2d(3, 8, 1), operation
        self.second, self.head = nn.Conv2d(8, 6, 1), nn.Linear(6, 2)

    def forward(self, x):
        return self.head(self.second(self.operation(self.first(x))).relu().mean((2, 3)))


@pytest.mark.parametrize(
    ("operation", "reason"),
    [
        (nn.GroupNorm(2, 8), "group_norm"),
        (nn.LayerNorm([8, 4, 4]), "layer_norm"),
        (nn.Conv2d(8, 8, 1, groups=2), "grouped convolution"),
        (nn.Softmax(dim=1), "softmax"),
        (lambda x: x - x.mean(1, keepdim=True), "mean"),
        (lambda x: x.view(-1, 8, 4, 4), "number of channels"),
        (lambda x: x * torch.arange(8.0).view(8, 1, 1), "cannot be removed"),
    ],
)
def test_what_cannot_be_removed_exactly_is_left_whole_and_listed(operation, reason):
    structure = find_structure(Between(operation), torch.randn(2, 3, 4, 4))
    assert [group.name for group in structure.groups] == ["second"]
    assert reason in structure.left_whole["first"]


def test_every_layer_keeps_a_channel():
    structure = find_structure(Between(nn.PReLU(8)), torch.randn(2, 3, 4, 4))
    assert structure.kept(structure.mask(-1 - torch.rand(14))) == {
        "first": (1, 8),
        "second": (1, 6),
    }


def test_removal_is_verified():
    every = list(range(8))
    wrong = ChannelGroup(
        "first", 8, [Slice("first", "out", every, every), Slice("second", "in", every, every)]
    )
    with pytest.raises(BiseError, match="differs from the gated"):
        remove(
            Between(nn.Softmax(dim=1)),
            Structure("head", [wrong]),
            torch.arange(8) < 4,
            torch.randn(2, 3, 4, 4),
        )
