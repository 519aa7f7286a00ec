"""What works out each release of clipped training. The gate adds the noise."""

from clients.phases.private import search, training
from clients.phases.private.gate import Handler
from fl_debias.protocol.private import releases

RELEASES: dict[type[releases.Release], Handler] = {
    releases.NoisyFeatures: training.features,
    releases.NoisyGradient: training.gradient,
    releases.NoisyMaskGradient: search.gradient,
}
