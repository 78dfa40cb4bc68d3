"""Each sharded set-up beside the stock trainer, on two ranks, with accumulation and checkpoints."""

from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
import torch
import transformers as tf
from datasets import Dataset
from torch.nn import functional as F
from torch.nn.utils import vector_to_parameters

from ...helpers import cases as c
from ...helpers import models as m
from ...helpers import pairs as p
from ...helpers.ranks import in_new_processes, on_ranks
from ...helpers.sharding import SETUPS, Peaks, sharded, whole_weights
from ...helpers.sweeps import slow

pytest.importorskip("deepspeed")
LLAMA = partial(c.build, initializer_range=0.1, vocab_size=m.VOCABULARY, pad_token_id=0)
CHECKPOINTING = next(
    name
    for name in ("activation_checkpointing", "gradient_checkpointing")
    if hasattr(tf.TrainingArguments, name)
)
# A step has four batches. Rank 0's have padding and then a shared prefix. Rank 1's have one row
# that is longer than the others, and then nothing to skip.
ROWS = [
    row
    for step in range(6)
    for row in (
        *m.tokens([40, 5, 9, 7], step),
        *m.tokens([60 + step, 6, 4, 8], step + 10),
        *(m.tokens([30], step + 20)[0] + own for own in m.tokens([3, 9, 5, 2], step)),
        *m.tokens([12] * 4, step + 30),
    )
]
TEXT = [{"input_ids": ids, "labels": ids} for ids in ROWS]
OPTIONS = {
    "per_device_train_batch_size": 4,
    "gradient_accumulation_steps": 2,
    "train_sampling_strategy": "sequential",
    "batching_strategy": "random",
    "padding_group_cost": 0,
    "max_steps": 4,
    "max_grad_norm": 0,
    CHECKPOINTING: True,
}


def masked(trainer, model, inputs):
    logits = model(input_ids=inputs["input_ids"], attention_mask=inputs["attention_mask"]).logits
    return F.cross_entropy(logits[:, :-1].mT, inputs["labels"][:, 1:])


def untied_t5():
    """FSDP2 can't share one embedding among the parts that Accelerate shards apart."""
    model = m.t5()
    for part in (model.encoder.embed_tokens, model.decoder.embed_tokens, model.lm_head):
        part.weight = torch.nn.Parameter(part.weight.detach().clone())
    del model.shared
    model.shared = model.encoder.embed_tokens
    return model


def qlora(folder, storage):
    config = tf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_storage=storage)
    return with_lora(tf.AutoModelForCausalLM.from_pretrained(folder, quantization_config=config))


def with_lora(model):
    import peft

    torch.manual_seed(0)
    adapter = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(model, adapter)


def dpo(kind, folder, **options):
    import trl

    def words(seed, times=1):
        rows = m.tokens(m.uneven(64, high=12, seed=seed), seed)
        return ["".join(f" w{token}" for token in row * times) for row in rows]

    data = Dataset.from_dict({"prompt": words(0, 4), "chosen": words(1), "rejected": words(2)})
    options = {name: own for name, own in options.items() if hasattr(trl.DPOConfig, name)}
    args = m.arguments(folder, trl.DPOConfig, **p.SGD | options | {"bf16": False})
    reference = LLAMA(initializer_range=0.05)
    return kind(LLAMA(), reference, args, train_dataset=data, processing_class=m.tokenizer())


def job(name, setup, folder):
    """The stock class, and what builds a trainer."""
    if name == "dpo":
        import trl

        return trl.DPOTrainer, dpo
    if name == "qlora":
        storage = torch.float32 if "fsdp" in setup else torch.uint8
        return tf.Trainer, partial(
            p.build, model=partial(qlora, folder / "model", storage), data=TEXT
        )
    model = {"t5": untied_t5, "hybrid": partial(LLAMA, "lfm2")}.get(name, LLAMA)
    scaling = {"loss_unit": "none"} if name == "t5" else {}
    return p.with_loss(masked if name == "own loss" else None), partial(
        p.build, model=model, data=TEXT, **scaling
    )


def counted_layer(model):
    ends = ("up_proj.lora_A.default", "up_proj", "DenseReluDense.wi", "w1")
    return next(one for end in ends for name, one in model.named_modules() if name.endswith(end))


def run(setup, kind, build, folder, resume=None, has_peaks=False, **more):
    with sharded(setup) as options:
        trainer = build(kind, folder=folder, **OPTIONS | options | more)
        counter = p.BySteps(counted_layer(trainer.model))
        trainer.add_callback(counter)
        trainer.remove_callback(tf.PrinterCallback)
        before, peaks = whole_weights(trainer.model), Peaks(trainer.model)
        with peaks if has_peaks else nullcontext():
            trainer.train(resume)
        kind = trainer.accelerator.distributed_type.value.lower()
        assert kind == {"z": "deepspeed", "f": "fsdp", "d": "multi_cpu"}[setup[0]]
        result = p.Run(trainer, whole_weights(trainer.model) - before, np.array(counter.steps))
    return result, (peaks.weights, peaks.gradients)


