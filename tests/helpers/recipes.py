"""Rows under a prompt, LoRA, and TRL's trainers on small data."""

from functools import partial

import peft
import transformers as tf
import trl
from datasets import Dataset

from . import models as m
from . import pairs as p

PROMPTS = m.tokens([60] * 24, seed=5)


def instructed(prompt_of=lambda row: PROMPTS[0]):
    rows = [prompt_of(row) + ids for row, ids in enumerate(p.IDS)]
    return [{"input_ids": ids, "labels": [-100] * (len(ids) - 2) + ids[-2:]} for ids in rows]


def texts(seed, times=1):
    return [
        "".join(f" w{t}" for t in row * times)
        for row in m.tokens(m.uneven(24, high=20, seed=seed), seed)
    ]


def reward(completions, **_):
    return [float(sum(map(ord, text)) % 7) for text in completions]


def inputs_for(name):
    """A TRL trainer's data, other arguments and options, and the most of the stock positions."""
    pairs = {"prompt": texts(0, 5), "chosen": texts(1), "rejected": texts(2)}
    other = partial(m.llama, initializer_range=0.1)
    if name == "SFT":
        return {"prompt": [texts(0, 5)[0]] * 24, "completion": texts(1)}, {}, {}, 0.45
    if name == "DPO":
        return pairs, {"ref_model": other()}, {}, 0.5
    if name == "Reward":
        return pairs, {"model": m.llama(tf.LlamaForSequenceClassification, num_labels=1)}, {}, 0.5
    if name == "KTO":
        data = {"prompt": texts(0, 5), "completion": texts(1), "label": [True, False] * 12}
        return data, {"ref_model": other()}, {}, 0.75
    if name in ("GRPO", "RLOO"):
        options = {"num_generations": 4, "max_completion_length": 4, "beta": 0.1}
        return {"prompt": texts(0, 5)}, {"reward_funcs": reward}, options, 0.4
    if name == "GKD":
        turns = zip(texts(0, 5), texts(1), strict=True)
        chats = [
            [{"role": "user", "content": a}, {"role": "assistant", "content": b}] for a, b in turns
        ]
        return {"messages": chats}, {"teacher_model": other()}, {"max_new_tokens": 4}, 0.75
    return pairs, {}, {"max_length": 200}, 1.01  # these log the mean of all logits


def stock_classes(name):
    from trl.experimental import cpo, gkd, orpo

    home = {"GKD": gkd, "ORPO": orpo, "CPO": cpo}.get(name, trl)
    return getattr(home, f"{name}Trainer"), getattr(home, f"{name}Config")


def trl_trainer(kind, config, name, folder, model=m.llama, ref_model=None, repeats=1, **more):
    data, others, options, _ = inputs_for(name)
    others |= {"ref_model": ref_model} if ref_model else {}
    tokenizer = m.tokenizer()
    tokenizer.chat_template = "{% for turn in messages %}{{ turn['content'] }} w3{% endfor %}"
    # GRPO and RLOO load their reference model from where the policy came from.
    (model := model()).save_pretrained(folder / "model")
    model = type(model).from_pretrained(folder / "model")
    args = m.arguments(folder, config, **p.SGD | {"bf16": False} | options | more)
    return kind(
        **{"model": model, **others},
        args=args,
        train_dataset=Dataset.from_dict(data).repeat(repeats),
        processing_class=tokenizer,
    )


LONG_PROMPTS = m.tokens([150] * 2, seed=5)
ONE_ROW = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 8, "max_steps": 4}
ONE_ROW |= {"learning_rate": 0.01, "max_grad_norm": 0}
LLAMA = partial(m.llama, initializer_range=0.1)


def prompted(prompts=1):
    rows = [LONG_PROMPTS[number % prompts] + ids[:12] for number, ids in enumerate(p.IDS)]
    return [{"input_ids": ids, "labels": [-100] * 150 + ids[150:]} for ids in rows]


def with_lora(dropout=0.0):
    model = LLAMA()
    options = {"init_lora_weights": False, "lora_dropout": dropout, "task_type": "CAUSAL_LM"}
    return peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", **options))


class Reading(tf.TrainerCallback):
    def on_substep_end(self, *_, model, **__):
        model.model.norm.weight.grad.mul_(0.5)
