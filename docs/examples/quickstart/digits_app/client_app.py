"""Each client trains the global model on its own digits, and tests it on them."""

import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from torch.utils.data import DataLoader

from clients import dbe
from digits_app import task

app = ClientApp()


def load_data(context: Context, split: str) -> DataLoader:
    seed, client = context.run_config["seed"], context.node_config["partition-id"]
    return DataLoader(task.client_data(seed, client, split), 16, shuffle=split == "train")


def load_model(msg: Message) -> task.Net:
    torch.manual_seed(msg.content["config"]["server-round"])  # so that a run can be repeated
    model = task.Net()
    model.load_state_dict(msg.content["arrays"].to_torch_state_dict())
    return model


@app.train()
def train(msg: Message, context: Context) -> Message:
    model, loader = load_model(msg), load_data(context, "train")
    dbe.attach(model, msg, context)
    loss = task.train(
        model, loader, context.run_config["local-epochs"], msg.content["config"]["lr"]
    )
    metrics = MetricRecord({"train_loss": loss, "num-examples": len(loader.dataset)})
    content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
    dbe.finish(model, content)
    return Message(content, reply_to=msg)


@app.evaluate()
def evaluate(msg: Message, context: Context) -> Message:
    model, loader = load_model(msg), load_data(context, "test")
    dbe.personalize(model, msg, context, load_data(context, "train"))
    accuracy = task.test(model, loader)
    metrics = MetricRecord({"accuracy": accuracy, "num-examples": len(loader.dataset)})
    return Message(RecordDict({"metrics": metrics}), reply_to=msg)
