"""Which settings have no effect, given the others."""

from collections.abc import Iterable, Iterator
from operator import attrgetter

from fl_debias.config.model import Config
from fl_debias.config.pretrained import cuts_backbone
from fl_debias.config.private import UNUSED, UNUSED_ON_CLIENTS
from fl_debias.data.effect import NO_IMAGES, data_rules
from fl_debias.debiasing.stages import debiasing_stages
from fl_debias.models.build import INITIALISABLE, PRETRAINABLE, SCALABLE


def unused(config: Config, keys: Iterable[str]) -> dict[str, str]:
    """Those of `keys` that have no effect, each with the first reason."""
    rules = [(own, why) for applies, each, why in _rules(config) if applies for own in each.split()]
    found: dict[str, str] = {}
    for key in keys:
        for pattern, reason in rules:
            whole_section = pattern.endswith(".") and key != f"{pattern}enabled"
            if key == pattern or (whole_section and key.startswith(pattern)):
                found.setdefault(key, reason)
    # A user's own augmentation may work on any inputs.
    return {
        k: why for k, why in found.items() if why != NO_IMAGES or ":" not in attrgetter(k)(config)
    }


def _rules(config: Config) -> Iterator[tuple[bool, str, str]]:
    """(condition, the keys it silences, why). A key ending in a dot stands for its section."""
    data, partition, train = config.data, config.partition, config.train
    dbe, bise = config.dbe, config.bise

    deployed = config.is_deployed
    yield deployed, "data.path data.frost", "each site names its own data, in its node config"
    yield (
        deployed,
        "engine workers gpu_share partition. data.client data.share",
        "the clients are real sites",
    )
    yield deployed and config.analysis, "analysis", "features never leave a real site"
    yield config.engine == "inline", "workers gpu_share timeout", "engine is inline"
    yield config.device == "cpu", "gpu_share", "device is cpu"
    yield bool(config.workers and config.gpu_share), "gpu_share", "workers divide the GPUs evenly"
    yield from data_rules(data, partition)
    is_private = config.privacy.is_private
    yield not is_private, "privacy.delta privacy.steps privacy.sampling", "there is no epsilon"
    for keys, reason in (UNUSED | (UNUSED_ON_CLIENTS if bise.where == "federated" else {})).items():
        yield is_private, keys, f"under privacy.epsilon, {reason}"

    model = f"model.name is {config.model.name}"
    yield config.model.name not in SCALABLE, "model.width", model
    yield config.model.name not in INITIALISABLE, "model.init", model
    yield config.model.name != "mlp", "model.depth", model
    yield config.model.name not in PRETRAINABLE, "model.pretrained", model
    yield not data.backbone, "model.unfreeze", "there is no pretrained model"
    yield train.optimizer != "sgd", "train.momentum", f"train.optimizer is {train.optimizer}"
    schedule = f"train.schedule is {train.schedule}"
    yield train.schedule != "steps", "train.milestones", schedule
    yield train.schedule != "cosine", "train.past_rates train.restart_lr", schedule
    yield not train.past_rates, "train.restart_lr", "no run is being extended"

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
    may_debias = config.debiases or config.may_take_site
    yield not may_debias, silenced, "the data has no bias labels and bise.enabled is not true"
    learning = "schedule epochs gamma gates initial_logit halvings optimizer lr select augment"
    probes = "bise.probe_lr bise.probe_momentum bise.probe_weight_decay bise.probe_epochs"
    of_gates = " ".join([*(f"bise.{key}" for key in learning.split()), probes, "bise.max_rows"])
    yield cuts_backbone(config), of_gates, "a backbone's units are ranked, and no gate is learnt"
    yield bise.schedule == "sampled", "bise.epochs", "bise.schedule is sampled"
    yield bise.schedule == "epochs", "bise.steps", "bise.schedule is epochs"
    yield bise.gamma == 0, probes, "bise.gamma is 0"
    yield bise.select == "last", "bise.weigh_validation", "bise.select is last"
    yield bise.where == "federated", "bise.data_path", "bise.where is federated"
    in_rounds = "bise.finetune.rounds bise.finetune.server_momentum"
    yield bise.where == "central", in_rounds, "bise.where is central"
    yield config.goal != "worst-group", "bise.finetune.group_lr", f"goal is {config.goal}"
    is_flat = config.model.name in ("mlp", "linear", "transformer")
    yield is_flat, "bise.finetune.mix_statistics", f"{model}, which has no convolution"
    retrained = [stage for stage in debiasing_stages(bise) if stage.phase == "finetune"]
    yield all(s.start for s in retrained), "bise.reweighted_factor", "that baseline is not run"
    yield not retrained, "bise.finetune.", "bise.finetune.enabled is false"
