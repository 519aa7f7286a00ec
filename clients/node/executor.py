"""Runs a real site's ClientApp tasks, in place of Flower's SuperExec.

Flower starts a new interpreter for each message, which then spends seconds importing PyTorch.
This script imports it once, and forks. It imports nothing of fl-debias, so the code that
answers is still the run's own bundle.
"""

import gc
import importlib
import multiprocessing
import sys
import time

from flwr.proto.runtime_pb2 import AcquireTaskRequest
from flwr.supercore.constant import TaskType
from flwr.supercore.retry import make_simple_http_retry_invoker
from flwr.supercore.runtime import RuntimeHttpClient
from flwr.supernode.runtime.run_clientapp import run_clientapp

PRELOADED = ("torch", "torch._dynamo", "safetensors.torch", "pydantic", "yaml", "PIL.Image")
POLL_SECONDS = 0.15


def main(address: str) -> None:
    for module in PRELOADED:
        importlib.import_module(module)
    gc.freeze()  # or each child's collector would copy every page of them
    node = RuntimeHttpClient.from_server_address(
        server_address=address,
        insecure=True,  # loopback
        root_certificates=None,
        interceptors=[],
        retry_invoker=make_simple_http_retry_invoker(),
    )
    request = AcquireTaskRequest(supported_task_types=[TaskType.CLIENT_APP])
    while True:
        if token := node.AcquireTask(request).token:
            task = multiprocessing.get_context("fork").Process(
                target=run_clientapp,
                args=(address, token, True),
                kwargs={"runtime_dependency_install": False},
            )
            task.start()
            task.join()
        time.sleep(POLL_SECONDS)


if __name__ == "__main__":
    main(sys.argv[1])
