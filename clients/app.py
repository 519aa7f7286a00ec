"""The ClientApp. Flower imports it before it starts Ray, so PyTorch waits for an order."""

from flwr.app import ConfigRecord, Context, Error, Message, RecordDict
from flwr.clientapp import ClientApp

from fl_debias.launch.environment import confine_foreign_simulation

confine_foreign_simulation()
app = ClientApp()


@app.query("identify")
def identify(message: Message, context: Context) -> Message:
    node = ConfigRecord({"num-partitions": context.node_config.get("num-partitions", 0)})
    return Message(RecordDict({"node": node}), reply_to=message)


@app.query()
@app.train()
@app.evaluate()
def answer(message: Message, context: Context) -> Message:
    from clients import handlers
    from clients.node.simulated import WORKER
    from clients.node.site import SiteNode
    from fl_debias.protocol.envelopes import Order
    from fl_debias.protocol.wire import HELD, from_records, to_records

    own = context.node_config
    node = WORKER if "partition-id" in own and "data-path" not in own else SiteNode(dict(own))
    names = message.content.config_records["clients"]["names"]
    assert isinstance(names, list)
    order = from_records(Order, message.content)
    if isinstance(node, SiteNode) and node.holds(order.briefing):
        return Message(Error(HELD, "its operator has not approved the run."), reply_to=message)
    reply = handlers.answer(node, order, list(map(str, names)))
    return Message(to_records(reply), reply_to=message)
