"""The manual's recipe for generation, under Accelerate's real launcher."""

import json
import os
import socket
import subprocess
import sys

import pytest

from ..helpers.manual import ROOT, SNIPPETS

RECIPE = next(code for name, code in SNIPPETS.items() if "inference" in name and "generate" in code)
SCRIPT = f"""
import json, os, torch
torch.manual_seed(0)
{RECIPE}
prompts = Dataset.from_dict(dict(tokenizer(["ab c" * n for n in range(1, 25)])))
sizes = []
result = map_in_batches(
    prompts, lambda batch: sizes.append(len(batch["input_ids"])) or complete(batch), **options
)
alone = [complete({{key: torch.tensor([own]) for key, own in row.items()}}) for row in prompts]
assert result["text"] == [own["text"][0] for own in alone]
with open(f"{{os.environ['RANK']}}.json", "w") as file:
    json.dump(sizes, file)
"""


@pytest.mark.slow
def test_generation_under_accelerate_launch(tmp_path):
    (tmp_path / "job.py").write_text(SCRIPT)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launch = "-m accelerate.commands.launch --multi_gpu --num_processes 2"
    address = f"--main_process_ip 127.0.0.1 --main_process_port {port}"
    command = [sys.executable, *launch.split(), *address.split(), "job.py"]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": ""}
    subprocess.run(command, cwd=tmp_path, env=environment, check=True, timeout=300)
    sizes = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
    assert sum(map(sum, sizes)) == 24
    assert min(map(max, sizes)) > 1
