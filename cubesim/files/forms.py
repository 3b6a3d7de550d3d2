"""The file forms, and how a path's suffix names one."""

from pathlib import Path

from cubesim.errors import invalid

SUFFIXES = {
    "raw": (".bin", ".dat", ".raw", ".data", ""),
    "npy": (".npy",),
    "npz": (".npz",),
    "safetensors": (".safetensors",),
    "pt": (".pt", ".pth"),
    "atb": (),
    "text": (".txt", ".log", ".csv"),
    "msprobe": (".json",),
}


def form_of(path: Path, form: str | None) -> str:
    """`form` if it is given, or else the form of the path's suffix."""
    if form is not None:
        if form not in SUFFIXES:
            raise invalid(f"form must be one of {', '.join(SUFFIXES)}, got {form!r}")
        return form
    for name, suffixes in SUFFIXES.items():
        if path.suffix.lower() in suffixes:
            return name
    known = " ".join(suffix for suffixes in SUFFIXES.values() for suffix in suffixes if suffix)
    raise invalid(f"the suffix is none of {known}; give a form, as in form='raw' (FILE:form=raw on the command line)")
