"""Tables, charts and pages that present a run or a comparison."""
