"""Which settings have no effect, given the others."""

from collections.abc import Iterator

from fl_debias.config.model import Config
from fl_debias.data.settings import LISTED, OWN
from fl_debias.models.build import PRETRAINABLE, SCALABLE

_RETRAINING_BASELINES = {"last-layer", "finetune-only", "reweighted"}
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
    "image": ("image-list",),
    "text": ("text",),
    **dict.fromkeys(("bias_as_feature", "ignore", "categorical", "numeric", "decimal"), ("table",)),
    "image_size": ("celeba", "image-list", "image-folders"),
    "tokenizer": ("civilcomments", "text"),
    "max_tokens": ("civilcomments", "text"),
}


def why_unused(config: Config, key: str) -> str | None:
    """The reason that `key` has no effect, or None if it has one."""
    for applies, keys, reason in _rules(config):
        for pattern in keys.split():
            whole_section = pattern.endswith(".") and key != f"{pattern}enabled"
            if applies and (key == pattern or (whole_section and key.startswith(pattern))):
                return reason
    return None


def _rules(config: Config) -> Iterator[tuple[bool, str, str]]:
    """(condition, the keys it silences, why). A key ending in a dot stands for its section."""
    data, partition, train = config.data, config.partition, config.train
    dbe, bise = config.dbe, config.bise

    deployed = config.is_deployed
    yield deployed, "data.path data.frost", "each site names its own data, in its node config"
    yield (
        deployed,
        "workers gpu_share partition. data.client data.share",
        "the clients are real sites",
    )
    yield deployed and config.analysis, "analysis", "features never leave a real site"
    yield config.device == "cpu", "gpu_share", "device is cpu"
    yield bool(config.workers and config.gpu_share), "gpu_share", "workers divide the GPUs evenly"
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

    model = f"model.name is {config.model.name}"
    yield config.model.name not in SCALABLE, "model.width", model
    yield config.model.name != "mlp", "model.depth", model
    yield config.model.name not in PRETRAINABLE, "model.pretrained", model
    yield train.optimizer != "sgd", "train.momentum", f"train.optimizer is {train.optimizer}"
    yield train.schedule != "steps", "train.milestones", f"train.schedule is {train.schedule}"

    algorithm = f"algorithm.name is {config.algorithm.name}"
    yield not config.algorithm.kind.takes_dbe, "dbe.", algorithm
    yield not dbe.enabled, "dbe.", "dbe.enabled is false"
    yield (
        not dbe.mean_regularization,
        "dbe.kappa dbe.momentum dbe.distance dbe.client_mean dbe.consensus",
        "dbe.mean_regularization is false",
    )
    recalibrates = config.debiases and config.has_prbm
    uncalibrated = not (config.calibrates or recalibrates or config.late_clients)
    yield uncalibrated, "calibration.", "calibration is off"

    silenced = "bise. bise.finetune.enabled"
    yield (
        not config.algorithm.kind.has_global_model,
        silenced,
        f"{algorithm}, which has no global model",
    )
    yield bise.enabled is False, silenced, "bise.enabled is false"
    yield not config.debiases, silenced, "the data has no bias labels and bise.enabled is not true"
    yield bise.schedule == "sampled", "bise.epochs", "bise.schedule is sampled"
    yield bise.schedule == "epochs", "bise.steps", "bise.schedule is epochs"
    yield bise.gamma == 0, "bise.probe_lr bise.probe_epochs", "bise.gamma is 0"
    yield bise.where == "federated", "bise.data_path", "bise.where is federated"
    yield bise.where == "central", "bise.finetune.rounds", "bise.where is central"
    yield not config.infers_bias, "bise.identifier_rounds", "the data has bias labels"
    yield "reweighted" not in bise.baselines, "bise.reweighted_factor", "that baseline is not run"
    retrains = bise.finetune.enabled or _RETRAINING_BASELINES & set(bise.baselines)
    yield not retrains, "bise.finetune.", "bise.finetune.enabled is false"
