"""The folder of `torch_npu.contrib`, whose modules act when they are imported."""
