"""The ways into `diagnose`, and what its report says."""

import json
import pickle

import numpy as np
import pytest

import cubesim
from cubesim import CubeSimError, cast, diagnose, matmul
from cubesim.cli import main
from tests.analysis.diagnose.test_verdict import normal

A, B = normal("fp16", 40, 200), normal("fp16", 200, 48)
TRUNCATED = cast(cubesim.mmad(A, B), "fp16", rounding="truncate")


def test_the_verdict_is_the_same_by_every_way_in():
    def function(a, b):
        return matmul(a, b)

    other_order = matmul(A[:, ::-1], B[::-1])
    for output, verdict in ((other_order, "rounding"), (TRUNCATED, "bug")):
        diagnoses = [
            diagnose(output, matmul, A, B),
            diagnose(output, function, A, B),
            diagnose(output, cubesim.aclnn.run, "Matmul", A, B, cubesim.aclnn.Output(), 0),
            diagnose(output, expected=matmul(A, B), reference=matmul.reference(A, B)),
        ]
        assert [each.verdict for each in diagnoses] == [verdict] * 4
        assert str(pickle.loads(pickle.dumps(diagnoses[1]))) == str(diagnoses[1])


def test_files_alone(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    np.save("simulated.npy", matmul(A, B))
    np.save("golden.npy", matmul.reference(A, B))
    TRUNCATED.tofile("out.bin")
    assert diagnose("out.bin", expected="simulated.npy", reference=tmp_path / "golden.npy").cause == "truncated_output"
    command = ["diagnose", "--expected", "simulated.npy", "--reference", "golden.npy", "--output"]
    assert main([*command, "out.bin", "--json"]) == 1
    assert json.loads(capsys.readouterr().out)["faults"][0]["cause"] == "truncated_output"
    assert main([*command, "simulated.npy"]) == 0
    assert main([*command[:3], "--output", "out.bin"]) == 2
    with pytest.raises(CubeSimError, match="expected= and reference="):
        diagnose(TRUNCATED, expected=TRUNCATED)
    with pytest.raises(CubeSimError, match=r"reference has shape \(48, 40\)"):
        diagnose(TRUNCATED, expected=TRUNCATED, reference=TRUNCATED.T)


def test_a_text_is_judged_to_the_digits_printed(tmp_path):
    a, b = normal("fp32", 16, 32) / 10, normal("fp32", 32, 16) / 10

    def verdict(output, digits):
        np.savetxt(tmp_path / "y.txt", output, fmt=f"%.{digits}f")
        return diagnose(tmp_path / "y.txt", matmul, a, b).verdict

    right = matmul(a, b)
    assert [verdict(right, 6), verdict(right + 3e-6, 6), verdict(right, 1)] == ["rounding", "bug", "unjudged"]


def test_both_errors_against_float64_are_shown_while_the_operands_stand():
    a = A.copy()
    shown, stale = diagnose(TRUNCATED, matmul, a, B), diagnose(TRUNCATED, matmul, a, B)
    assert shown.errors.device.relative_l2 == pytest.approx(2 * shown.errors.simulation.relative_l2, rel=0.1)
    assert "against float64" in str(shown)
    a[:] = 0
    assert stale.errors is None
    assert "against float64" not in str(stale)


def test_overflow_is_mentioned_even_if_the_bits_are_right():
    def squared(x):
        square = cubesim.vector.mul(x, x)
        return cubesim.vector.divide(1.0, square)

    big = np.full((4, 4), 300, np.float16)
    assert "Overflow: 16 elements" in str(diagnose(matmul(big, big), matmul, big, big))
    (note,) = diagnose(squared(big), squared, big).notes
    assert f"test_report.py, line {squared.__code__.co_firstlineno + 1}" in note
