"""Models as people write them. Each builder takes (shape, classes), as `model.name` asks."""

import warnings

import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations, prune

SHAPE = (3, 8, 8)


def samples(shape=SHAPE, size=129):
    """Two classes, and a bias that follows the label in three samples of four."""
    generator, label = torch.Generator().manual_seed(0), torch.arange(size) % 2
    x = torch.randn(size, *shape, generator=generator) + label.view(-1, 1, 1, 1)
    return x, label, torch.where(torch.arange(size) < 0.75 * size, label, 1 - label)


class Net(nn.Module):
    def __init__(self, shape=SHAPE, classes=2):
        super().__init__()
        self.conv = nn.Conv2d(shape[0], 6, 3, stride=2, padding=1)
        self.first, self.second = nn.Linear(96, 12), nn.Linear(12, 12)
        self.third, self.last = nn.Linear(12, 12), nn.Linear(12, 12)
        self.fc = nn.Linear(12, classes)

    def flatten(self, x):
        return self.conv(x).tanh().view(x.size(0), -1)

    def middle(self, x):
        return self.third(self.second(x).tanh()).tanh()

    def end(self, x):
        return self.fc(x)

    def forward(self, x):
        return self.end(self.last(self.middle(self.first(self.flatten(x)).tanh())).tanh())


def variant(change=None, **methods):
    def build(shape=SHAPE, classes=2):
        model = type("Variant", (Net,), methods)(shape, classes)
        with warnings.catch_warnings(action="ignore"):
            change and change(model)
        return model

    return build


def having(**parts):
    return lambda model: [setattr(model, name, make(model)) for name, make in parts.items()]


def _tie_memory(model):
    model.third.weight.data = model.second.weight.data.t()


def _auxiliary(self, x):
    early = self.first(self.flatten(x)).tanh()
    side = self.aux(early) if self.training else None
    logits = self.fc(self.last(self.middle(early)).tanh())
    return (logits, side) if self.training else logits


def _caching(self, x):
    self.features = x
    return self.fc(x)


def _time_first(self, x):
    steps = self.conv(x).tanh().flatten(2).permute(2, 0, 1)
    return self.mixer(steps).permute(1, 2, 0).flatten(1)


def _drop_path(self, x):
    branch = Net.middle(self, x)
    return x + (branch * x.new_empty(len(x), 1).bernoulli_(0.9) if self.training else branch)


def _silent_train(self, mode=True):
    nn.Module.train(self, mode)


def _buffers(model):
    model.register_buffer("mix", torch.randn(12, 12), persistent=False)
    model.register_buffer("order", torch.randperm(12))


class Cosine(nn.Module):
    def __init__(self, features, classes):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(classes, features))

    def forward(self, x):
        return 5 * functional.normalize(x) @ functional.normalize(self.weight).T


