"""The ClientApp. Flower imports it before it starts Ray, so PyTorch waits for a message."""

from flwr.app import Context, Message
from flwr.clientapp import ClientApp

from fl_debias.launch.environment import confine_foreign_simulation

ACTIONS = {
    "query": ("identify", "describe", "count", "infer_bias"),
    "train": ("warm_up", "round", "identifier", "search", "retrain"),
    "evaluate": ("stage",),
}

confine_foreign_simulation()
app = ClientApp()


def answer(message: Message, context: Context) -> Message:
    from clients import handlers

    return handlers.answer(message, context)


for category, actions in ACTIONS.items():
    for action in actions:
        getattr(app, category)(action)(answer)
