"""What works out each release. None of these adds noise: the gate does."""

from clients.phases import startup
from clients.phases.private import scoring, search, training
from clients.phases.private.gate import Handler
from fl_debias.protocol.private import releases
from fl_debias.protocol.startup import Compare, Histograms

RELEASES: dict[type[releases.Release], Handler] = {
    Histograms: startup.histograms,
    Compare: startup.compare,
    releases.NoisyFeatures: training.features,
    releases.NoisyGradient: training.gradient,
    releases.NoisyMaskGradient: search.gradient,
    releases.NoisyScores: scoring.scores,
    releases.NoisyHits: scoring.hits,
}
