"""A client's part in secure sums. It holds the server to the protocol at every step."""

import json
import os
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from cryptography.exceptions import InvalidTag
from torch import Tensor

from clients.node.client import Client
from fl_debias.base import storage
from fl_debias.base.errors import RunError, UserError
from fl_debias.base.storage import Json
from fl_debias.protocol import masks
from fl_debias.protocol.envelopes import Dealt, Masking, Order, SignedKey
from fl_debias.protocol.ledger import Entry, Ledger
from fl_debias.protocol.masks import SEED_BYTES
from fl_debias.protocol.privacy import require_crowds
from fl_debias.protocol.requests import BadReply, Question, Request, Sizes
from fl_debias.protocol.secure import Deal, Offer, OfferKey, Shares, Unmask, majority
from fl_debias.protocol.sums import decode


def admit(client: Client, order: Order, asked: Request[Any] | Question[Any]) -> None:
    """Before any work on an order of a secure run."""
    config, keys = client.config, order.briefing.keys
    if isinstance(asked, Question) and not asked.is_safe:
        raise UserError(f"under privacy.secure it does not answer {order.kind}.")
    if isinstance(asked, Request) and order.masking is None:
        raise UserError(f"under privacy.secure it does not answer {order.kind} without masks.")
    if isinstance(asked, OfferKey):
        return
    if order.among > len(keys):  # it narrows the range, and a refusal would measure the reply
        raise UserError("it refuses a sum over more clients than the run has.")
    held_out, fewest = len(config.data.holdout), client.fewest
    require_crowds(len(keys), held_out, config.late_clients, config.participation, fewest)
    if identity := client.identity:
        for name, key in keys.items():
            identity.verify(name, _statement(client, name, key.public), key.signature)
    if client.name not in keys or keys[client.name].public != _public(_seed(client)):
        raise RunError("its key for this run is gone. `fl-debias resume` asks for a new one.")


def offer_key(client: Client, question: OfferKey) -> Offer:
    public, identity = _public(_seed(client)), client.identity
    signature = identity.sign(_statement(client, client.name, public)) if identity else ""
    return Offer(client.name, SignedKey(public, signature), client.fewest)


def deal(client: Client, question: Deal) -> Dealt:
    clients, threshold = question.clients, question.threshold
    _require_crowd(client, clients, threshold)
    if threshold < max(client.fewest, majority(len(clients))):
        raise UserError(f"it refuses to share its secrets among only {threshold} clients.")
    seed, secrets = os.urandom(SEED_BYTES), common_secrets(client, clients)
    _keep(client, state := vars(question) | {"seed": seed.hex()})
    shares = masks.split(seed, clients, threshold)
    return Dealt(
        {to: masks.seal(secrets[to], shares[to], _context(state, client.name, to)) for to in shares}
    )


def mask(
    client: Client, order: Order, request: Request[Any], words: Tensor, digest: str
) -> Tensor | None:
    """None if the server asked for the work to be done, and for no reply."""
    masking, sizes = order.masking, _sizes(client)
    assert masking is not None
    try:  # the server no longer can
        request.check(decode(words, request.layout(client.run.schema)), sizes)
    except BadReply as cause:
        raise RunError(str(cause)) from None
    if not masking.clients:
        return None
    _require_crowd(client, masking.clients, client.fewest)
    secrets = common_secrets(client, masking.clients)
    own = [(secret, client.name < peer) for peer, secret in secrets.items() if peer != client.name]
    if masking.dealt:
        own.append((_own_mask(client, masking, digest), True))
    elif any(entry.nonce == masking.nonce for entry in _ledger(client).entries(digest)):
        raise RunError("it has used these masks before.")
    else:
        _commit(client, digest, Entry(masking.nonce, masking.clients))
    withheld = torch.tensor(_sizes(client.whole)) - torch.tensor(sizes)
    return masks.add_masks(torch.cat([words, withheld]), own, masks.occasion(order, digest))


