"""Embed texts with map_in_batches, Dataset.map and SentenceTransformer.encode, and watch memory.

    python benchmarks/bulk.py speed medquad.jsonl.gz banking77.jsonl.gz --rows 300 2000
    python benchmarks/bulk.py memory --rows 20000 200000

A row's text is its `text`, or its `question` and `answer`. All three start from raw text and use
the same model. Memory is the peak resident set of a new process, which needs Linux.
"""

import argparse
import multiprocessing
import re
import tempfile
import time
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import torch
from datasets import Dataset, load_dataset, load_from_disk
from tables import print_table, processor

from hf_samplers import map_in_batches

BATCH_SIZE, VECTOR = 32, 384


def contenders(name: str, max_tokens: int) -> dict:
    from sentence_transformers import SentenceTransformer
    from transformers import DataCollatorWithPadding

    encoder = SentenceTransformer(name).eval()
    model, tokenizer = encoder[0].auto_model, encoder.tokenizer
    limit = {"truncation": True, "max_length": encoder.max_seq_length}

    @torch.no_grad()
    def embed(batch):
        states = model(**batch).last_hidden_state * batch["attention_mask"][..., None]
        return {"embedding": torch.nn.functional.normalize(states.sum(dim=1)).cpu()}

    def embed_texts(rows):
        batch = tokenizer(rows["text"], padding=True, return_tensors="pt", **limit)
        return {"embedding": embed(batch.to(model.device))["embedding"].numpy()}

    def with_map(texts):
        # With a fingerprint given, Datasets doesn't spend time on hashing the model.
        result = texts.map(embed_texts, batched=True, batch_size=BATCH_SIZE, new_fingerprint="map")
        return result.with_format("numpy")[:]["embedding"]

    def with_ours(texts):
        tokens = texts.map(
            lambda rows: tokenizer(rows["text"], **limit), batched=True, new_fingerprint="tokens"
        )
        with tempfile.TemporaryDirectory() as folder:
            collator = DataCollatorWithPadding(tokenizer)
            result = map_in_batches(
                tokens, embed, max_tokens=max_tokens, collate_fn=collator, cache_dir=folder
            )
            return result.with_format("numpy")[:]["embedding"]

    return {
        "Dataset.map": with_map,
        "encode": lambda texts: encoder.encode(texts[:]["text"], batch_size=BATCH_SIZE),
        "map_in_batches": with_ours,
    }


def speed(options: argparse.Namespace) -> None:
    clock = time.perf_counter if torch.cuda.is_available() else time.process_time
    ways, lines = contenders(options.model, options.max_tokens), []
    for path, rows in zip(options.files, options.rows, strict=True):
        data = load_dataset("json", data_files=path, split="train").shuffle(seed=0)[:rows]
        pairs = zip(data.get("question", []), data.get("answer", []), strict=True)
        texts = Dataset.from_dict({"text": data.get("text") or list(map("\n".join, pairs))})
        seconds, found = {name: [] for name in ways}, {}
        for way in ways.values():
            way(texts.select(range(4)))
        for _ in range(options.repeats):
            for name, way in ways.items():
                start = clock()
                found[name] = way(texts)
                seconds[name].append(clock() - start)
        times = [np.median(own) for own in seconds.values()]
        gap = max(np.abs(own - found["map_in_batches"]).max() for own in found.values())
        ratios = [f"{own / times[-1]:.2f}×" for own in times[:-1]]
        lines.append([Path(path).name, rows, *(f"{t:.1f}" for t in times), *ratios, f"{gap:.0e}"])
    names = [f"{name}, s" for name in ways]
    print_table(["data", "rows", *names, "against map", "against encode", "largest gap"], lines)


def peak_megabytes(folder: str) -> float:
    def cheap(batch):
        return {"vector": batch["input_ids"].sum(1, keepdim=True).float().expand(-1, VECTOR)}

    data = load_from_disk(f"{folder}/data")
    result = map_in_batches(data, cheap, max_tokens=8192, cache_dir=f"{folder}/cache")
    assert result[-1]["vector"] == [sum(data[-1]["input_ids"])] * VECTOR
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def memory(options: argparse.Namespace) -> None:
    lines, peaks, rng = [], [], np.random.default_rng(0)
    for rows in options.rows:
        offsets = np.concatenate([[0], np.cumsum(rng.integers(4, 61, rows))])
        ids = pa.ListArray.from_arrays(offsets, rng.integers(1, 999, offsets[-1], np.int32))
        with tempfile.TemporaryDirectory() as folder:
            Dataset.from_dict({"input_ids": ids}).save_to_disk(f"{folder}/data")
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                peaks.append(pool.apply(peak_megabytes, [folder]))
        size = rows * VECTOR * 4 / 2**20
        lines.append([rows, f"{size:.0f}", f"{peaks[-1]:.0f}", f"{peaks[-1] / peaks[0]:.2f}×"])
    print_table(["rows", "result, MiB", "peak, MiB", "against the first"], lines)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["speed", "memory"])
    parser.add_argument("files", nargs="*")
    parser.add_argument("--rows", type=int, nargs="+", required=True)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--max-tokens", type=int, default=1024)
    parser.add_argument("--repeats", type=int, default=1)
    options = parser.parse_args()
    datasets.disable_progress_bars()
    print(f"{processor()}, {torch.get_num_threads()} threads")
    {"speed": speed, "memory": memory}[options.what](options)
