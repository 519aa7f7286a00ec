"""A grid that runs the real ClientApp in this process. A test holds it equal to `flwr run`."""

import uuid
from types import SimpleNamespace

import torch
from flwr.app import Context, RecordDict
from flwr.supercore.task_identity import TaskIdentity

from clients.app import app
from fl_debias.base import storage
from fl_debias.config.layers import read_overrides
from fl_debias.config.resolve import resolve
from fl_debias.folders.run import RunFolder
from fl_debias.preflight import survey, with_sites
from strategies.nodes import wait_for_nodes
from strategies.pipeline import run_experiment

TRAINING = ("rounds=3", "clients=3", "model.width=0.25", "analysis=false")
TRAINING_ONLY = (*TRAINING, "bise.enabled=false")
QUICK = (
    *TRAINING,
    *(
        "bise.steps=4",
        "bise.batch_size=48",
        "bise.lr=1",
        "bise.probe_epochs=1",
        "bise.baselines=[]",
    ),
    *("bise.finetune.steps=6", "bise.finetune.rounds=3"),
)


class LocalGrid:
    """`intercept(message, reply)` may watch, replace or drop (None) a reply, or raise."""

    def __init__(self, nodes, intercept=None):
        TaskIdentity.task_id = TaskIdentity.run_id = TaskIdentity.node_id = 1
        self.configs = {
            9000 - 7 * index: {"partition-id": index, "num-partitions": nodes}
            for index in range(nodes)
        }
        self.intercept = intercept or (lambda message, reply: reply)
        self.replies = {}

    def get_node_ids(self):
        return list(self.configs)

    def push_messages(self, messages):
        for message in messages:
            message.metadata.__dict__["_message_id"] = str(uuid.uuid4())
            node = message.metadata.dst_node_id
            context = Context(1, node, self.configs[node], RecordDict(), {})
            if (reply := self.intercept(message, app(message, context))) is not None:
                self.replies[message.metadata.message_id] = reply
        return [message.metadata.message_id for message in messages]

    def pull_messages(self, message_ids):
        return [self.replies.pop(id_) for id_ in reversed(message_ids) if id_ in self.replies]


class SiteGrid(LocalGrid):
    """Real sites, each reading its own data. Those in `away` are not connected."""

    def __init__(self, data, root, intercept=None):
        super().__init__(0, intercept)
        self.away, self.root = set(), root
        self.configs = {
            500 + index: {"name": name, "data-path": str(path), "state-dir": str(self.state(name))}
            for index, (name, path) in enumerate(data.items())
        }
        self.names = {node: config["name"] for node, config in self.configs.items()}

    def state(self, name):
        return self.root / storage.file_name(name)

    def get_node_ids(self):
        return [node for node, name in self.names.items() if name not in self.away]

    def get_nodes(self):
        return [
            SimpleNamespace(node_id=node, name=storage.file_name(self.names[node]))
            for node in self.get_node_ids()
        ]

    def prepare(self, out, experiment, *settings):
        overrides = read_overrides(settings) | {"sites": list(self.names.values())}
        return RunFolder.create(out, with_sites(resolve(experiment, overrides)))

    def finish(self, folder):
        run_experiment(self, None, folder)
        return folder


def prepare(out, *settings, preset="demo"):
    return survey(resolve(preset, read_overrides(settings))).create_folder(out)


def finish(folder, intercept=None):
    grid = LocalGrid(folder.config().clients, intercept)
    run_experiment(grid, wait_for_nodes(grid, None), folder)
    return folder


def run(out, *settings, preset="demo", intercept=None):
    return finish(prepare(out, *settings, preset=preset), intercept)


def weights(folder, stage="global"):
    return storage.read_tensors(folder.models / f"{stage}.safetensors")[0]


def same(one, other):
    return one.keys() == other.keys() and all(torch.equal(one[key], other[key]) for key in one)


def private_state(folder, client="0"):
    return storage.read_tensors(max((folder.clients / client).glob("state-*")))[0]
