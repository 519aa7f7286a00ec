"""Other people's Flower apps, run in this process."""

import copy

import torch
from flwr.app import ArrayRecord, Context, Error, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.supercore.task_identity import TaskIdentity
from torch import nn
from torch.nn import functional

from clients import dbe


class LocalGrid:
    """Nodes 10, 11, ... run `app`. Messages are copied each way, as a network would."""

    def __init__(self, app, nodes, run_config=None):
        TaskIdentity.task_id = TaskIdentity.run_id = TaskIdentity.node_id = 1
        self.app, self.run_config = app, run_config or {}
        self.contexts, self.sent, self.replies, self.timeouts = {}, [], [], []
        for _ in range(nodes):
            self.join()

    def join(self):
        index = len(self.contexts)
        config = {"partition-id": index}
        self.contexts[10 + index] = Context(1, 10 + index, config, RecordDict(), self.run_config)

    def get_node_ids(self):
        return list(self.contexts)

    def send_and_receive(self, messages, *, timeout=None):
        messages = sorted(messages, key=lambda message: message.metadata.dst_node_id)
        replies = [self._answer(copy.deepcopy(message)) for message in messages]
        self.sent.append(messages)
        self.replies.append(replies)
        self.timeouts.append(timeout)
        return copy.deepcopy([reply for reply in replies if reply is not None])

    def _answer(self, message):
        """A handler plays a failed node with ConnectionError, and a silent one with None."""
        try:
            return self.app(message, self.contexts[message.metadata.dst_node_id])
        except ConnectionError as error:
            return Message(Error(0, str(error)), reply_to=message)


def small_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3))


def small_data(client):
    """More samples for each later client, and mostly one label."""
    generator = torch.Generator().manual_seed(client)
    inputs = torch.randn(8 * (client + 1), 4, generator=generator) + client
    return inputs, (client + (torch.arange(len(inputs)) % 8 == 0)) % 3


def small_app(mods=()):
    """One step on all of a client's data in each round."""
    app = ClientApp()

    def loaded(message, context):
        model = small_model()
        model.load_state_dict(message.content["arrays"].to_torch_state_dict())
        return model, *small_data(context.node_config["partition-id"])

    @app.train(mods=list(mods))
    def train(message, context):
        model, inputs, labels = loaded(message, context)
        dbe.attach(model, message, context)
        loss = functional.cross_entropy(model(inputs), labels) + dbe.penalty(model)
        optimizer = torch.optim.SGD([*model.parameters(), *dbe.parameters(model)], 0.1)
        loss.backward()
        optimizer.step()
        metrics = MetricRecord({"train_loss": loss.item(), "num-examples": len(labels), "one": 1})
        content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
        dbe.finish(model, content)
        return Message(content, reply_to=message)

    @app.evaluate()
    def evaluate(message, context):
        model, inputs, labels = loaded(message, context)
        dbe.personalize(model, message, context)
        loss = functional.cross_entropy(model(inputs), labels).item()
        metrics = MetricRecord({"loss": loss, "num-examples": len(labels), "one": 1})
        return Message(RecordDict({"metrics": metrics}), reply_to=message)

    return app
