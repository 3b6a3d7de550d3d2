"""Tensor files: raw bytes, .npy, .npz, safetensors, .pt, ATB tensors, DumpTensor text and msprobe dumps."""

from cubesim.files.reading import load
from cubesim.files.writing import save

__all__ = ["load", "save"]
