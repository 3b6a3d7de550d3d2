"""A held-out set of kernels and faults, written without sight of the checker."""
