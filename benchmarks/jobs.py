"""The training jobs that `skipping.py` measures. All run in float32."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch
import transformers as tf
from datasets import Dataset, load_dataset
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from training import collate, small_llama, tokenised

SMOL, MINILM, BERT = (
    "HuggingFaceTB/SmolLM2-135M",
    "sentence-transformers/all-MiniLM-L6-v2",
    "google-bert/bert-base-uncased",
)
FLAN = "google/flan-t5-small"
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


@dataclass
class Job:
    """`trl` names one of TRL's trainers. `keywords` makes the trainer's other arguments."""

    model: torch.nn.Module
    data: Dataset
    batch_size: int
    keywords: Callable[[], dict]
    trl: str | None = None
    options: dict = field(default_factory=dict)
    generates: bool = False


@cache
def text(folder: str, name: str) -> Dataset:
    path = str(Path(folder, f"{name}.jsonl.gz"))
    return load_dataset("json", data_files=path, split="train").shuffle(seed=0)


@cache
def small_tokenizer(folder: str) -> tf.PreTrainedTokenizerFast:
    """Words and punctuation marks, which gives about the lengths of a full vocabulary.

    The rare ones share one id.
    """
    words = Tokenizer(models.WordLevel(unk_token="RARE"))
    words.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    corpus = [*text(folder, "medquad")[:2000]["answer"], *text(folder, "banking77")[:5000]["text"]]
    special = ["<pad>", "<eos>", "RARE"]
    words.train_from_iterator(
        corpus,
        trainers.WordLevelTrainer(vocab_size=1024, special_tokens=special, show_progress=False),
    )
    return tf.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<eos>")


def language_model(folder: str, pretrained: bool) -> tuple:
    """The small Llama's head weighs about as much as that of a model of a few billion weights."""
    if pretrained:
        tokenizer = tf.AutoTokenizer.from_pretrained(SMOL, pad_token="<|endoftext|>")
        return tf.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32), tokenizer
    tokenizer = small_tokenizer(folder)
    sizes = {
        "hidden_size": 128,
        "intermediate_size": 448,
        "num_hidden_layers": 4,
        "num_attention_heads": 4,
    }
    config = tf.LlamaConfig(
        vocab_size=1024, num_key_value_heads=2, pad_token_id=0, eos_token_id=1, **sizes
    )
    return tf.LlamaForCausalLM(config), tokenizer


def medquad(folder: str, tokenizer, rows: int, longest: int) -> tuple[list[str], list[str]]:
    """The answers, cut to `longest` tokens, serve as prompts, and the questions as completions."""
    data = text(folder, "medquad")[:rows]
    answers = tokenizer(data["answer"], truncation=True, max_length=longest)["input_ids"]
    return tokenizer.batch_decode(answers), [f" {question}" for question in data["question"]]


def completions(model, tokenizer, prompts, answers, size, labels_all=False, side="right") -> Job:
    pairs = zip(tokenizer(prompts)["input_ids"], tokenizer(answers)["input_ids"], strict=True)
    rows = [
        {"input_ids": a + b, "labels": (a if labels_all else [-100] * len(a)) + b} for a, b in pairs
    ]
    tokenizer.padding_side = side
    keywords = partial(dict, data_collator=tf.DataCollatorForSeq2Seq(tokenizer))
    return Job(model, Dataset.from_list(rows), size, keywords)


def instruction(folder: str, steps: int, pretrained: bool = False) -> Job:
    model, tokenizer = language_model(folder, pretrained)
    size, count = (8, 20) if pretrained else (16, 40)
    intents = sorted(set(text(folder, "banking77")["label"]))[:count]
    data = text(folder, "banking77").filter(lambda row: row["label"] in intents)[: size * steps]
    start = f"Name the customer's intent. It is one of: {', '.join(intents)}.\nCustomer: "
    prompts = [f"{start}{query}\nIntent:" for query in data["text"]]
    return completions(model, tokenizer, prompts, [f" {own}" for own in data["label"]], size)


