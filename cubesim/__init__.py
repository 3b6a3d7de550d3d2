"""Simulate the arithmetic of Ascend 910B and 950 NPUs on a CPU, bit for bit."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from cubesim import layouts, reference, schedules, vector
from cubesim.errors import CubeSimError, Status
from cubesim.formats.catalog import float4_e1m2, hifloat8
from cubesim.formats.mx import MXArray
from cubesim.hardware.accumulation import Aligned, Exact, Fused, TwoStep, Window
from cubesim.hardware.chip import Chip
from cubesim.hardware.chipfile import save_chip
from cubesim.hardware.evidence import Evidence
from cubesim.hardware.lookup import get_chip
from cubesim.hardware.sparsity import SparseWeights, sparse_compress
from cubesim.ops.attention.backward import attention_backward
from cubesim.ops.attention.flash import attention
from cubesim.ops.attention.mla import mla
from cubesim.ops.compose import operator
from cubesim.ops.conv.backward import conv_backward
from cubesim.ops.conv.forward import conv1d, conv2d, conv3d
from cubesim.ops.conv.transpose import conv_transpose1d, conv_transpose2d, conv_transpose3d
from cubesim.ops.matmul.addmm import addbmm, addmm, baddbmm
from cubesim.ops.matmul.dense import linear, matmul
from cubesim.ops.matmul.grouped import grouped_matmul
from cubesim.ops.matmul.mmad import mmad
from cubesim.ops.matmul.mx import mx_matmul
from cubesim.ops.matmul.sparse import sparse_matmul
from cubesim.ops.plan import Plan
from cubesim.ops.precision import CubeMathType
from cubesim.ops.quant.atomic import atomic_add
from cubesim.ops.quant.fixpipe import fixpipe
from cubesim.ops.quant.matmul import quant_matmul
from cubesim.ops.quant.param import pack_quant_param
from cubesim.ops.vector.casts import cast, mx_quantize, to_hf32
from cubesim.ops.vector.dynamic_quant import dynamic_quant
from cubesim.ops.vector.lerp import lerp
from cubesim.ops.vector.quantize import quantize
from cubesim.version import __version__

if TYPE_CHECKING:
    from cubesim import aclnn, atk, catlass, testing, torch, triton  # noqa: F401
    from cubesim.analysis.compare.comparison import Verdict, compare
    from cubesim.analysis.diagnose import Cause, Diagnosis, diagnose
    from cubesim.analysis.predict.prediction import predict
    from cubesim.analysis.predict.report import Report
    from cubesim.analysis.predict.survey import survey
    from cubesim.analysis.sweep.cases import Acceptance, Apply, Case, Constant, Normal, Uniform
    from cubesim.analysis.sweep.results_file import load_sweep
    from cubesim.analysis.sweep.runner import sweep
    from cubesim.files import load, save
    from cubesim.probe.fit import fit_probes
    from cubesim.probe.kit import make_probes
    from cubesim.torch.triage import triage  # noqa: F401

# These load on first use, so that a process that only computes starts quickly and needs no extra.
_ADAPTERS = ("aclnn", "atk", "catlass", "testing", "torch", "triton")
_LAZY = {
    "analysis.compare.comparison": ("Verdict", "compare"),
    "analysis.diagnose": ("Cause", "Diagnosis", "diagnose"),
    "analysis.predict.prediction": ("predict",),
    "analysis.predict.report": ("Report",),
    "analysis.predict.survey": ("survey",),
    "analysis.sweep.cases": ("Acceptance", "Apply", "Case", "Constant", "Normal", "Uniform"),
    "analysis.sweep.results_file": ("load_sweep",),
    "analysis.sweep.runner": ("sweep",),
    "files": ("load", "save"),
    "probe.fit": ("fit_probes",),
    "probe.kit": ("make_probes",),
    "torch.triage": ("triage",),
}

__all__ = [  # noqa: RUF022
    "cast", "to_hf32", "hifloat8", "float4_e1m2", "mx_quantize", "MXArray", "sparse_compress", "SparseWeights",
    "quantize", "dynamic_quant",
    "get_chip", "save_chip", "Chip", "Evidence", "Fused", "Aligned", "TwoStep", "Window", "Exact",
    "mmad", "matmul", "linear", "addmm", "baddbmm", "addbmm",
    "grouped_matmul", "mx_matmul", "sparse_matmul", "quant_matmul",
    "conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d", "conv_backward",
    "lerp", "attention", "attention_backward", "mla", "fixpipe", "pack_quant_param", "atomic_add",
    "CubeMathType", "Plan", "operator",
    "predict", "survey", "Report", "compare", "Verdict", "diagnose", "Diagnosis", "Cause", "load", "save",
    "sweep", "load_sweep", "Case", "Uniform", "Normal", "Constant", "Acceptance", "Apply", "make_probes", "fit_probes",
    "layouts", "reference", "schedules", "vector", "CubeSimError", "Status", "__version__",
]  # fmt: skip


def __dir__() -> list[str]:
    return list(__all__)


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in _ADAPTERS:
            return import_module(f"cubesim.{name}")
        for module, names in _LAZY.items():
            if name in names:
                globals()[name] = getattr(import_module(f"cubesim.{module}"), name)
                return globals()[name]
        raise AttributeError(f"module 'cubesim' has no attribute {name!r}")
