"""A Flower grid that calls the real ClientApp in this process, so that a test can meddle."""

import uuid
from types import SimpleNamespace

from flwr.app import Context, Message, RecordDict
from flwr.supercore.task_identity import TaskIdentity

from clients.app import app
from fl_debias.base import storage
from fl_debias.config.layers import read_overrides
from fl_debias.config.resolve import resolve
from fl_debias.deployment.generate import deploy
from fl_debias.folders.run import RunFolder
from fl_debias.preflight import forget_data, with_sites
from fl_debias.protocol.envelopes import Order, Reply
from fl_debias.protocol.wire import from_records, to_records
from strategies.app import transport
from strategies.pipeline import run_experiment


class Crash(Exception):
    pass


def crash(message, reply):
    raise Crash


def order_of(message):
    return from_records(Order, message.content)


def kind_of(message):
    return order_of(message).kind if message.content else None


def clients_of(message):
    return message.content["clients"]["names"]


def on_reply(kind, number, act):
    """Apply `act` to the so-manyth reply of a kind; the client has done its work by then."""
    seen = 0

    def intercept(message, reply):
        nonlocal seen
        seen += kind_of(message) == kind
        return act(message, reply) if seen == number and kind_of(message) == kind else reply

    return intercept


def tampering(change):
    """`change` alters a reply's tensors in place."""

    def act(message, reply):
        opened = from_records(Reply, reply.content)
        change(opened.tensors)
        return Message(to_records(opened), reply_to=message)

    return act


class LocalGrid:
    """`intercept(message, reply)` may watch, replace or drop (None) a reply, or raise."""

    def __init__(self, nodes, intercept=None):
        TaskIdentity.task_id = TaskIdentity.run_id = TaskIdentity.node_id = 1
        self.configs = {
            9000 - 7 * index: {"partition-id": index, "num-partitions": nodes}
            for index in range(nodes)
        }
        self.intercept = intercept or (lambda message, reply: reply)
        self.replies, self.unread = {}, []

    def finish(self, folder):
        forget_data()
        run_experiment(transport(self, folder), folder)
        return folder

    def get_node_ids(self):
        return list(self.configs)

    def push_messages(self, messages):
        for message in messages:
            message.metadata.__dict__["_message_id"] = str(uuid.uuid4())
        self.unread += messages
        return [message.metadata.message_id for message in messages]

    def pull_messages(self, message_ids):
        while self.unread:
            message = self.unread.pop(0)
            node = message.metadata.dst_node_id
            context = Context(1, node, self.configs[node], RecordDict(), {})
            if (reply := self.intercept(message, app(message, context))) is not None:
                self.replies[message.metadata.message_id] = reply
        return [self.replies.pop(id_) for id_ in reversed(message_ids) if id_ in self.replies]


class SiteGrid(LocalGrid):
    """Real sites, each reading its own data. Those in `away` are not connected."""

    def __init__(self, data, root, intercept=None):
        super().__init__(0, intercept)
        self.away, self.root, self.is_strict = set(), root, False
        self.configs = {
            500 + index: {"name": name, "data-path": str(path), "state-dir": str(self.state(name))}
            for index, (name, path) in enumerate(data.items())
        }
        for config in self.configs.values():
            config["policy"] = '{"secure": false}'
        self.names = {node: config["name"] for node, config in self.configs.items()}

    def deploy(self, private=False):
        """Give each site a folder with keys. Unless `private`, it allows plain runs too."""
        self.folders = deploy("localhost", list(self.names.values()), self.root / "keys")
        self.is_strict = private
        for folder in () if private else self.folders.values():
            relaxed = folder.node_config.read_text().replace("secure = true", "secure = false")
            folder.node_config.write_text(relaxed)
        self.serve()
        return self

    def serve(self):
        for config in self.configs.values():
            own = self.folders[config["name"]].values()
            config.update({k: v for k, v in own.items() if k not in ("data-path", "state-dir")})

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
        if not self.is_strict:
            overrides.setdefault("privacy.secure", False)
        return RunFolder.create(out, with_sites(resolve(experiment, overrides)))