plain = variant()
quickstart = variant(flatten=lambda self, x: self.conv(x).tanh().view(-1, 6 * 4 * 4))
viewing_input = variant(flatten=lambda s, x: Net.flatten(s, x.view(len(x), -1).view(x.shape)))
in_place = variant(flatten=lambda self, x: Net.flatten(self, x.mul_(0.5)))
squeezing = variant(
    having(norm=lambda _: nn.BatchNorm1d(96)),
    flatten=lambda self, x: self.norm(Net.flatten(self, x).squeeze()),
)
time_first = variant(
    having(mixer=lambda _: nn.TransformerEncoderLayer(6, 2, 12)), flatten=_time_first
)
frozen = variant(lambda model: model.first.requires_grad_(False))
no_grad_backbone = variant(flatten=torch.no_grad()(Net.flatten))
silent_train = variant(train=_silent_train)
tied = variant(lambda model: setattr(model.third, "weight", model.second.weight))
tied_memory = variant(_tie_memory)
tied_by_use = variant(middle=lambda s, x: functional.linear(s.second(x), s.second.weight.T))
shared_layer = variant(having(third=lambda model: model.second))
aliased_head = variant(having(out=lambda model: model.fc), end=lambda self, x: self.out(x))
auxiliary = variant(
    having(aux=lambda _: nn.Sequential(nn.Linear(12, 8), nn.ReLU(), nn.Linear(8, 2))),
    forward=_auxiliary,
)
drop_path = variant(middle=_drop_path)
always_dropout = variant(middle=lambda self, x: functional.dropout(Net.middle(self, x), 0.2))
caching = variant(end=_caching)
by_keyword = variant(end=lambda self, x: self.fc(input=x))
weight_norm = variant(lambda model: nn.utils.weight_norm(model.second))
weight_norm_head = variant(lambda model: nn.utils.weight_norm(model.fc))
spectral_norm = variant(lambda model: nn.utils.spectral_norm(model.second))
parametrised = variant(lambda model: parametrizations.weight_norm(model.second))
parametrised_head = variant(lambda model: parametrizations.spectral_norm(model.fc))
masked_bias = variant(lambda model: prune.l1_unstructured(model.second, "bias", 0.5))
lazy = variant(having(first=lambda _: nn.LazyLinear(12), fc=lambda _: nn.LazyLinear(2)))
buffers = variant(_buffers, middle=lambda s, x: (Net.middle(s, x) @ s.mix)[:, s.order])
log_softmax = variant(end=lambda self, x: functional.log_softmax(self.fc(x), dim=1))
softmax = variant(end=lambda self, x: self.fc(x).softmax(1))
one_logit = variant(having(fc=lambda _: nn.Linear(12, 1)), end=lambda s, x: s.fc(x).squeeze(1))
sigmoid = variant(having(fc=lambda _: nn.Linear(12, 1)), end=lambda s, x: s.fc(x).sigmoid())
features_first = variant(end=lambda self, x: (x, self.fc(x)))
named_output = variant(end=lambda self, x: {"embedding": x, "out": self.fc(x)})
temperature = variant(end=lambda self, x: self.fc(x) / 2)
functional_head = variant(end=lambda s, x: functional.linear(x, s.fc.weight, s.fc.bias))
cosine_head = variant(having(fc=lambda _: Cosine(12, 2)))
convolutional_head = variant(
    having(fc=lambda _: nn.Conv1d(12, 2, 1)), end=lambda s, x: s.fc(x[:, :, None]).mean(2)
)


def compiled(shape=SHAPE, classes=2):
    return torch.compile(Net(shape, classes), backend="eager")


def partly_compiled(shape=SHAPE, classes=2):
    return variant(having(second=lambda m: torch.compile(m.second, backend="eager")))(shape)


def data_parallel(shape=SHAPE, classes=2):
    return nn.DataParallel(Net(shape, classes))


# Each model, and why layers of it are left whole.
REPARAMETRISED = {"first": "enters the reparametrised", "second": "is a reparametrised"}
TIED = {"first": "tied weights", "second": "tied weights", "third": "tied weights"}
MODELS = {
    "plain": {},
    "quickstart": {"conv": "number of channels"},
    "viewing_input": {},
    "in_place": {},
    "squeezing": {},
    "time_first": {"conv": "attention", "mixer.linear2": "", "mixer.self_attn.out_proj": "call"},
    "frozen": {},
    "no_grad_backbone": {},
    "silent_train": {},
    "tied": TIED,
    "tied_memory": TIED,
    "tied_by_use": {"first": "number of channels", "second": "linear", "third": "not call"},
    "shared_layer": {},
    "aliased_head": {},
    "auxiliary": {"aux.0": "feeds no layer", "aux.2": "feeds no layer"},
    "drop_path": {},
    "always_dropout": {},
    "caching": {},
    "by_keyword": {},
    "weight_norm": REPARAMETRISED,
    "weight_norm_head": {"last": "reparametrised"},
    "spectral_norm": REPARAMETRISED,
    "parametrised": REPARAMETRISED,
    "parametrised_head": {"last": "reparametrised"},
    "masked_bias": REPARAMETRISED,
    "lazy": {},
    "buffers": {"third": "matmul"},
    "log_softmax": {},
    "softmax": {},
    "one_logit": {},
    "sigmoid": {},
    "features_first": {},
    "named_output": {},
    "temperature": {},
    "functional_head": {"last": "linear", "fc": "not call"},
    "cosine_head": {"last": "normalize"},
    "convolutional_head": {},
    "compiled": {},
    "partly_compiled": {},
    "data_parallel": {},
}


def probabilities(name, output):
    """What the model's author means by its output."""
    if name in ("one_logit", "sigmoid"):
        yes = output.flatten() if name == "sigmoid" else output.sigmoid()
        return torch.stack([1 - yes, yes], 1)
    output = {"features_first": lambda: output[1], "named_output": lambda: output["out"]}.get(
        name, lambda: output
    )()
    return output if name == "softmax" else output.softmax(1)