def completion(folder: str, steps: int, **how) -> Job:
    model, tokenizer = language_model(folder, pretrained=False)
    return completions(model, tokenizer, *medquad(folder, tokenizer, 16 * steps, 400), 16, **how)


def sft(folder: str, steps: int) -> Job:
    model, tokenizer = language_model(folder, pretrained=True)
    rows = text(folder, "medquad").take(4 * steps)
    data = Dataset.from_dict({"text": [f"{row['question']}\n{row['answer']}" for row in rows]})
    return Job(
        model, data, 4, partial(dict, processing_class=tokenizer), "SFT", {"max_length": 512}
    )


def dpo(folder: str, steps: int, pretrained: bool = False) -> Job:
    model, tokenizer = language_model(folder, pretrained)
    size, longest = (2, 256) if pretrained else (8, 400)
    prompts, questions = medquad(folder, tokenizer, size * steps, longest)
    pairs = {"prompt": prompts, "chosen": questions, "rejected": questions[1:] + questions[:1]}
    keywords = partial(
        dict, processing_class=tokenizer, ref_model=language_model(folder, pretrained)[0]
    )
    return Job(model, Dataset.from_dict(pairs), size, keywords, "DPO")


def reward(completions: list[str], **_) -> list[float]:
    return [float(len(set(text))) for text in completions]