def fewest_in_sum(client: Client, masking: Masking) -> int:
    """With fewer replies, the masks of this sum cannot be lifted."""
    _require_crowd(client, masking.clients, client.fewest)
    if masking.dealt:
        return int(_dealing(client, masking.nonce, "seed")["threshold"])
    return len(masking.clients)


def unmask(client: Client, question: Unmask) -> Shares:
    state = _dealing(client, question.nonce, "shares")
    if sorted(question.clients) != sorted(state["shares"]):
        raise RunError("it was asked to unmask other clients than those in the sum.")
    _commit(client, state["digest"], Entry(question.nonce, question.clients))
    return Shares(state["shares"])


def _own_mask(client: Client, masking: Masking, digest: str) -> bytes:
    """It serves once. The shares of the others' masks are kept in its place."""
    state, shares = _dealing(client, masking.nonce, "seed"), {}
    _require_crowd(client, masking.clients, state["threshold"])
    for name, secret in common_secrets(client, masking.clients).items():
        try:
            sealed = masking.dealt[name].sealed[client.name]
            shares[name] = masks.unseal(secret, sealed, _context(state, name, client.name)).hex()
        except (InvalidTag, KeyError, ValueError):
            raise RunError(f"the shares from '{name}' are not genuine.") from None
    seed = bytes.fromhex(state.pop("seed"))
    _keep(client, state | {"shares": shares, "digest": digest})
    return seed


def _sizes(client: Client) -> Sizes:
    return Sizes(len(client.shard.train), len(client.shard.validation), len(client.shard.test))


def _require_crowd(client: Client, names: list[str], fewest: int) -> None:
    known = set(names).intersection(client.run.briefing.keys)
    if len(known) != len(names) or client.name not in known:
        raise UserError(
            "it refuses a sum that names a stranger, names one twice, or leaves it out."
        )
    if len(known) < fewest:
        raise UserError(f"it refuses a sum over {len(known)} clients, and needs {fewest}.")


def _commit(client: Client, digest: str, entry: Entry) -> None:
    """It is on the disk before anything leaves from which the server could make this sum."""
    ledger = _ledger(client)
    if any(set(earlier.clients) != set(entry.clients) for earlier in ledger.entries(digest)):
        raise RunError("it has joined this sum with other clients, and two sums would expose them.")
    ledger.add(digest, entry)


def _dealing(client: Client, nonce: str, needed: str) -> Json:
    path = _folder(client) / "deal.json"
    state = json.loads(path.read_bytes()) if path.exists() else {}
    if state.get("nonce") != nonce or needed not in state:
        raise RunError("it does not hold the secrets of this sum.")
    return state


def _keep(client: Client, state: Json) -> None:
    path, durable = _folder(client) / "deal.json", client.is_real
    storage.write_bytes(path, json.dumps(state).encode(), private=True, durable=durable)


def _seed(client: Client) -> bytes:
    """From the system's randomness: the server knows the run's seed."""
    if not (path := _folder(client) / "exchange.key").exists():
        storage.write_bytes(path, os.urandom(SEED_BYTES), private=True)
    return path.read_bytes()


def common_secrets(client: Client, names: list[str]) -> dict[str, bytes]:
    seed, keys = _seed(client), client.run.briefing.keys
    return {name: _common_secret(seed, keys[name].public) for name in names}


@lru_cache(1 << 16)
def _common_secret(seed: bytes, public: str) -> bytes:
    return masks.common_secret(masks.exchange_key(seed), public)


@lru_cache(1 << 8)
def _public(seed: bytes) -> str:
    return masks.public_text(masks.exchange_key(seed))


def _statement(client: Client, name: str, public: str) -> bytes:
    return masks.text("key for a run", client.run.briefing.identity, name, public)


def _context(deal: Json, sender: str, receiver: str) -> bytes:
    return masks.text(deal["nonce"], deal["clients"], deal["threshold"], sender, receiver)


def _ledger(client: Client) -> Ledger:
    return Ledger(_folder(client) / "ledger", client.is_real)


def _folder(client: Client) -> Path:
    return client.folder / "secure"
