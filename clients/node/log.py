"""What a site was asked, and what it sent. If that cannot be written, nothing leaves."""

import datetime
import hashlib
import json
import logging
import os

from fl_debias.base.storage import Json, make_private_folder
from fl_debias.folders.deployment import NodeConfig
from fl_debias.protocol.envelopes import Order, Reply
from fl_debias.protocol.secure import Deal, Unmask

_SHOWN = ("round", "stage", "step", "noise", "rate", "clients")


def record(node: NodeConfig, order: Order, reply: Reply) -> None:
    entry: Json = {"run": order.briefing.identity, "asked": order.kind}
    entry |= {key: order.fields[key] for key in _SHOWN if key in order.fields}
    if order.briefing.agreed is None:
        entry["settings"] = order.briefing.config
    if order.masking:
        entry["clients"] = order.masking.clients
    for failure in reply.failures.values():
        entry["refused"] = failure.cause
    if reply.answers:
        is_secret = order.kind in (Deal.__name__, Unmask.__name__)
        entry["sent"] = "shares of secrets" if is_secret else list(reply.answers.values())
    if reply.tensors:
        digest = hashlib.sha256()
        for tensor in reply.tensors.values():
            digest.update(tensor.contiguous().numpy().tobytes())
        if reply.answers:
            entry["with"] = entry["sent"]
        entry["sent"] = {
            "numbers": sum(tensor.numel() for tensor in reply.tensors.values()),
            "masked": bool(order.masking and order.briefing.config["privacy"]["secure"]),
            "sha256": digest.hexdigest(),
        }
    append(node, entry)


def append(node: NodeConfig, entry: Json) -> None:
    if "refused" in entry:
        logging.getLogger("flwr").warning("Refused %r: %r", entry["asked"], entry["refused"])
    now = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
    make_private_folder(node.state_dir)
    with open(node.log_file, "a+b", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
        is_cut = file.tell() and os.pread(file.fileno(), 1, file.tell() - 1) != b"\n"
        file.write(("\n" * is_cut + json.dumps({"time": now} | entry) + "\n").encode())
