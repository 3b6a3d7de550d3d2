"""Tensor files: raw bytes, .npy, .npz, safetensors, .pt, ATB tensors, text and msprobe dumps."""

from cubesim.files.printed import Printed
from cubesim.files.reading import load, load_printed
from cubesim.files.writing import save

__all__ = ["Printed", "load", "load_printed", "save"]
