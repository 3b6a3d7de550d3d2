"""Each solver reads what the device did out of one patch of wrong elements, and yields hypotheses."""
