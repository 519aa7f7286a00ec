"""Federated algorithms, each a few overrides of FedAvg, and DBE as a plug-in to them."""
