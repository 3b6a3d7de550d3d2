"""Quantised products, and Fixpipe."""