@in_new_processes
def _beside_stock(setup, name, folder, has_peaks=False, layout="auto"):
    kind, build = job(name, setup, folder)
    (stock, stock_peaks), (ours, our_peaks) = (
        run(setup, own, build, folder, has_peaks=has_peaks, skip_padding=layout)
        for own in (kind, p.with_mixin(kind))
    )
    p.assert_same(ours, stock)
    return np.median(ours.positions[1:] / stock.positions[1:]), stock_peaks, our_peaks


QUICK = {
    ("zero3", "dpo"),
    ("zero3", "t5"),
    ("fsdp1", "causal"),
    ("fsdp2", "own loss"),
    ("zero2", "qlora"),
}
JOBS = [(setup, name) for setup in SETUPS for name in ("causal", "t5", "dpo", "own loss")]
JOBS += [(setup, "qlora") for setup in ("ddp", "zero2", "fsdp1", "fsdp2")]


@pytest.mark.parametrize(("setup", "name"), [one if one in QUICK else slow(*one) for one in JOBS])
def test_the_stock_weights_from_fewer_positions(setup, name, tmp_path):
    if name == "qlora":
        pytest.importorskip("bitsandbytes")
        LLAMA(hidden_size=64, intermediate_size=64, head_dim=32).save_pretrained(tmp_path / "model")
    # One rank of a model with sharded weights can't compute more for code that nobody has tested.
    runs_padded = name == "own loss" and setup not in ("zero1", "zero2")
    for share, *_ in on_ranks(2, _beside_stock, setup, name, tmp_path):
        assert (share > 0.8 if runs_padded else share < 0.65) and share <= 1


@pytest.mark.parametrize(
    ("setup", "name", "layout"),
    [
        ("fsdp2", "t5", "auto"),
        slow("zero3", "t5", "auto"),
        *(
            slow(setup, "causal", layout)
            for setup in ("zero3", "fsdp2")
            for layout in ("flat", "groups")
        ),
        *(slow(setup, "hybrid", "auto") for setup in ("zero3", "fsdp2")),
    ],
)
def test_no_more_is_gathered_at_once_than_in_the_stock_run(setup, name, layout, tmp_path):
    for share, stock, ours in on_ranks(2, _beside_stock, setup, name, tmp_path, True, layout):
        assert share < 0.65 and stock[0] > 0
        assert ours[0] <= stock[0] and ours[1] <= stock[1]


@in_new_processes
def _running_ahead(setup, folder, has_lora):
    data = [{"input_ids": ROWS[0] * 3 + ids[:9], "labels": ROWS[0] * 3 + ids[:9]} for ids in ROWS]
    build = partial(p.build, model=lambda: with_lora(LLAMA()) if has_lora else LLAMA(), data=data)
    options = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 6}
    stock, ours = (
        run(setup, kind, build, folder, max_tokens_per_pass=150, **options)[0]
        for kind in (tf.Trainer, p.with_mixin(tf.Trainer))
    )
    p.assert_same(ours, stock)
    return np.median(ours.positions / stock.positions)


@pytest.mark.parametrize("has_lora", [slow(False), True])
@pytest.mark.parametrize("setup", [one if one == "zero2" else slow(one) for one in SETUPS])
def test_one_pass_serves_several_batches_except_under_fsdp(setup, has_lora, tmp_path):
    for share in on_ranks(2, _running_ahead, setup, tmp_path, has_lora):
        assert share == 1 if "fsdp" in setup else share < 0.6


@in_new_processes
def _evaluated_and_resumed(setup, folder):
    build = partial(p.build, model=LLAMA, data=TEXT, others=partial(dict, eval_dataset=p.TEXT))
    options = {"save_strategy": "steps", "save_steps": 2, "eval_strategy": "steps", "eval_steps": 2}
    options |= {"optim": "adamw_torch", "learning_rate": 1e-3}  # FSDP2 loads no empty state
    kind, oracle = p.with_mixin(tf.Trainer), LLAMA()
    whole = run(setup, kind, build, folder, **options)[0]
    rest = run(setup, kind, build, folder, str(folder / "checkpoint-2"), **options)[0]
    assert (rest.positions == whole.positions[2:]).all()
    if "fsdp1" in setup:  # whose checkpoints don't load whole on a CPU, under Trainer either
        run(setup, tf.Trainer, build, folder / "stock", **options)
        start = str(folder / "stock" / "checkpoint-2")
        p.assert_same(
            rest, run(setup, tf.Trainer, build, folder / "stock", start, **options)[0], 1e-2
        )
    else:
        assert (rest.update == whole.update).all()
    weights = [weight for _, weight in sorted(oracle.named_parameters())]
    vector_to_parameters(torch.from_numpy(whole_weights(rest.trainer.model)), weights)
    found = [log["eval_loss"] for log in rest.trainer.state.log_history if "eval_loss" in log]
    return found[-1], oracle(**m.collate(p.TEXT)).loss.item()


@pytest.mark.parametrize("setup", [one if one == "zero3" else slow(one) for one in SETUPS])
def test_an_evaluation_is_right_and_a_resume_bit_for_bit(setup, tmp_path):
    for found, expected in on_ranks(2, _evaluated_and_resumed, setup, tmp_path):
        assert found == pytest.approx(expected, rel=1e-5)
