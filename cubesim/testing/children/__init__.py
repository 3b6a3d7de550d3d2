"""This folder goes on the import path of the processes that a simulated script starts."""
