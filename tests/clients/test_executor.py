"""A site's executor against Flower's own SuperNode code."""

import pytest
from flwr.app import Message, RecordDict
from flwr.common.constant import Status
from flwr.supercore.inflatable.inflatable_object import get_all_nested_objects, get_object_tree
from flwr.supercore.object_store import ObjectStoreFactory
from flwr.supercore.run import Run, RunNotRunningException
from flwr.supercore.task_identity import TaskIdentity
from flwr.supernode.nodestate import NodeStateFactory
from flwr.supernode.start_client_internal import _pull_and_store_message

from clients.node.executor import leaving_no_half_message


def tasks_and_messages_left(receive, stopped_in):
    stores = ObjectStoreFactory()
    state, message = NodeStateFactory(stores).state(), Message(RecordDict(), 5, "query")
    message.metadata.__dict__.update(_run_id=7, _message_id=message.object_id)
    state.store_run(Run.create_empty(7))

    def stop(*_):
        raise RunNotRunningException

    steps = {
        "receive": lambda: (message, get_object_tree(message)),
        "pull_object": lambda _, name: get_all_nested_objects(message)[name].deflate(),
        "confirm_message_received": lambda *_: None,
    }
    unused = dict.fromkeys(["node_config", "get_run", "get_fab", "trusted_entities"])
    receive(state=state, object_store=stores.store(), **unused | steps | {stopped_in: stop})
    return len(state.get_tasks(statuses=[Status.PENDING])), len(state.get_messages_legacy())


@pytest.mark.parametrize("step", ["pull_object", "confirm_message_received"])
def test_a_run_stopped_while_its_message_arrives_leaves_nothing_for_the_next(step, monkeypatch):
    for name in ("run_id", "node_id", "task_id"):
        monkeypatch.setattr(TaskIdentity, f"_{name}", 1)
    assert tasks_and_messages_left(_pull_and_store_message, step) == (1, 1)  # while Flower has it
    ours = leaving_no_half_message(_pull_and_store_message)
    assert tasks_and_messages_left(ours, step) == (0, 0)
    assert tasks_and_messages_left(ours, "get_run") == (1, 1)  # not called: the message is whole
