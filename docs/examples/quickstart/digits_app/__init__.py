"""A Flower app on coloured digits."""
