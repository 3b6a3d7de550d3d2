"""Small tiled kernels in plain NumPy. Each `if run.fault == ...` is a row of faults.csv."""
