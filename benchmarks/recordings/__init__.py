"""Published outputs of Ascend devices, rebuilt with cubesim and with rival models."""
