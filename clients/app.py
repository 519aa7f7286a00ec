"""The ClientApp: every message that a client answers."""

import logging
from collections.abc import Callable

from flwr.app import Context, Error, Message
from flwr.clientapp import ClientApp

from bise_pruning.errors import BiseError
from clients import evaluation, masks, training
from clients.node import Client, client_for
from fl_debias.errors import RunError, UserError
from fl_debias.launch.environment import confine_foreign_simulation
from fl_debias.wire import Packer, Packet, unpack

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

# Flower imports this module just before it starts Ray.
confine_foreign_simulation()
app = ClientApp()


@app.query("identify")
def identify(message: Message, context: Context) -> Message:
    known = {key: context.node_config.get(key) for key in ("partition-id", "num-partitions")}
    return Message(Packer().pack(Packet(known)), reply_to=message)


def answer(message: Message, context: Context) -> Message:
    try:
        request = unpack(message.content)
        client = client_for(request.fields["briefing"], context.node_config)
        reply = HANDLERS[message.metadata.message_type](client, request)
    except (RunError, UserError, BiseError) as error:
        return Message(Error(0, str(error)), reply_to=message)
    except Exception as error:
        # Any other exception's text may quote data, so it stays in this node's log.
        logging.getLogger(__name__).exception("A message could not be answered")
        return Message(
            Error(0, f"it raised {type(error).__name__}; see its log."), reply_to=message
        )
    return Message(Packer().pack(reply), reply_to=message)


for route in HANDLERS:
    category, action = route.split(".")
    getattr(app, category)(action)(answer)
