"""Mistakes with nothing to solve for, each tried by running the call again."""
