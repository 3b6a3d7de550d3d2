"""Kernels and faults written without sight of the checker."""
