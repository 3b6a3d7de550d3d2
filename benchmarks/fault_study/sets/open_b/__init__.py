"""Kernels and faults written without sight of the checker, mostly after public fixes."""
