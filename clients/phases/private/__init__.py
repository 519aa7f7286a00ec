"""A client's side of each release: a sum that one record moves by at most 1, and its noise."""
