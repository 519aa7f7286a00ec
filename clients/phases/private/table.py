"""What works out each release. None of these adds noise: the gate does."""

from clients.phases.private import scoring, search, startup, training
from clients.phases.private.gate import Handler
from fl_debias.protocol.private import releases

RELEASES: dict[type[releases.Release], Handler] = {
    releases.NoisyGroups: startup.groups,
    releases.NoisyValues: startup.values,
    releases.NoisyFeatures: training.features,
    releases.NoisyGradient: training.gradient,
    releases.NoisyMaskGradient: search.gradient,
    releases.NoisyScores: scoring.scores,
    releases.NoisyHits: scoring.hits,
}
