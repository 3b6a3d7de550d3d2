"""Kernels and faults that were written without sight of `diagnose`, most of them after public fixes."""
