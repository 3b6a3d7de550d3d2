"""Make a kernel a built-in function of Python's.

Through ctypes, a call and its arrays' addresses would cost several microseconds: more than a small operator does.
"""

import ctypes
from collections.abc import Callable
from functools import cache

import numpy as np
from llvmlite import binding

from cubesim.jit.floatenv import ieee_environment
from cubesim.jit.flow import Variable, branch, call, loop, when
from cubesim.jit.memory import Pointer, local_array
from cubesim.jit.values import I32, I64, Value, constant, intrinsic, minimum

MAX_ARGUMENTS = 20
_METH_FASTCALL = 0x80
# Every object's header ends in its type. An array's data pointer follows the header.
_HEADER_WORDS = object.__basicsize__ // 8
_FUNCTIONS = (
    "PyErr_Occurred",
    "PyEval_RestoreThread",
    "PyEval_SaveThread",
    "PyLong_AsLongLong",
    "PyLong_FromLongLong",
    "PyTuple_GetItem",
    "PyType_IsSubtype",
)
for _name in _FUNCTIONS:
    binding.add_symbol(_name, ctypes.cast(ctypes.pythonapi[_name], ctypes.c_void_p).value)


class _MethodDef(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char_p), ("code", ctypes.c_void_p), ("flags", ctypes.c_int), ("doc", ctypes.c_char_p))


@cache
def _definition(entry: int) -> _MethodDef:
    definition = _MethodDef(b"kernel", entry, _METH_FASTCALL, None)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(definition))  # functions point to it until the process ends
    return definition


def builtin(entry: int, kernel: int) -> Callable[..., int]:
    """The function that runs the kernel at this address through `enter`, whose address is `entry`."""
    signature = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    new_function = signature(("PyCFunction_NewEx", ctypes.pythonapi))
    return new_function(ctypes.addressof(_definition(entry)), (kernel, np.ndarray, None), None)


def enter(context: Value, objects: Value, count: Value) -> Value:
    """CPython's fast calling convention: turn each object into a word, then run the kernel without the GIL."""
    kernel, array_type, none = (_python("PyTuple_GetItem", context, constant(i, I64)) for i in range(3))
    words, result = local_array(I64, MAX_ARGUMENTS), Variable(0)
    words.clear(MAX_ARGUMENTS)
    for i in loop(0, minimum(count, MAX_ARGUMENTS)):
        item = Pointer(objects, I64)[i]
        header = Pointer(item, I64)
        is_array = intrinsic("PyType_IsSubtype", I32, 1, header[_HEADER_WORDS - 1], array_type) != 0
        with branch(is_array) as (array, other):
            with array:
                words[i] = header[_HEADER_WORDS]
            with other, when(item != none):
                words[i] = _python("PyLong_AsLongLong", item)
    with when(_python("PyErr_Occurred") == 0):
        address = _python("PyLong_AsLongLong", kernel)
        thread = _python("PyEval_SaveThread")
        with ieee_environment():
            returned = call(address, *[words[i] for i in range(MAX_ARGUMENTS)])  # C ignores those left over
        _python("PyEval_RestoreThread", thread)
        result.value = _python("PyLong_FromLongLong", returned)
    return result.value


def _python(name: str, *arguments: Value) -> Value:
    return intrinsic(name, I64, 1, *arguments)
