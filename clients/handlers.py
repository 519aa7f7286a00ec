"""Every message that a client answers, and what it may say when it cannot."""

import logging
from collections.abc import Callable
from pathlib import Path

import torch
from flwr.app import Context, Error, Message

from bise_pruning.errors import BiseError
from clients import evaluation, masks, training
from clients.node.client import Client
from clients.node.memory import advice, is_out_of_memory
from clients.node.simulated import simulated_clients
from clients.node.site import Site
from fl_debias.base.errors import RunError, UserError
from fl_debias.data.inputs.images import UnreadableImage
from fl_debias.folders.deployment import NodeConfig
from fl_debias.protocol.wire import BAD_DATA, Packer, Packet, unpack

Handler = Callable[[Client, Packet], Packet]
HANDLERS: dict[str, Handler] = {
    "query.describe": training.describe,
    "query.count": training.count,
    "train.warm_up": training.warm_up,
    "train.round": training.train,
    "train.identifier": training.train_identifier,
    "query.infer_bias": masks.infer_bias,
    "train.search": masks.search,
    "train.retrain": masks.retrain,
    "evaluate.stage": evaluation.evaluate,
}
log = logging.getLogger(__name__)


def answer(message: Message, context: Context) -> Message:
    if message.metadata.message_type == "query.identify":
        known = {key: context.node_config.get(key) for key in ("partition-id", "num-partitions")}
        return Message(Packer().pack(Packet(known)), reply_to=message)
    try:
        request = unpack(message.content)
        route = message.metadata.message_type
        client = _client(request.fields["briefing"], context, route)
        torch.set_num_threads(client.config.threads)
        reply = HANDLERS[route](client, request)
    except UnreadableImage as error:
        log.error("%s", error)  # a file's name may be a patient's
        return Message(Error(0, "one of its images cannot be read; see its log."), reply_to=message)
    except UserError as error:
        return Message(Error(BAD_DATA, str(error)), reply_to=message)
    except (RunError, BiseError) as error:
        return Message(Error(0, str(error)), reply_to=message)
    except Exception as error:
        if is_out_of_memory(error):
            return Message(Error(0, advice(message.metadata.message_type)), reply_to=message)
        # Any other exception's text may quote data, so it stays in this node's log.
        log.exception("A message could not be answered")
        return Message(
            Error(0, f"it raised {type(error).__name__}; see its log."), reply_to=message
        )
    return Message(Packer().pack(reply), reply_to=message)


def _client(briefing: str, context: Context, route: str) -> Client:
    node = context.node_config
    if "partition-id" in node and "data-path" not in node:
        return simulated_clients(briefing)[int(node["partition-id"])]
    site = Site(briefing, NodeConfig.of(dict(node), Path.cwd()))
    site.require_same_data(has_begun=not route.startswith("query."))
    return site
