"""The device that a process works on."""

import torch


def pick_device(setting: str) -> torch.device:
    if setting == "cpu" or not torch.cuda.is_available():
        return torch.device("cpu")
    torch.cuda.init()  # `seeds.seeded` reaches a GPU only once CUDA has started
    return torch.device("cuda")
