"""What keeps a stored config.yaml meaning the recipe that it was written for.

Such a file lists every setting that had an effect, so a changed default cannot reach it. A
setting that was added since could, through its default or a preset. So each is listed here, with
the value under which a run behaves as it did before.
"""

from fl_debias.base.settings import Flat
from fl_debias.data.tables.rules import Rules

ADDED: Flat = {
    "engine": "flower",
    "goal": None,
    "thresholds": False,
    "privacy.secure": False,
    "privacy.epsilon": None,
    "privacy.delta": 1e-5,
    "privacy.steps": 200,
    "privacy.sampling": 0.05,
    "data.splitting": "stratified",
    "bise.finetune.sampling_power": 1.0,
    "bise.finetune.logit_adjustment": 0.0,
    "bise.finetune.contrast": 0.0,
    "bise.finetune.mix_statistics": 0.0,
    "bise.finetune.group_lr": 1.0,
    "bise.finetune.server_momentum": 0.0,
    "model.init": "default",
    "model.unfreeze": 0,
    "bise.probe_momentum": 0.0,
    "bise.probe_weight_decay": 0.0,
    **dict.fromkeys(("bise.max_rows", "bise.sparsity", "bise.mac_sparsity")),
    "bise.multiple": 1,
    "bise.weigh_validation": True,
    "data.balanced_splits": False,
    "data.encoding": None,
    **dict.fromkeys(("data.in_memory", "data.group", "data.sheet")),
    **{f"data.{key}": [] for key in ("bands", "holdout", "columns", "missing", "not_missing")},
    "data.pixel_range": [],
    "partition.shift": 1.0,
    "train.past_rates": [],
    "train.restart_lr": None,
    "data.task": "classes",
    "decision.sensitivity": None,
    "data.audit": [],
    **dict.fromkeys(("data.all_test", "data.as_held", "data.skip_unreadable", "suspects"), False),
    "privacy.calibrates": False,
    "data.backbone": None,
    **{f"data.{key}": [] for key in ("features", "units", "recode", "window", "may_differ")},
    # These have an effect on more models or data now. Where they had none, they were not stored.
    **dict.fromkeys(("model.pretrained", "data.client", "data.decimal")),
    **{f"data.{key}": [] for key in ("bias", "ignore", "categorical", "numeric")},
    "data.bias_as_feature": False,
}
REMOVED = "calibration.ridge", "bise.identifier_rounds", "bise.finetune.label_smoothing"
_STATE = "data.in_memory", "data.columns", "train.past_rates"
_SECOND_RULES = (
    *("eastern_encodings", "stray_quotes", "arrow_text", "plain_typography", "marks_at_ends"),
    *("words_among_numbers", "leading_zeros", "people_are_no_features", "bias_bands"),
    *("client_spellings", "signs_and_initials", "unicode_words", "skips_litter", "composed_names"),
    "finds_pixel_range",
)


def upgraded(stored: Flat) -> tuple[Flat, Flat]:
    """The settings and the state of format 2. Values may be typed, or still text."""
    settings = {key: value for key, value in stored.items() if key not in ("format", *REMOVED)}
    if settings.get("train.kernels") == "compiled":
        settings["train.kernels"] = "torch"
    if settings.get("goal") == "balanced":  # the default, which left the global model's rule alone
        del settings["goal"]
    parsing = _parsing(int(settings.pop("data.rules", 1)))
    state = {key: value for key, value in ADDED.items() if key not in settings}
    state |= {key: settings.pop(key) for key in _STATE if key in settings}
    return settings, state | parsing


def _parsing(edition: int) -> Flat:
    return {
        f"data.parsing.{name}": edition > 1 and name in _SECOND_RULES for name in Rules.model_fields
    }
