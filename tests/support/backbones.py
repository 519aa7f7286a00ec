"""Tiny models with random weights, saved as real ones are. Each folder is a model.pretrained."""

import string

import torch


def tiny_vision(folder, seed=0):
    """A DINOv2 for 32 pixels, with 32 features."""
    import transformers

    torch.manual_seed(seed)
    config = transformers.Dinov2Config(
        hidden_size=16, num_hidden_layers=2, num_attention_heads=4, image_size=32, patch_size=8
    )
    transformers.Dinov2Model(config).save_pretrained(folder)
    return str(folder)


def tiny_timm(folder, architecture="test_resnet"):
    import timm

    torch.manual_seed(0)
    model = timm.create_model(architecture)
    for name, weight in model.named_parameters():
        if name.endswith("weight") and not weight.any():  # or a residual block would add nothing
            torch.nn.init.ones_(weight)
    model.pretrained_cfg |= {"mean": (0.1, 0.2, 0.3), "std": (0.5, 0.6, 0.7)}
    timm.models.save_for_hf(model, folder, safe_serialization=True)
    return str(folder)


def tiny_text(folder):
    """A BERT that spells out words, with 32 features."""
    import transformers

    torch.manual_seed(0)
    letters = string.ascii_lowercase + string.digits
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{c}" for c in letters)]
    vocabulary = {token: at for at, token in enumerate(tokens)}
    transformers.BertTokenizer(vocab=vocabulary).save_pretrained(folder)
    config = transformers.BertConfig(
        vocab_size=len(tokens),
        hidden_size=16,
        num_hidden_layers=2,
        num_attention_heads=4,
        intermediate_size=32,
        max_position_embeddings=34,
    )
    transformers.BertModel(config).save_pretrained(folder)
    return str(folder)
