"""Which settings have no effect on this kind of data, or of partition."""

from collections.abc import Iterator

from fl_debias.data.forms.registry import FORMS, form_of
from fl_debias.data.settings import DataSettings, PartitionSettings

NO_IMAGES = "the data holds no images"
_OF_BENCHMARKS = {
    "rho": ("digits", "biased-mnist", "multicolor-mnist", "corrupted-cifar10"),
    "second_rho": ("multicolor-mnist",),
    **dict.fromkeys(("severity", "frost"), ("corrupted-cifar10",)),
    **dict.fromkeys(("balanced_splits", "label", "bias", "image_size"), ("celeba",)),
    **dict.fromkeys(("tokenizer", "max_tokens"), ("civilcomments",)),
}
_AUGMENTS = "train.augment bise.augment bise.finetune.augment"


def data_rules(data: DataSettings, partition: PartitionSettings) -> Iterator[tuple[bool, str, str]]:
    """(condition, the keys it silences, why). A key ending in a dot stands for its section."""
    form, has_backbone = form_of(data), data.backbone is not None
    yield bool(data.in_memory), "data.path data.encoding data.sheet", "the data is in memory"
    yield not data.bias + data.audit, "data.bands", "there is no data.bias"
    yield not form.has_images, f"data.pixels {_AUGMENTS}", NO_IMAGES

    known = {*_OF_BENCHMARKS, *" ".join(one.settings for one in FORMS.values()).split()}
    used = {key for key, names in _OF_BENCHMARKS.items() if data.name in names}
    used |= set(form.settings.split()) if data.form in FORMS else {"pixels"}
    used |= {"image_size"} if has_backbone and form.has_images else set()
    yield True, " ".join(f"data.{key}" for key in known - used), f"data.name is {data.name}"
    yield data.name == "digits", "data.path", "the digits are built in"
    yield data.client is not None, "partition. data.share", "data.client gives the partition"
    yield data.tokenizer is None and not has_backbone, "data.max_tokens", "texts are bags of words"
    own = "a pretrained model prepares its own inputs"
    yield has_backbone, f"data.pixels data.tokenizer {_AUGMENTS}", own

    kind = f"partition.kind is {partition.kind}"
    yield partition.kind != "dirichlet", "partition.alpha", kind
    yield partition.kind != "pathological", "partition.classes", kind
    yield partition.kind != "feature", "partition.shift", kind
    yield partition.kind != "file", "partition.file", kind
    yield partition.kind == "file", "partition.min_size data.share", "a file gives the partition"