def grpo(folder: str, steps: int, pretrained: bool = False) -> Job:
    model, tokenizer = language_model(folder, pretrained)
    size, longest = (8, 256) if pretrained else (16, 400)
    data = Dataset.from_dict({"prompt": medquad(folder, tokenizer, size // 8 * steps, longest)[0]})
    keywords = partial(dict, processing_class=tokenizer, reward_funcs=reward)
    return Job(
        model, data, size, keywords, "GRPO", {"num_generations": 8, "max_completion_length": 32}
    )


def classification(folder: str, steps: int) -> Job:
    data, tokenizer = (
        text(folder, "banking77").class_encode_column("label"),
        tf.AutoTokenizer.from_pretrained(MINILM),
    )
    model = tf.AutoModelForSequenceClassification.from_pretrained(
        MINILM, num_labels=77, **NO_DROPOUT
    )
    data = data.take(32 * steps).map(lambda rows: tokenizer(rows["text"]), batched=True)
    data = data.select_columns(["input_ids", "attention_mask", "label"])
    return Job(model, data, 32, partial(dict, data_collator=tf.DataCollatorWithPadding(tokenizer)))


def masked(folder: str, steps: int) -> Job:
    model, tokenizer = (
        tf.AutoModelForMaskedLM.from_pretrained(BERT, **NO_DROPOUT),
        tf.AutoTokenizer.from_pretrained(BERT),
    )
    data = Dataset.from_dict(dict(tokenizer(text(folder, "banking77")[: 32 * steps]["text"])))
    return Job(
        model, data, 32, partial(dict, data_collator=tf.DataCollatorForLanguageModeling(tokenizer))
    )


def hybrid(kind: str, folder: str, steps: int) -> Job:
    """Three mixer layers and one of attention, on 8 rows under one instruction."""
    mixer = "conv" if kind == "lfm2" else "linear_attention"
    sizes = {"hidden_size": 512, "intermediate_size": 1792, "num_hidden_layers": 4}
    sizes |= {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 64}
    sizes |= {"linear_num_key_heads": 4, "linear_num_value_heads": 4, "vocab_size": 1024}
    layers = {"layer_types": [mixer] * 3 + ["full_attention"], "block_auto_adjust_ff_dim": False}
    config = tf.AutoConfig.for_model(kind, pad_token_id=0, eos_token_id=1, **sizes | layers)
    model = tf.AutoModelForCausalLM.from_config(config)
    return replace(instruction(folder, steps), model=model, batch_size=8)


def flan(folder: str, steps: int) -> Job:
    """From an answer to its question."""
    tokenizer = tf.AutoTokenizer.from_pretrained(FLAN)
    model = tf.AutoModelForSeq2SeqLM.from_pretrained(FLAN, dropout_rate=0.0)
    rows = text(folder, "medquad")[: 8 * steps]
    data = tokenizer(rows["answer"], text_target=rows["question"], truncation=True, max_length=256)
    keywords = partial(dict, data_collator=tf.DataCollatorForSeq2Seq(tokenizer, model))
    return Job(model, Dataset.from_dict(dict(data)), 8, keywords)


def two_layers(folder: str, steps: int) -> Job:
    data = tokenised(str(Path(folder, "medquad.jsonl.gz")), 16 * steps)[0]
    return Job(small_llama(), data, 16, partial(dict, data_collator=collate))


def queries(folder: str, steps: int, size: int = 1, **options) -> Job:
    """Short rows, with the label on the intent."""
    model, tokenizer = language_model(folder, pretrained=True)
    data = text(folder, "banking77")[: size * steps * options.get("gradient_accumulation_steps", 1)]
    prompts, intents = [f"{one}\nIntent:" for one in data["text"]], data["label"]
    job = completions(model, tokenizer, prompts, [f" {one}" for one in intents], size)
    return replace(job, options=options)


def rising(folder: str, steps: int) -> Job:
    """Each batch is wider than the last, and has a little padding."""
    job = completion(folder, steps, labels_all=True)
    order = np.argsort(list(map(len, job.data["input_ids"])), kind="stable")
    options = {"train_sampling_strategy": "sequential"}
    return replace(job, data=job.data.select(order), options=options)


def long_prefix(folder: str, steps: int) -> Job:
    """Two rows of 8,000 tokens that share half, in one layer."""
    job = completion(folder, 1)
    del job.model.model.layers[1:]
    ids = np.random.RandomState(0).randint(3, 1024, (2 * steps, 8000))
    ids[:, :4000] = ids[0, :4000]
    return replace(job, data=Dataset.from_dict({"input_ids": ids, "labels": ids}), batch_size=2)


def small_dpo(folder: str, steps: int) -> Job:
    return replace(dpo(folder, steps), batch_size=1, options={"gradient_accumulation_steps": 2})


def accumulating(job: Job, size: int, **options) -> Job:
    """The same steps, in batches of `size`."""
    options["gradient_accumulation_steps"] = job.batch_size // size
    return replace(job, batch_size=size, options=job.options | options)


def chat(folder: str, steps: int, pretrained: bool = False) -> Job:
    model, tokenizer = language_model(folder, pretrained)
    size, longest = (8, 400) if pretrained else (16, 1000)
    answers, questions = medquad(folder, tokenizer, size * steps, longest)
    return completions(model, tokenizer, questions, answers, size)


def instructed_dpo(folder: str, steps: int, pretrained: bool = False) -> Job:
    job, tokenizer = instruction(folder, steps, pretrained), language_model(folder, pretrained)[1]
    rows = job.data.take(8 * steps)
    ends = [np.equal(row, -100).sum() for row in rows["labels"]]
    prompts = tokenizer.batch_decode(
        [ids[:n] for ids, n in zip(rows["input_ids"], ends, strict=True)]
    )
    chosen = [
        f" {tokenizer.decode(ids[n:]).strip()}"
        for ids, n in zip(rows["input_ids"], ends, strict=True)
    ]
    pairs = {"prompt": prompts, "chosen": chosen, "rejected": chosen[1:] + chosen[:1]}
    return replace(dpo(folder, 1, pretrained), data=Dataset.from_dict(pairs), batch_size=8)


def with_lora(job: Job) -> Job:
    """As most recipes train: on all linear layers, with dropout and checkpointing."""
    import peft

    config = peft.LoraConfig(
        r=16, lora_dropout=0.05, target_modules="all-linear", task_type="CAUSAL_LM"
    )
    options = job.options | {"gradient_checkpointing": True, "learning_rate": 2e-4}
    keywords = {name: own for name, own in job.keywords().items() if name != "ref_model"}
    model = peft.get_peft_model(job.model, config)
    return replace(job, model=model, options=options, keywords=partial(dict, keywords))


def evaluating(folder: str, steps: int, generates: bool = False) -> Job:
    """Each step is one short row, and an evaluation of 20."""
    job = completion(folder, 2)
    options = {"eval_strategy": "steps", "eval_steps": 1}
    if generates:
        sizes = {"d_model": 128, "d_ff": 448, "d_kv": 32, "num_layers": 2, "num_heads": 4}
        config = tf.T5Config(vocab_size=1024, dropout_rate=0, decoder_start_token_id=0, **sizes)
        data = job.data.map(lambda row: {"labels": [one for one in row["labels"] if one >= 0]})
        job = replace(job, model=tf.T5ForConditionalGeneration(config), data=data, generates=True)
        options |= {"predict_with_generate": True, "generation_max_length": 8}
    held_out = {
        "eval_dataset": job.data.take(20),
        "compute_metrics": generates and (lambda _: {}) or None,
    }
    keywords = partial(dict, job.keywords(), **held_out)
    return replace(job, batch_size=1, keywords=keywords, options=options)


SMALL = {
    "instruction": instruction,
    "completion": completion,
    "left": partial(completion, labels_all=True, side="left"),
    "dpo": dpo,
    "grpo": grpo,
    "two-layers": two_layers,
}
# Where there is little or nothing to gain, and checks or bookkeeping could make a run slower.
LEAN = {
    "smol-one-row": queries,
    "smol-two-rows": partial(queries, size=2),
    "rising": rising,
    "long-prefix": long_prefix,
    "small-dpo": small_dpo,
    "evaluating": evaluating,
    "generating": partial(evaluating, generates=True),
}
PRETRAINED = {
    "smol-sft": sft,
    "smol-instruction": partial(instruction, pretrained=True),
    "smol-dpo": partial(dpo, pretrained=True),
    "smol-grpo": partial(grpo, pretrained=True),
    "minilm": classification,
    "bert-mlm": masked,
    "flan-t5": flan,
}
HYBRIDS = {"lfm2": partial(hybrid, "lfm2"), "qwen3.5": partial(hybrid, "qwen3_5_text")}
smol_instruction = partial(instruction, pretrained=True)
# One or two rows in a batch, and several batches in a step.
STEPS = {
    "instruction-1x16": lambda *given: accumulating(instruction(*given), 1),
    "instruction-1x16-room": lambda *given: accumulating(
        instruction(*given), 1, max_tokens_per_pass=1400
    ),
    "chat-1x16": lambda *given: accumulating(chat(*given), 1),
    "dpo-1x8": lambda *given: accumulating(instructed_dpo(*given), 1),
    "grpo-2x8": lambda *given: accumulating(grpo(*given), 2),
    "smol-instruction-1x8": lambda *given: accumulating(smol_instruction(*given), 1),
    "smol-instruction-1x8-room": lambda *given: accumulating(
        smol_instruction(*given), 1, max_tokens_per_pass=1600
    ),
    "smol-queries-1x8": partial(queries, gradient_accumulation_steps=8),
}
RECIPES = {
    "lora-instruction": lambda *given: with_lora(accumulating(smol_instruction(*given), 1)),
    "lora-instruction-room": lambda *given: with_lora(
        accumulating(smol_instruction(*given), 1, max_tokens_per_pass=1600)
    ),
    "lora-chat": lambda *given: with_lora(accumulating(chat(*given, pretrained=True), 1)),
    "lora-dpo": lambda *given: with_lora(accumulating(instructed_dpo(*given, pretrained=True), 2)),
}
ALL = SMALL | LEAN | PRETRAINED | HYBRIDS | STEPS | RECIPES
