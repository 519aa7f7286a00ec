"""Cut the colour shortcut out of the model that the app saved."""

from digits_app import task
from safetensors import safe_open
from safetensors.torch import load_model
from torch.utils.data import ConcatDataset, DataLoader

from bise_pruning import extract

model = task.Net()
load_model(model, "model.safetensors")
with safe_open("model.safetensors", "pt") as file:
    seed = int(file.metadata()["seed"])

# The search sees the clients' biased training data only, as (image, label, colour).
biased = ConcatDataset(task.client_data(seed, client, "train") for client in range(task.CLIENTS))
result = extract(model, biased, finetune=True)
result.save("pruned.safetensors")

unbiased = DataLoader(task.coloured_digits(seed)[1], 360)
print(f"Removed {result.sparsity:.0%} of the weights. Accuracy on digits in random colours:")
for name, network in ("before", model), ("pruned", result.pruned), ("fine-tuned", result.model):
    print(f"  {name}: {task.test(network, unbiased):.1%}")
