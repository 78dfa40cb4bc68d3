"""`score_labels` beside lm-evaluation-harness, and its cost as the data grows.

    python benchmarks/scoring.py TEXT_FOLDER [--questions 100] [--growth]

The folder holds banking77.jsonl.gz. Each question has eight solved examples before it and four
choices. Both run SmolLM2-135M in float32 on one thread, and time is processor time.
`--growth` scores 10,000 and 100,000 such rows with a small Llama, each in a process of its own.
"""

import argparse
import multiprocessing
import resource
import tempfile
import time

import jobs
import numpy as np
import psutil
import torch
from datasets import Dataset
from tables import print_table, processor

from hf_samplers import score_labels


def requests(folder: str, questions: int) -> list[tuple[str, str]]:
    data = jobs.text(folder, "banking77")[:]
    texts, labels = data["text"], [label.replace("_", " ") for label in data["label"]]
    shots = "".join(f"Customer: {texts[n]}\nIntent: {labels[n]}\n\n" for n in range(8))
    rng, intents, pairs = np.random.RandomState(0), sorted(set(labels)), []
    for number in range(8, 8 + questions):
        at, again = number % len(texts), " Please." * (number // len(texts))
        wrong = rng.choice([one for one in intents if one != labels[at]], 3, replace=False)
        prompt = f"{shots}Customer: {texts[at]}{again}\nIntent:"
        pairs += [(prompt, f" {choice}") for choice in (labels[at], *wrong)]
    return pairs


def tokenised(pairs: list[tuple[str, str]], tokenizer) -> Dataset:
    prompts, answers = (tokenizer(list(own))["input_ids"] for own in zip(*pairs, strict=True))
    both = list(zip(prompts, answers, strict=True))
    labels = [[-100] * len(a) + b for a, b in both]
    return Dataset.from_dict({"input_ids": [a + b for a, b in both], "labels": labels})


def beside_the_harness(folder: str, questions: int) -> None:
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    model, tokenizer = jobs.language_model(folder, pretrained=True)
    pairs, start = requests(folder, questions), time.process_time()
    scores = score_labels(model, tokenised(pairs, tokenizer), max_tokens=2048)
    ours = time.process_time() - start
    harness = HFLM(model, tokenizer=tokenizer, batch_size=8)
    instances = [Instance("loglikelihood", {}, pair, 0) for pair in pairs]
    start = time.process_time()
    logprobs, greedy = np.transpose(harness.loglikelihood(instances, disable_tqdm=True))
    theirs = time.process_time() - start
    assert greedy.tolist() == list(scores["greedy"])
    difference = np.abs(logprobs - list(scores["logprob"])).max()
    print_table(
        ["questions", "harness, s", "score_labels, s", "speed", "largest difference"],
        [[questions, f"{theirs:.0f}", f"{ours:.1f}", f"{theirs / ours:.1f}×", f"{difference:.0e}"]],
    )


def save(folder: str, rows: int, tokenizer, path: str) -> None:
    tokenised(requests(folder, rows // 4), tokenizer).save_to_disk(path)


def measured(model, path: str, pipe) -> None:
    data = Dataset.load_from_disk(path)
    resident, start = psutil.Process().memory_info().rss, time.process_time()
    score_labels(model, data, max_tokens=2048)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - resident
    pipe.send([f"{len(data):,}", f"{time.process_time() - start:.0f}", f"{peak / 2**20:,.0f}"])


def growth(folder: str) -> None:
    model, tokenizer = jobs.language_model(folder, pretrained=False)
    del model.model.layers[1:]
    fork, lines = multiprocessing.get_context("fork"), []
    for rows in (10_000, 100_000):
        with tempfile.TemporaryDirectory() as path:
            # Memory that this process had freed would hide what the next one needs.
            maker = fork.Process(target=save, args=(folder, rows, tokenizer, path))
            maker.start()
            maker.join()
            ours, theirs = fork.Pipe()
            fork.Process(target=measured, args=(model, path, theirs)).start()
            theirs.close()
            lines.append(ours.recv())
    print_table(["rows", "seconds", "peak MiB"], lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--questions", type=int, default=100)
    parser.add_argument("--growth", action="store_true")
    options = parser.parse_args()
    torch.set_num_threads(1)
    print(f"{processor()}; one thread\n")
    if options.growth:
        growth(options.folder)
    else:
        beside_the_harness(options.folder, options.questions)


if __name__ == "__main__":
    main()
