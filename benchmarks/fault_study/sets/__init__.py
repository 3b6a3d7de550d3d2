"""Each package has one author's kernels, and a faults.csv with a row for each of their faults."""
