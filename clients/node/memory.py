"""Running out of memory, and the settings that help."""

import torch

_BATCH_SIZES = {"Finetune": "bise.finetune.batch_size"} | dict.fromkeys(
    ("TrainProbes", "MaskGradient", "MaskEpoch", "ValidateMasks"), "bise.batch_size"
)


def is_out_of_memory(error: Exception) -> bool:
    # On the CPU, PyTorch raises a plain RuntimeError.
    texts = ("can't allocate memory", "out of memory", "_ALLOC_FAILED")
    is_named = isinstance(error, RuntimeError) and any(text in str(error) for text in texts)
    return is_named or isinstance(error, MemoryError | torch.OutOfMemoryError)


def advice(kind: str) -> str:
    if kind.startswith("Noisy"):
        return "it ran out of memory. Run fewer clients at once, or a smaller model."
    return (
        "it ran out of memory. Run fewer clients at once (lower workers, or raise gpu_share), "
        f"or lower {_BATCH_SIZES.get(kind, 'train.batch_size')}."
    )
