"""Judge a result against a golden, by default or by a vendor's standard."""
