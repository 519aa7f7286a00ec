"""The phases that ask the clients for something, in their form under differential privacy."""

from strategies.phases.private import finetune, search, training

PHASES = {
    "train": training.train,
    "search": search.prune,
    "finetune": finetune.finetune,
}
