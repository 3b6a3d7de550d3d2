"""A blind study of `diagnose`: correct outputs and planted faults for every operator. See docs/internals."""
