"""The slow imports, done once by the server that the tests' ranks fork from."""

import contextlib
import gc
import importlib

from . import models  # noqa: F401

for name in ("torch._dynamo", "deepspeed", "peft", "trl.trainer.sft_trainer"):
    with contextlib.suppress(ImportError):
        importlib.import_module(name)
for name in ("gpt2", "t5", "bart"):
    importlib.import_module(f"transformers.models.{name}.modeling_{name}")
# Accelerate collects garbage as a run starts, which would walk and copy all of this in each rank.
gc.freeze()
