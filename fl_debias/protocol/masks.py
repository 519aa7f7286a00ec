"""The arithmetic of secure sums. Each primitive is cryptography's, or pycryptodome's."""

import hashlib
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from torch import Tensor

from fl_debias.protocol.envelopes import Order
from fl_debias.protocol.requests import Request

SEED_BYTES = 16  # what Shamir's scheme shares, and as strong as X25519
_BLOCK = 1 << 15  # words that stay in the cache while all the masks are added
_ZEROS = memoryview(bytes(8 * _BLOCK))
_NONCE_BYTES = 12

Mask = tuple[bytes, bool]  # a secret, and whether its stream is added or subtracted


def text(*parts: Any) -> bytes:
    """One spelling of these values, which no other values have."""
    return json.dumps(["fl-debias", *parts], sort_keys=True).encode()


def exchange_key(seed: bytes) -> X25519PrivateKey:
    return X25519PrivateKey.from_private_bytes(_derive(seed, text("exchange key")))


def public_text(key: X25519PrivateKey) -> str:
    return key.public_key().public_bytes_raw().hex()


def common_secret(own: X25519PrivateKey, public: str) -> bytes:
    return own.exchange(X25519PublicKey.from_public_bytes(bytes.fromhex(public)))


def request_digest(order: Order, request: Request[Any]) -> str:
    """The same whenever the same thing is asked, in any sitting of a run."""
    fields = {k: v for k, v in order.fields.items() if k not in request.incidental}
    digest = hashlib.sha256(text(order.kind, fields))
    for name, tensor in sorted(order.tensors.items()):
        if name.partition("/")[0] not in request.incidental:
            digest.update(text(name, str(tensor.dtype), list(tensor.shape)))
            if tensor.numel():
                values = tensor.detach().cpu().contiguous().reshape(-1)
                digest.update(values.view(torch.uint8).numpy().data)
    return digest.hexdigest()


def occasion(order: Order, digest: str) -> str:
    """Masks cancel only between clients that were told the same, and serve only once."""
    assert order.masking is not None
    briefing, masking = order.briefing, order.masking
    told = briefing.identity, briefing.config, briefing.agreed, masking.nonce, masking.clients
    keys = {name: asdict(key) for name, key in briefing.keys.items()}
    return hashlib.sha256(text(digest, *told, masking.crowds, keys)).hexdigest()


def add_masks(words: Tensor, masks: Iterable[Mask], occasion: str) -> Tensor:
    """In place, modulo 2 ** 64. Each mask is a key stream of AES-256 in counter mode."""
    purpose, streams = text("mask", occasion), []
    for secret, is_added in masks:
        cipher = Cipher(algorithms.AES(_derive(secret, purpose)), modes.CTR(bytes(16)))
        streams.append((cipher.encryptor(), np.add if is_added else np.subtract))
    values, buffer = words.numpy().view(np.uint64), bytearray(8 * min(_BLOCK, len(words)) + 16)
    for start in range(0, len(values), _BLOCK):
        block = values[start : start + _BLOCK]
        mask, zeros = np.frombuffer(buffer, "<u8", len(block)), _ZEROS[: block.nbytes]
        for stream, apply in streams:
            stream.update_into(zeros, buffer)
            apply(block, mask, out=block)
    return words


def split(seed: bytes, clients: Sequence[str], threshold: int) -> dict[str, bytes]:
    from Crypto.Protocol.SecretSharing import Shamir

    shares = Shamir.split(threshold, len(clients), seed, ssss=False)
    return {clients[number - 1]: share for number, share in shares}


def combine(shares: Mapping[str, bytes], clients: Sequence[str]) -> bytes:
    from Crypto.Protocol.SecretSharing import Shamir

    numbered = [(clients.index(holder) + 1, share) for holder, share in shares.items()]
    return Shamir.combine(numbered, ssss=False)


def seal(secret: bytes, content: bytes, context: bytes) -> str:
    nonce = os.urandom(_NONCE_BYTES)
    return (nonce + AESGCM(_derive(secret, text("seal"))).encrypt(nonce, content, context)).hex()


def unseal(secret: bytes, sealed: str, context: bytes) -> bytes:
    """Raises InvalidTag unless the other holder of `secret` sealed it, in the same context."""
    raw, cipher = bytes.fromhex(sealed), AESGCM(_derive(secret, text("seal")))
    return cipher.decrypt(raw[:_NONCE_BYTES], raw[_NONCE_BYTES:], context)


def _derive(secret: bytes, purpose: bytes) -> bytes:
    return HKDF(hashes.SHA256(), 32, None, purpose).derive(secret)
