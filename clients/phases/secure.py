"""A client's part in secure sums. It holds the server to the protocol at every step."""

import json
import os
from functools import lru_cache
from pathlib import Path
from typing import Any

from cryptography.exceptions import InvalidTag
from torch import Tensor

from clients.node.client import Client
from fl_debias.base import storage
from fl_debias.base.errors import RunError, UserError
from fl_debias.base.storage import Json
from fl_debias.protocol import masks
from fl_debias.protocol.envelopes import Dealt, Masking, Order, SignedKey
from fl_debias.protocol.ledger import Entry, Ledger
from fl_debias.protocol.masks import SEED_BYTES, Mask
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
    seeds = os.urandom(SEED_BYTES), os.urandom(SEED_BYTES)
    own, pairs = (masks.split(seed, clients, threshold) for seed in seeds)
    state = vars(question) | {"seeds": [seed.hex() for seed in seeds]}
    _keep(client, state)
    public, secrets = masks.public_text(masks.exchange_key(seeds[1])), _secrets(client, clients)
    sealed = {
        to: masks.seal(secrets[to], own[to] + pairs[to], _context(state, client.name, to, public))
        for to in clients
    }
    return Dealt(public, sealed)


def mask(
    client: Client, order: Order, request: Request[Any], words: Tensor, digest: str
) -> Tensor | None:
    """None if the server asked for the work to be done, and for no reply."""
    masking, shard = order.masking, client.shard
    assert masking is not None
    try:  # the server no longer can
        sizes = Sizes(len(shard.train), len(shard.validation), len(shard.test))
        request.check(decode(words, request.layout(client.run.schema)), sizes)
    except BadReply as cause:
        raise RunError(str(cause)) from None
    if not masking.clients:
        return None
    _require_crowd(client, masking.clients, client.fewest)
    if masking.dealt:
        own = _dealt_masks(client, masking, digest)
    else:
        if any(entry.nonce == masking.nonce for entry in _ledger(client).entries(digest)):
            raise RunError("it has used these masks before.")
        _commit(client, digest, Entry(masking.nonce, masking.clients))
        secrets = _secrets(client, masking.clients)
        own = [(s, client.name < peer) for peer, s in secrets.items() if peer != client.name]
    return masks.add_masks(words, own, masks.occasion(order, digest))


def fewest_in_sum(client: Client, masking: Masking) -> int:
    """With fewer replies, the masks of this sum cannot be lifted."""
    _require_crowd(client, masking.clients, client.fewest)
    if masking.dealt:
        return int(_dealing(client, masking.nonce, "seeds")["threshold"])
    return len(masking.clients)


def unmask(client: Client, question: Unmask) -> Shares:
    state, heard = _dealing(client, question.nonce, "shares"), question.heard
    _require_crowd(client, heard, state["threshold"])
    if sorted([*heard, *question.lost]) != sorted(state["shares"]):
        raise RunError("it was asked to unmask other clients than those in the sum.")
    _commit(client, state["digest"], Entry(question.nonce, heard))
    return Shares({name: both[name not in heard] for name, both in state["shares"].items()})


def _dealt_masks(client: Client, masking: Masking, digest: str) -> list[Mask]:
    state, shares = _dealing(client, masking.nonce, "seeds"), {}
    _require_crowd(client, masking.clients, state["threshold"])
    publics = {name: masking.dealt[name].public for name in masking.clients}
    for name, secret in _secrets(client, masking.clients).items():
        context = _context(state, name, client.name, publics[name])
        try:
            both = masks.unseal(secret, masking.dealt[name].sealed[client.name], context)
        except (InvalidTag, KeyError, ValueError):
            raise RunError(f"the shares from '{name}' are not genuine.") from None
        shares[name] = both[:SEED_BYTES].hex(), both[SEED_BYTES:].hex()
    own, pairs = map(bytes.fromhex, state.pop("seeds"))  # so they serve once
    _keep(client, state | {"shares": shares, "digest": digest})
    return [(own, True), *masks.pair_masks(client.name, masks.exchange_key(pairs), publics)]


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


def _secrets(client: Client, names: list[str]) -> dict[str, bytes]:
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


def _context(deal: Json, sender: str, receiver: str, public: str) -> bytes:
    return masks.text(deal["nonce"], deal["clients"], deal["threshold"], sender, receiver, public)


def _ledger(client: Client) -> Ledger:
    return Ledger(_folder(client) / "ledger", client.is_real)


def _folder(client: Client) -> Path:
    return client.folder / "secure"
