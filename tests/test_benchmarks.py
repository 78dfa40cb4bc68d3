from pathlib import Path

import pytest


@pytest.mark.filterwarnings("ignore")
def test_the_gpu_benchmark_runs_small(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    import gpu

    lines = gpu.main(["--small", "--steps", "3"])
    assert len(lines) == 12
    assert [line for line in lines if "failed" in line[2]] == []
    assert max(float(line[-1]) for line in lines if line[1] == "default") < 1e-3
