"""The settings under differential privacy: its own defaults, and what has no private form."""

from collections.abc import Iterator

from fl_debias.base.errors import UserError
from fl_debias.config.layers import Flat
from fl_debias.config.model import Config
from fl_debias.debiasing.stages import later_stages

_DEFAULTS: Flat = {
    "analysis": False,
    "data.parsing.row_by_row": True,
    # Adam's steps do not grow with the noise, so one rate suits any epsilon and any amount of data.
    "train.optimizer": "adam",
    "train.lr": 0.005,
    "train.schedule": "cosine",
    "train.weight_decay": 0.0,
    "train.clip": 1.0,
    "dbe.kappa": 0.05,
    "bise.schedule": "sampled",
    "bise.select": "last",
    "bise.steps": 20,
    "bise.augment": "none",
    "bise.baselines": [],
    "bise.finetune.optimizer": "adam",
    "bise.finetune.lr": 0.002,
    "bise.finetune.steps": 60,
    "bise.finetune.rounds": 20,
    "bise.finetune.augment": "none",
    "bise.finetune.sampling_power": 0.85,
    "bise.finetune.logit_adjustment": 0.0,
}
_BY_MODEL: dict[str, Flat] = {
    "mlp": {
        **{"model.width": 0.32, "model.depth": 1, "train.lr": 0.03, "train.clip": 4.0},
        **{"privacy.steps": 100, "privacy.sampling": 0.1, "bise.finetune.lr": 0.02},
    },
    "linear": {
        **{"train.lr": 0.01, "train.clip": 4.0, "privacy.steps": 60, "privacy.sampling": 0.5},
        "bise.finetune.lr": 0.005,
    },
    "compact": {"model.width": 0.5, "train.lr": 0.012},
    "wavelets": {"model.width": 1.0, "train.lr": 0.01, "bise.finetune.lr": 0.01},
}

# Settings without effect, and why.
_IN_STEPS = "privacy.sampling and the numbers of steps take its place"
UNUSED = {
    "train.batch_size train.epochs train.drop_last": _IN_STEPS,
    "train.keep_optimizer": "the server takes every step",
    "train.kernels train.precision": "each record's gradient is computed apart, in float32",
    "train.private_rate": "PRBM is fitted only after training",
    "evaluate_every": "only finished models are scored",
    "dbe.momentum dbe.client_mean dbe.consensus": "the means are measured anew in each round",
}
UNUSED_ON_CLIENTS = {  # and not where BISE is central
    "bise.batch_size bise.max_rows bise.finetune.batch_size": _IN_STEPS,
    "bise.finetune.server_momentum": "the server takes every step",
    "bise.probe_epochs": "the probes train only along with the masks",
    "bise.finetune.contrast bise.finetune.mix_statistics": "no record may affect another's loss",
}


def private_defaults(base: Flat, given: Flat) -> Flat:
    """`base` comes from a preset and from the data, and is meant for training without noise."""
    if (flat := base | given).get("privacy.epsilon") is None:
        return base
    model = flat.get("model.name", "compact")
    model = "wavelets" if model == "compact" and "model.name" not in given else model
    own = _DEFAULTS | {"model.name": model} | _BY_MODEL.get(model, {})
    if flat.get("privacy.secure"):  # the more sites may drop out, the less noise they can share
        own["quorum"] = 1.0
    # Edges that were found in the data are the values of single records.
    return base | own | {"data.bands": []}


def require_private_form(config: Config) -> None:
    """A site checks this again, since the server may send any settings."""
    for is_wrong, cause in _obstacles(config):
        if is_wrong:
            raise UserError(f"privacy.epsilon {cause}")


def _obstacles(config: Config) -> Iterator[tuple[bool, str]]:
    data, bise, privacy = config.data, config.bise, config.privacy
    yield (
        privacy.budget.allowance <= 0,
        f"is too small to release anything with privacy.delta={privacy.delta:g}. Raise it.",
    )
    yield data.splitting != "independent", "needs data.splitting=independent."
    yield (
        data.parsing.finds_missing and not data.parsing.row_by_row,
        "needs each row to be read on its own. Start a new run.",
    )
    yield data.all_test, "does not cover `evaluate`, where every row is in two splits."
    for stage in later_stages(bise if config.debiases else None, config.thresholds):
        yield (
            stage.module is not None and stage.releases is None,
            f"cannot plan for the stage '{stage.name}', which does not declare its releases.",
        )
    yield (
        config.algorithm.name != "fedavg",
        f"has no form of algorithm.name={config.algorithm.name}. Use fedavg: under it the server "
        "takes every step, so no client can drift.",
    )
    yield config.participation < 1, "samples rows, not clients. Leave out participation."
    yield data.share < 1, "needs all the rows, since data.share picks them in view of each other."
    yield (
        (config.train.clip or 0) < 1e-6,
        "needs a train.clip of 1e-6 or more, as the bound on one record's gradient.",
    )
    yield config.analysis, "does not cover the feature analysis. Set analysis=false."
    yield (
        config.rounds > privacy.steps,
        f"spreads privacy.steps={privacy.steps} over the rounds, so rounds={config.rounds} is too "
        "many. Raise the one, or lower the other.",
    )
    if config.debiases:
        yield (
            config.infers_bias,
            "needs bias labels for BISE. Set data.bias, or bise.enabled=false.",
        )
        yield bise.schedule != "sampled", "needs bise.schedule=sampled."
        yield bise.select != "last", "needs bise.select=last."
        yield (
            bise.where == "central" and not bise.data_path,
            "does not cover BISE on the pooled data. Set bise.where=federated, or give public data "
            "as bise.data_path.",
        )
