"""Kernels: loops in numba, around register-level pieces of generated LLVM IR.

`loops.numba_kernel` compiles a plain function of `for` and `if`, once for all formats. It calls the pieces by address.

`compiler.kernel` generates a piece for each format, since numba has no vectors, fp16 or rounding modes. Its body runs
once, at compile time: plain Python specialises it, and operations on `Value`s become machine code.
"""
