"""Which settings have no effect on this kind of data, or of partition."""

from collections.abc import Iterator

from fl_debias.data.settings import LISTED, OWN, DataSettings, PartitionSettings

_DATA_SETTINGS = {
    "rho": ("digits", "biased-mnist", "multicolor-mnist", "corrupted-cifar10"),
    "second_rho": ("multicolor-mnist",),
    "severity": ("corrupted-cifar10",),
    "frost": ("corrupted-cifar10",),
    "label": ("celeba", *LISTED),
    "bias": ("celeba", *LISTED),
    "classes": OWN,
    "client": LISTED,
    "split": LISTED,
    "encoding": ("table", "text", "image-list"),
    "image": ("image-list",),
    "text": ("text",),
    **dict.fromkeys(("bias_as_feature", "ignore", "categorical", "numeric", "decimal"), ("table",)),
    "image_size": ("celeba", "image-list", "image-folders"),
    "tokenizer": ("civilcomments", "text"),
    "max_tokens": ("civilcomments", "text"),
}


def data_rules(data: DataSettings, partition: PartitionSettings) -> Iterator[tuple[bool, str, str]]:
    """(condition, the keys it silences, why). A key ending in a dot stands for its section."""
    for key, names in _DATA_SETTINGS.items():
        yield data.name not in names, f"data.{key}", f"data.name is {data.name}"
    yield data.name == "digits", "data.path", "the digits are built in"
    yield data.name == "arrays", "data.pixels", "arrays are standardised"
    yield data.client is not None, "partition. data.share", "data.client gives the partition"
    yield (
        data.name in ("civilcomments", "text", "table"),
        "data.pixels train.augment bise.augment bise.finetune.augment",
        "the data holds no images",
    )
    yield data.tokenizer is None, "data.max_tokens", "texts are bags of words"

    kind = f"partition.kind is {partition.kind}"
    yield partition.kind != "dirichlet", "partition.alpha", kind
    yield partition.kind != "pathological", "partition.classes", kind
    yield partition.kind != "file", "partition.file", kind
    yield partition.kind == "file", "partition.min_size data.share", "a file gives the partition"
