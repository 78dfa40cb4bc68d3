"""Liger's own patches and kernels, under Triton's interpreter."""

import importlib.util
import os
from functools import partial

import pytest
import transformers as tf

from ...helpers import cases as c
from ...helpers import models as m
from ...helpers import pairs as p
from ...helpers.ranks import in_new_processes, on_ranks


@in_new_processes
def _with_liger():
    os.environ["TRITON_INTERPRET"] = "1"
    model = partial(c.build, vocab_size=m.VOCABULARY, pad_token_id=0, num_hidden_layers=1)
    options = {"use_liger_kernel": True, "per_device_train_batch_size": 4, "max_steps": 3}
    options["liger_kernel_config"] = {"rms_norm": False, "swiglu": False}  # beyond the interpreter
    stock, ours = (
        p.run(p.build(kind, model, **options)) for kind in (tf.Trainer, p.with_mixin(tf.Trainer))
    )
    assert "liger" in ours.trainer.model.forward.__module__
    p.assert_same(ours, stock)
    return ours.positions / stock.positions


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("liger_kernel"), reason="needs Liger and Triton")
def test_the_stock_weights_from_fewer_positions():
    (shares,) = on_ranks(1, _with_liger)
    assert shares.max() < 0.75
