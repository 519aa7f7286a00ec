"""The one way out of a client under differential privacy: charge, add noise, and write it down."""

import logging
import math
from collections.abc import Callable
from typing import Any

from filelock import FileLock

from clients.node.client import Client
from clients.node.memory import is_out_of_memory
from clients.phases import secure
from clients.phases.private import noise
from clients.phases.private.replies import Replies
from fl_debias.base import storage
from fl_debias.base.errors import RunError, UserError
from fl_debias.base.tensors import Tensors
from fl_debias.config.private import require_private_form
from fl_debias.privacy_checks import require_small_delta
from fl_debias.protocol.envelopes import Order
from fl_debias.protocol.privacy import noise_makers
from fl_debias.protocol.private.account import DIGEST_LENGTH
from fl_debias.protocol.private.accounting import LEAST_NOISE
from fl_debias.protocol.private.releases import NoisyFeatures
from fl_debias.protocol.releases import Noised, Release
from fl_debias.protocol.requests import Question, Request

Handler = Callable[[Client, Any], Tensors]


def admit(client: Client, asked: Request[Any] | Question[Any]) -> None:
    """Before any work. Whatever is not a release, and not known to be free, is refused."""
    config, kind = client.config, type(asked).__name__
    noise = asked.noise if isinstance(asked, Release) else 0
    if not config.privacy.is_private:
        if noise:
            raise UserError(f"it adds noise to {kind} only under privacy.epsilon.")
        return
    if not (noise >= LEAST_NOISE or asked.is_free):
        raise UserError(f"under privacy.epsilon it does not answer {kind}, which has no noise.")
    require_private_form(config)
    shard = client.shard
    require_small_delta(
        config.privacy.delta, sum(map(len, (shard.train, shard.validation, shard.test)))
    )


def release(
    client: Client, order: Order, request: Release, handler: Handler, digest: str
) -> Noised:
    if order.masking and not order.masking.clients:  # the work is done, and nothing is sent
        bounded(client, request, handler)
        return Noised(request.parts(client.run.schema))
    if not (ledger := client.account_file.parent).exists():
        ledger.mkdir(parents=True, exist_ok=True)
        storage.sync([ledger.parent])
    with FileLock(ledger / ".lock"):  # or two runs at once could each spend what is left
        return _charged(client, request, handler, digest, _makers(client, order, request))


def _charged(
    client: Client, request: Release, handler: Handler, digest: str, makers: int
) -> Noised:
    replies, digest = Replies(client), digest[:DIGEST_LENGTH]
    if digest in replies.account.releases:
        # Never anew: the difference of two sums would hold only this client's share of the noise.
        if (kept := replies.recall(digest)) is None or kept[1] > makers:
            raise RunError("it has answered this before, and cannot send the same reply again.")
        return kept[0]

    replies.account.add(digest, request)
    replies.account.require_within(client.config.privacy.budget)
    client.require_affordable(replies.account)
    deviation = request.noise / math.sqrt(makers)
    values = {
        name: own + deviation * noise.gaussian(*own.shape)
        for name, own in bounded(client, request, handler).items()
    }
    replies.keep(digest, request, values, makers)
    return Noised(values)


def bounded(client: Client, request: Release, handler: Handler) -> Tensors:
    """The reply without its noise. One record moves it by a length of at most 1."""
    try:
        client.run.require_rows_apart()
        with noise.unseeded():
            parts = handler(client, request)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        logging.getLogger("flwr.fl_debias").exception("A release could not be made")
        raise RunError("it could not work out its reply; see its log.") from error
    return {name: own.cpu().double() * request.gain(name) for name, own in parts.items()}


def _makers(client: Client, order: Order, request: Release) -> int:
    """Among how many this client may share the noise, by what it can check itself."""
    if not client.config.privacy.secure or isinstance(request, NoisyFeatures):
        return 1  # the server reads this reply alone, or the client goes on to use it
    assert order.masking is not None
    return noise_makers(secure.fewest_in_sum(client, order.masking), len(order.briefing.keys))
