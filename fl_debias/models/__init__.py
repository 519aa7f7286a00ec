"""Models, each split into an extractor and a linear head."""
