"""Evaluate a language model on a multiple-choice file, with a few solved examples in each prompt.

python examples/multiple_choice.py --data questions.jsonl --shots 8

Each line has a `question`, a list of `choices`, and the number of the right one as `answer`.
"""

import os
from dataclasses import dataclass

import torch
from datasets import load_dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, HfArgumentParser

from hf_samplers import score_labels


@dataclass
class Options:
    data: str
    model: str = "HuggingFaceTB/SmolLM2-135M"
    shots: int = 5
    max_tokens: int = 4096


(options,) = HfArgumentParser(Options).parse_args_into_dataclasses()
tokenizer = AutoTokenizer.from_pretrained(options.model)
model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
if torch.cuda.is_available():
    model.to(f"cuda:{os.environ.get('LOCAL_RANK', 0)}")
everything = load_dataset("json", data_files=options.data, split="train")
questions = everything.skip(options.shots)
solved = "".join(
    f"Question: {row['question']}\nAnswer: {row['choices'][row['answer']]}\n\n"
    for row in everything.take(options.shots)
)


def one_row_for_each_choice(batch, numbers):
    rows = {"input_ids": [], "labels": [], "number": []}
    for number, question, choices in zip(numbers, batch["question"], batch["choices"], strict=True):
        prompt = tokenizer(f"{solved}Question: {question}\nAnswer:")["input_ids"]
        for choice in choices:
            answer = tokenizer(f" {choice}", add_special_tokens=False)["input_ids"]
            rows["input_ids"].append(prompt + answer)
            rows["labels"].append([-100] * len(prompt) + answer)
            rows["number"].append(number)
    return rows


rows = questions.map(
    one_row_for_each_choice, batched=True, with_indices=True, remove_columns=questions.column_names
)
scores = score_labels(model, rows, max_tokens=options.max_tokens).to_pandas()
picked = scores["logprob"].groupby(list(rows["number"])).agg(lambda own: own.argmax())
accuracy = (picked == list(questions["answer"])).mean()
print(f"Accuracy: {accuracy:.1%} on {len(questions)} questions")
