"""Each kind of model input: what clients must agree on, and its encoding."""
