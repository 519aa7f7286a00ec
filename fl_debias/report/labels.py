"""Name runs by what sets them apart, briefly: fedprox + DBE, calibrated, train.lr=0.1."""

from collections.abc import Sequence

from fl_debias.config.model import OPERATIONAL, Config
from fl_debias.config.resolve import to_flat

_IGNORED = ("seed", "preset", "data.cache", "evaluate_every", "tensorboard", *OPERATIONAL)


def labels(configs: Sequence[Config]) -> list[str]:
    """Runs that differ only in their seed get the same one."""
    settings = [_settings(config) for config in configs]

    def varies(key: str, own: dict[str, str]) -> bool:
        # A setting that only some runs have follows from another, unless those runs differ in it.
        peers = [other for other in settings if key in other]
        if key.startswith("algorithm.") and key != "algorithm.name":
            peers = [other for other in peers if other["algorithm.name"] == own["algorithm.name"]]
        return any(other[key] != own[key] for other in peers)

    # Calibration comes with PRBM, so it is named only where a run departs from that.
    if all(config.calibrates == config.has_prbm for config in configs):
        for own in settings:
            del own["calibration.enabled"]
    names = [_label({key: own[key] for key in own if varies(key, own)}) for own in settings]
    return [name or ("base" if any(names) else "all") for name in names]


def _settings(config: Config) -> dict[str, str]:
    flat = to_flat(config) | {"calibration.enabled": config.calibrates}
    if not config.algorithm.kind.has_global_model:  # its name says that nothing is pruned
        del flat["bise.enabled"]
    return {key: str(value) for key, value in flat.items() if key not in _IGNORED}


def _label(settings: dict[str, str]) -> str:
    method = settings.pop("algorithm.name", "")
    if "dbe.enabled" in settings:
        with_dbe = settings.pop("dbe.enabled") == "True"
        method = f"{method}{' + DBE' * with_dbe}" if method else ("DBE" if with_dbe else "no DBE")
    words = [method]
    for key, part in (("dbe.prbm", "PRBM"), ("dbe.mean_regularization", "mean regularisation")):
        if settings.pop(key, None) == "False":
            words.append(f"no {part}")
    if settings.pop("calibration.enabled", None) == "True":
        words.append("calibrated")
    words += [f"{key}={value}" for key, value in settings.items()]
    return ", ".join(filter(None, words))
