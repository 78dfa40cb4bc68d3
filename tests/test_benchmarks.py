from pathlib import Path

import pytest

from .helpers.sweeps import slow


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("models", "count"),
    [(["bert", "llama", "prompt"], 15), slow(["compiled"], 4)],
)
def test_the_gpu_benchmark_runs_small(models, count, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    import gpu

    lines = gpu.main(["--small", "--steps", "3", "--models", *models])
    assert len(lines) == count
    assert [line for line in lines if "failed" in line[2]] == []
    assert max(float(line[-1]) for line in lines if line[1].startswith("default")) < 1e-3


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_the_gpu_benchmarks_recipe_runs_small(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    import gpu

    lines = gpu.main(["--small", "--steps", "3", "--models", "recipe"])
    assert len(lines) == 5 and all(float(line[2].replace(",", "")) > 0 for line in lines)
