"""An empty Flower exchange: every node sends back the weights that it got, untouched."""

import json
import time
from pathlib import Path

from flwr.app import Array, ArrayRecord, Context, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from safetensors.numpy import load_file

server = ServerApp()
client = ClientApp()


@client.train()
def echo(message: Message, context: Context) -> Message:
    return Message(message.content, reply_to=message)


@server.main()
def main(grid: Grid, context: Context) -> None:
    while len(nodes := list(grid.get_node_ids())) < int(context.run_config["nodes"]):
        time.sleep(0.1)
    weights = load_file(str(context.run_config["weights"]))
    arrays, seconds = ArrayRecord({name: Array(value) for name, value in weights.items()}), []
    ends = []
    for _ in range(10):
        started = time.perf_counter()
        grid.send_and_receive([Message(RecordDict({"model": arrays}), n, "train") for n in nodes])
        seconds.append(time.perf_counter() - started)
        ends.append(time.time())
    times = {"first_reply": ends[0], "seconds": seconds[1:]}
    Path(str(context.run_config["out"])).write_text(json.dumps(times))
