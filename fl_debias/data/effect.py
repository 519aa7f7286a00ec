"""Which settings have no effect on this kind of data, or of partition."""

from collections.abc import Iterator

from fl_debias.data.settings import LISTED, OWN, DataSettings, PartitionSettings

NO_IMAGES = "the data holds no images"
_DATA_SETTINGS = {
    "rho": ("digits", "biased-mnist", "multicolor-mnist", "corrupted-cifar10"),
    "second_rho": ("multicolor-mnist",),
    "severity": ("corrupted-cifar10",),
    "frost": ("corrupted-cifar10",),
    "balanced_splits": ("celeba",),
    "label": ("celeba", *LISTED),
    "bias": ("celeba", "datasets", *LISTED),
    "classes": OWN,
    "client": ("datasets", *LISTED),
    **dict.fromkeys(("split", "group", "bands", "missing", "not_missing", "categorical"), LISTED),
    **dict.fromkeys(("encoding", "sheet"), ("table", "text", "image-list")),
    "decimal": LISTED,
    "pixel_range": ("image-list", "image-folders"),
    "image": ("image-list",),
    "text": ("text",),
    **dict.fromkeys(("bias_as_feature", "ignore", "numeric", "columns"), ("table",)),
    "image_size": ("celeba", "image-list", "image-folders"),
    "tokenizer": ("civilcomments", "text"),
    "max_tokens": ("civilcomments", "text"),
}


def data_rules(data: DataSettings, partition: PartitionSettings) -> Iterator[tuple[bool, str, str]]:
    """(condition, the keys it silences, why). A key ending in a dot stands for its section."""
    yield bool(data.in_memory), "data.path data.encoding data.sheet", "the data is in memory"
    yield not data.bias, "data.bands", "there is no data.bias"
    may_cut = bool(data.bias) and data.rules > 1
    yield (
        data.name != "table" and not may_cut,
        "data.categorical data.decimal",
        "no numbers are read",
    )
    yield data.form == "datasets", "data.pixels", "a Dataset's inputs are passed on as they are"
    for key, names in _DATA_SETTINGS.items():
        yield data.form not in names, f"data.{key}", f"data.name is {data.name}"
    yield data.name == "digits", "data.path", "the digits are built in"
    yield data.name == "arrays", "data.pixels", "arrays are standardised"
    yield data.client is not None, "partition. data.share", "data.client gives the partition"
    yield (
        data.name in ("civilcomments", "text", "table"),
        "data.pixels train.augment bise.augment bise.finetune.augment",
        NO_IMAGES,
    )
    yield data.tokenizer is None, "data.max_tokens", "texts are bags of words"

    kind = f"partition.kind is {partition.kind}"
    yield partition.kind != "dirichlet", "partition.alpha", kind
    yield partition.kind != "pathological", "partition.classes", kind
    yield partition.kind != "feature", "partition.shift", kind
    yield partition.kind != "file", "partition.file", kind
    yield partition.kind == "file", "partition.min_size data.share", "a file gives the partition"
