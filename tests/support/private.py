"""Short runs under differential privacy."""

from tests.support.secure import Traffic

EPSILON = "privacy.epsilon=8"
TRAINING = EPSILON, "rounds=2", "privacy.steps=4", "privacy.sampling=0.3"
DEBIASING = "bise.steps=2", "bise.finetune.steps=2", "bise.finetune.rounds=2"
COLUMNS = "data.label=outcome", "data.bias=sex", "data.ignore=patient_id", "model.width=0.1"
TABLE = *COLUMNS, *TRAINING, "bise.enabled=false"
EVERYTHING = *COLUMNS, *TRAINING, *DEBIASING, "thresholds=true", "goal=worst-group"


def releases(traffic: Traffic, site):
    """Each exchange in which the site sent numbers."""
    return [seen for seen in traffic if site in seen.names and seen.reply.tensors]
