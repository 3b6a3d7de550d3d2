"""What the vendor's stock kernels do on each chip: one record for each family of kernels."""
