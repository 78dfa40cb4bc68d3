"""The trainers on a second device, on emulated cards, and under the compiler."""

import copy
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
import transformers as tf
from torch._dynamo.backends import registry
from torch.utils.data import DataLoader
from torch.utils.flop_counter import FlopCounterMode

from hf_samplers import SortishTrainer, skip_padding

from ...helpers import cases as c
from ...helpers import models as m
from ...helpers import pairs as p
from ...helpers.devices import CARDS, card, needs_recent_torch, second_device
from ...helpers.ranks import in_new_processes, on_ranks
from ...helpers.recipes import instructed, stock_classes, trl_trainer
from ...helpers.sweeps import slow

pytestmark = pytest.mark.filterwarnings("ignore")
GROUPED = partial(c.build, initializer_range=0.1)


@pytest.mark.parametrize("name", CARDS)
@needs_recent_torch
def test_the_trainer_on_each_card(name):
    options = {"model": GROUPED, "data": instructed(), "skip_padding": "flat", "max_steps": 3}
    exact, stock = (p.run(p.build(tf.Trainer, bf16=half, **options)) for half in (False, True))
    with card(name) as calls:
        run = p.run(p.build(SortishTrainer, bf16=True, **options))
    noise = np.linalg.norm(stock.update - exact.update) / np.linalg.norm(exact.update)
    p.assert_same(run, exact, 2 * noise)
    assert run.positions[1:].sum() < 0.4 * stock.positions[1:].sum()
    assert not calls["math"] and bool(calls["varlen"]) == (name.startswith(("A100", "H100")))


class Waits(tf.TrainerCallback):
    """The waits for the device in each step of training, and for each batch of an evaluation."""

    def __init__(self, waits):
        self.waits, self.training, self.evaluation = waits, [], []

    def note(self, counts):
        counts.append(len(self.waits))
        self.waits.clear()

    def on_step_end(self, *_, **__):
        self.note(self.training)

    def on_prediction_step(self, *_, **__):
        self.note(self.evaluation)


class OwnLoader(tf.Trainer):
    def get_train_dataloader(self):
        return self.accelerator.prepare(DataLoader(self.train_dataset, 8, collate_fn=m.collate))


def moving(rows):
    return {name: value.to("second:0") for name, value in m.collate(rows).items()}


@in_new_processes
def _on_a_second_device(folder):
    def dpo(kind, **options):
        config = type("Config", (SortishArgumentsMixin, stock_classes("DPO")[1]), {})
        return trl_trainer(kind, config, "DPO", folder, **options)

    from hf_samplers import SortishArgumentsMixin

    jobs = {
        "llama": (tf.Trainer, partial(p.build, data=instructed())),
        "eager": (
            tf.Trainer,
            partial(p.build, model=partial(m.llama, attn_implementation="eager")),
        ),
        "bert": (tf.Trainer, partial(p.build, model=m.bert, data=p.CLASSES)),
        "own loader": (OwnLoader, partial(p.build, model=m.bert, data=p.CLASSES)),
        "collator": (tf.Trainer, partial(p.build, collator=moving)),
        "dpo": (stock_classes("DPO")[0], dpo),
    }
    results = {}
    # TRL asks for kernels from the hub, which knows no such device.
    no_kernels = mock.patch("transformers.modeling_utils.kernelize", create=True)
    with second_device() as waits, no_kernels:
        for name, (kind, build) in jobs.items():
            runs, counts = [], []
            for own in (kind, p.with_mixin(kind)):
                trainer = build(own, use_cpu=False, skip_padding="flat", max_steps=7)
                counter = Waits(waits)
                trainer.add_callback(counter)
                runs.append(p.run(trainer))
                data = trainer.train_dataset
                trainer.evaluate(data.select([*range(8)] * 3) if name == "dpo" else data[:40])
                counts.append([min(counter.training[1:]), min(counter.evaluation[1:])])
            p.assert_same(runs[1], runs[0])
            assert trainer.model.device.type == "second"
            results[name] = (
                max(runs[1].positions[1:] / runs[0].positions[1:]),
                np.subtract(*counts[::-1]).tolist(),
            )
    return results


@needs_recent_torch
def test_on_a_second_device_a_steady_step_waits_at_most_once_more(tmp_path):
    (results,) = on_ranks(1, _on_a_second_device, tmp_path)
    for name, (share, (in_training, _)) in results.items():
        assert share < 0.75 and in_training <= 1, name
    # Counting the labels of a batch that the collator has moved takes waits of its own.
    assert {name for name, (_, waits) in results.items() if waits[1] > 1} <= {"collator"}


