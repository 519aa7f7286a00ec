"""A real site's app: its own installed code, whatever the run has brought along."""

import logging
from pathlib import Path

from flwr.app import Context, Error, Message

from clients.app import app
from clients.node import log
from clients.policy import require_installed
from fl_debias.base.errors import UserError
from fl_debias.folders.deployment import NodeConfig


class InstalledApp:
    def __init__(self, bundle: bytes) -> None:
        self.unchecked: bytes | None = bundle

    def __call__(self, message: Message, context: Context) -> Message:
        try:
            if self.unchecked is not None:
                require_installed(self.unchecked)
                self.unchecked = None
            return app(message, context)
        except UserError as refusal:
            cause = str(refusal)
        except Exception as error:
            logging.getLogger("flwr").exception("A message could not be answered")
            cause = f"it raised {type(error).__name__}; see its log."
        node = NodeConfig.of(dict(context.node_config), Path.cwd())
        log.append(node, {"asked": message.metadata.message_type, "refused": cause})
        return Message(Error(0, cause), reply_to=message)
