"""Pretrained models: their files, their networks, and the features that they have computed."""