def _compiled(how, model, data, **options):
    """For the stock trainer and ours: the run, its graphs, and their work in each step."""
    graphs, work, results = [], m.Tally(), []

    def backend(graph, _):
        graphs.append(graph)

        def run(*inputs):
            with FlopCounterMode(display=False) as counter:
                outputs = graph(*inputs)
            counts = counter.get_flop_counts().get("Global", {})
            work.append(counts.get(torch.ops.aten.mm, 0) + counts.get(torch.ops.aten.addmm, 0))
            return outputs

        return run

    def build():
        built = model()
        for layer in built.model.layers if how == "layers" else ():
            layer.compile(backend=backend)
        return built

    environment = (
        {"ACCELERATE_DYNAMO_BACKEND": "EAGER"} if how in ("accelerate", "regional") else {}
    )
    environment |= {"ACCELERATE_DYNAMO_USE_REGIONAL_COMPILATION": "1"} if how == "regional" else {}
    options |= {"torch_compile_backend": "eager"} if how == "argument" else {}
    registry.lookup_backend("eager")
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(registry._COMPILER_FNS, "eager", backend)
        for name, value in environment.items():
            patch.setenv(name, value)
        for kind in (tf.Trainer, SortishTrainer):
            torch.compiler.reset()
            graphs.clear()
            trainer, counter = p.build(kind, build, data, max_steps=12, **options), p.BySteps()
            counter.seen = work
            trainer.add_callback(counter)
            before = p.weights(trainer.model)
            trainer.train()
            results.append(
                (
                    p.Run(None, p.weights(trainer.model) - before, np.array(counter.steps)),
                    len(graphs),
                )
            )
    return results


@pytest.mark.parametrize(
    ("how", "model", "data", "options"),
    [
        ("layers", partial(GROUPED, num_hidden_layers=4), instructed(), {}),
        slow("argument", GROUPED, instructed(), {}),
        slow("argument", GROUPED, p.TEXT, {"gradient_checkpointing": True}),
        slow("accelerate", m.bert, p.CLASSES, {}),
        slow("regional", partial(GROUPED, "mistral"), p.TEXT, {}),
    ],
)
def test_a_compiled_model_skips_in_few_graphs(how, model, data, options):
    (((stock, stock_graphs), (ours, our_graphs)),) = on_ranks(
        1, partial(_compiled, **options), how, model, data
    )
    p.assert_same(ours, stock)
    assert 0.1 < np.median(ours.positions / stock.positions) < 0.65
    assert our_graphs <= stock_graphs + 6


@pytest.mark.slow
@pytest.mark.parametrize(
    ("how", "model", "options"),
    [
        ("layers", GROUPED, {"gradient_checkpointing": True}),
        ("argument", partial(GROUPED, attention="eager"), {}),
    ],
)
def test_what_the_compiler_cannot_keep_in_one_graph_is_right_all_the_same(how, model, options):
    (((stock, _), (ours, _)),) = on_ranks(1, partial(_compiled, **options), how, model, p.TEXT)
    p.assert_same(ours, stock)


@pytest.mark.slow
@pytest.mark.parametrize("dropout", [0, 1e-7])
@needs_recent_torch
def test_the_variable_length_kernel_is_part_of_the_graph(dropout):
    model, graphs = GROUPED(attention_dropout=dropout).bfloat16(), []
    stock = copy.deepcopy(model)
    torch.compiler.reset()
    with card("A100") as calls, skip_padding(model, c.batch(c.PROBE), layout="flat"):
        compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph)
        for size in range(5):
            rows = c.with_prefix(c.batch(c.LATER[size:]), 30 + size)
            assert c.distance(c.gradient(compiled, rows), c.gradient(stock, rows)) < 0.05
    assert len(graphs) <= 8 and not any("hf_samplers.attention" in graph.code for graph in graphs)
    assert calls["varlen with dropout" if dropout else "varlen"] >= 10


def test_a_model_that_must_compile_to_one_graph_runs_padded_and_says_so(caplog):
    model, stock = c.build(num_hidden_layers=1), c.build(num_hidden_layers=1)
    skip_padding(model, c.batch(c.PROBE))
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    assert torch.equal(compiled(**c.batch()).logits, stock(**c.batch()).logits)
    assert "fullgraph=True" in caplog.text
