"""The server runs one of Flower's strategies, and saves the global model."""

from functools import partial

import torch
from flwr.app import ArrayRecord, ConfigRecord, Context
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAdam, FedAvg
from safetensors.torch import save_file

from digits_app.task import CLIENTS, Net
from strategies.dbe import DBE

STRATEGIES = {"fedavg": FedAvg, "fedadam": partial(FedAdam, eta=0.01)}

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    config = context.run_config
    torch.manual_seed(config["seed"])
    strategy = STRATEGIES[config["strategy"]](min_train_nodes=CLIENTS, min_evaluate_nodes=CLIENTS)
    strategy = DBE(strategy, kappa=0.1)
    result = strategy.start(
        grid=grid,
        initial_arrays=ArrayRecord(Net().state_dict()),
        num_rounds=config["num-server-rounds"],
        train_config=ConfigRecord({"lr": config["learning-rate"]}),
    )
    accuracy = result.evaluate_metrics_clientapp[config["num-server-rounds"]]["accuracy"]
    print(f"Accuracy on the clients' own test data: {accuracy:.1%}")
    save_file(
        result.arrays.to_torch_state_dict(), "model.safetensors", {"seed": str(config["seed"])}
    )
