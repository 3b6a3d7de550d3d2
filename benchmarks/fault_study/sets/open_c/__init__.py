"""Kernels and faults written without sight of the checker, and held out from its development."""
