"""What the simulation does with each of torch's operators."""

import re
from enum import Enum, auto
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import DispatchKey, _dispatch_has_kernel, _dispatch_has_kernel_for_dispatch_key

from cubesim.torch import attention, elementwise, products, rows  # noqa: F401  # they fill the table
from cubesim.torch.table import TABLE, Entry
from cubesim.torch.tensors import FLOATS, HALVES, is_dense

# The C++ kernels of these call operators of the table through the dispatcher.
_BUILT_ON_OTHERS = {"_trilinear", "_euclidean_dist", "affine_grid_generator", "conv_tbc", "_grouped_mm"}
_BUILT_ON_OTHERS |= {"_safe_softmax", "_foreach_lerp"}
_EXPLICIT_KEYS = (DispatchKey.CompositeExplicitAutograd, DispatchKey.CompositeExplicitAutogradNonFunctional)
_MATRIX_OPERATION = re.compile(
    r"(^|_)(\w*mm|matmul|conv(\dd|olution)?|linear|attention|transformer|rnn|lstm|gru|cdist|fused_adamw?)(_|$)"
    r"|^_?linalg_(?!_?(vector_norm|powsum|cross|check_errors))|cholesky|solve|^geqrf|^ormqr"
)
_NAMESPACES_WITHOUT_ARITHMETIC = {"profiler", "prim", "prims", "c10d", "_c10d_functional"}
# These copy or choose values, and round none.
_MOVES = re.compile(
    r"new_\w+|\w+_like|\w+_copy|\w+_scatter|\w*(split|index|pad)\w*(?<!_add)(?<!_reduce)(?<!_backward)|_unsafe_view|set"
    r"|resize\w*|clone|cat|stack|gather|scatter|take|put|embedding|where|masked_(fill|select)|fill\w*|zero|flip|roll"
    r"|repeat|tri[lu]|neg|abs|sign|sgn|floor|ceil|round|trunc|relu|(hardtanh|threshold)(_backward)?|clamp\w*"
    r"|nan_to_num|a?(max|min)(imum)?|sort|topk|\w*max_pool\w+|(slice|select|diagonal)_backward|upsample_nearest\dd"
    r"|im2col|pixel_\w+|_to_(sparse|dense)\w*|lift_fresh|_local_scalar_dense|_foreach_(zero|neg|abs)"
)
_MATMULS = ("mm", "bmm", "mv", "dot", "vdot", "int_mm", "addmm", "addmv", "baddbmm", "addbmm")
_LABELS = dict.fromkeys(_MATMULS, "matmul") | {"convolution": "conv", "nll_loss_forward": "nll_loss"}
_CASTS = {"_to_copy", "copy"}
_HIDDEN = "the simulation cannot see inside it"


class Kind(Enum):
    SIMULATE = auto()  # by its entry in the table
    OPEN = auto()  # run torch's kernel, and meet the operators that it calls
    SKIP = auto()  # torch computes a matrix operation, and the user is warned
    COMPUTE = auto()  # torch computes other arithmetic, and the report counts it
    CAST = auto()
    MOVE = auto()


class Route(NamedTuple):
    kind: Kind
    name: str = ""  # without the namespace, or the underscore of an in-place form
    label: str = ""  # in the report
    entry: Entry | None = None
    in_place: bool = False
    mutates: bool = False
    reason: str = ""
    kernel: Any = None  # the dispatch key under which the kernel to open is registered


# A whole linear layer, for a caller that knows that torch would make one product of it.
LINEAR = Route(Kind.SIMULATE, "linear", "linear", TABLE["aten::linear"])


@cache
def route_of(func: Any) -> Route:
    if not hasattr(func, "overloadpacket"):
        return Route(Kind.SKIP, reason=_HIDDEN)
    if func.namespace in _NAMESPACES_WITHOUT_ARITHMETIC:
        return Route(Kind.MOVE)
    # Without autograd, as under inference_mode, composite operators such as linear and conv2d arrive whole.
    if _has_kernel(func, DispatchKey.CompositeImplicitAutograd) and not _has_kernel(func, DispatchKey.CPU):
        return Route(Kind.OPEN, kernel=DispatchKey.CompositeImplicitAutograd)
    route = left_to_torch(func)
    if entry := TABLE.get(f"{func.namespace}::{route.name}"):
        return route._replace(kind=Kind.SIMULATE, entry=entry, reason="")
    for key in _EXPLICIT_KEYS if route.name in _BUILT_ON_OTHERS else ():
        if _has_kernel(func, key):
            return Route(Kind.OPEN, kernel=key)
    return route


def left_to_torch(func: Any) -> Route:
    full_name = func.overloadpacket.__name__
    name = full_name.removesuffix("_")
    label = re.sub(r"^_?(native_)?|_backward(_data)?$", "", name)
    route = Route(Kind.COMPUTE, name, _LABELS.get(label, label), None, name != full_name, func._schema.is_mutable)
    if func.namespace != "aten":
        return route._replace(kind=Kind.SKIP, reason=_HIDDEN)
    if name in _BUILT_ON_OTHERS or _MATRIX_OPERATION.search(name):
        return route._replace(kind=Kind.SKIP, reason="cubesim has no model of it")
    if name in _CASTS:
        return route._replace(kind=Kind.CAST)
    random = torch.Tag.nondeterministic_seeded in func.tags
    makes = not any("Tensor" in str(each.type) and not each.is_out for each in func._schema.arguments)
    if func.is_view or torch.Tag.inplace_view in func.tags or random or makes or _MOVES.fullmatch(name):
        return route._replace(kind=Kind.MOVE)
    return route


def is_exact(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether the call is one IEEE add or multiply, which gives the chip's bits on any CPU."""
    if name == "pow":
        return not isinstance(args[1], Tensor) and args[1] == 2
    if name not in ("add", "sub"):
        return name == "mul"
    x, y, *alpha = args
    if (alpha[0] if alpha else kwargs.get("alpha", 1)) != 1:
        return False
    if isinstance(x, Tensor) and isinstance(y, Tensor) and x.dtype is y.dtype:
        return True
    # Beside a 16-bit tensor, the CPU would round a number or an integer to 16 bits first.
    return torch.result_type(x, y) not in HALVES


def obstacle(route: Route, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
    """Why the operands of an aten operator cannot go to the chip, if they cannot."""
    name, tensors = route.name, [x for x in args if isinstance(x, Tensor)]
    if name == "lerp" and not tensors[-1].ndim:
        tensors = tensors[:2]  # a 0-d weight may have any dtype
    for x in tensors:
        if not is_dense(x):
            return "not a dense CPU tensor"
        if x.dtype not in ((torch.int8,) if name == "_int_mm" else FLOATS):
            return f"the chip does not take {str(x.dtype).removeprefix('torch.')} here"
        if x.dtype != tensors[0].dtype and route.entry and route.entry.on_cube:
            return "mixed dtypes"
    if route.mutates and name != "_int_mm" and (out := kwargs.get("out")) is not None:
        given = (x for x in (*args, kwargs.get("dtype")) if isinstance(x, torch.dtype))
        if out.dtype != next(given, tensors[0].dtype if tensors else None):
            return "an output of another dtype"
    return None


@cache
def name_of(func: Any) -> str:
    return str(getattr(func, "overloadpacket", func))


def _has_kernel(func: Any, key: DispatchKey) -> bool:
    return _dispatch_has_kernel(func.name()) and _dispatch_has_kernel_for_dispatch_key(func.name(), key)
