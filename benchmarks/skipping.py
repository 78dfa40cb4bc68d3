"""Training time with and without the padding, and the difference of the weights.

    python benchmarks/skipping.py llama medquad.jsonl.gz
    python benchmarks/skipping.py minilm banking77.jsonl.gz

`llama` trains two layers of width 64 on 480 rows of up to 1,024 tokens, 16 a batch. `minilm`
fine-tunes all-MiniLM-L6-v2 on 1,280 rows, 32 a batch. Both run in float32 without dropout, and our
time includes the trial. The floor is the stock Trainer on as many real tokens with no padding,
in rows that all have the mean length.
"""

import argparse
import copy
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import torch
from datasets import Dataset, load_dataset
from tables import print_table, processor
from torch.nn.utils import parameters_to_vector
from training import collate, small_llama, tokenised
from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    DataCollatorWithPadding,
    PrinterCallback,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

from hf_samplers import SortishTrainer

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def llama(path: str) -> tuple:
    return small_llama(), tokenised(path, 480)[0], collate, 16


def minilm(path: str) -> tuple:
    data = load_dataset("json", data_files=path, split="train").class_encode_column("label")
    model = AutoModelForSequenceClassification.from_pretrained(
        MINILM,
        num_labels=data.features["label"].num_classes,
        hidden_dropout_prob=0.0,
        attention_probs_dropout_prob=0.0,
    )
    tokenizer = AutoTokenizer.from_pretrained(MINILM)
    data = data.shuffle(seed=0).take(1280).map(lambda rows: tokenizer(rows["text"]), batched=True)
    data = data.select_columns(["input_ids", "attention_mask", "label"])
    return model, data, DataCollatorWithPadding(tokenizer), 32


def evened(data: Dataset) -> tuple[Dataset, float]:
    """The tokens cut into rows of the mean length, and the share of them that this keeps."""
    columns = data.to_dict()
    total = sum(map(len, columns["input_ids"]))
    size = total // len(data)
    for name in columns.keys() & {"input_ids", "attention_mask"}:
        line = [token for row in columns[name] for token in row]
        columns[name] = [line[row * size : (row + 1) * size] for row in range(len(data))]
    return Dataset.from_dict(columns), size * len(data) / total


class Turns(TrainerCallback):
    """Times one of several runs that take their steps in turn, so a slow spell hits all alike."""

    def __init__(self, lock: threading.Lock, barrier: threading.Barrier):
        self.lock, self.barrier, self.seconds = lock, barrier, 0.0
        self.clock = time.perf_counter if torch.cuda.is_available() else time.process_time

    def start(self) -> None:
        self.lock.acquire()
        self.seconds -= self.clock()

    def stop(self) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.seconds += self.clock()
        self.lock.release()

    def on_step_end(self, *_, **__) -> None:
        self.stop()
        try:
            self.barrier.wait()
        finally:
            self.start()

    def run(self, trainer: Trainer) -> tuple:
        trainer.remove_callback(PrinterCallback)
        trainer.add_callback(self)
        self.start()
        try:
            trainer.train()
        except Exception:
            self.barrier.abort()
            raise
        finally:
            self.stop()
        return self.seconds, parameters_to_vector(trainer.model.parameters()).detach().cpu()


def train(cases: list[tuple], model, collator, batch_size: int) -> list[tuple]:
    """The seconds and the final weights for each pair of a trainer's class and its data."""
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(len(cases)) as pool:
        args = TrainingArguments(
            folder,
            per_device_train_batch_size=batch_size,
            num_train_epochs=1,
            save_strategy="no",
            disable_tqdm=True,
            dataloader_pin_memory=torch.cuda.is_available(),
        )
        trainers = [kind(copy.deepcopy(model), args, collator, data) for kind, data in cases]
        lock, barrier = threading.Lock(), threading.Barrier(len(cases))
        return list(pool.map(lambda trainer: Turns(lock, barrier).run(trainer), trainers))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=["llama", "minilm"])
    parser.add_argument("data")
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model, data, *rest = {"llama": llama, "minilm": minilm}[options.model](options.data)
    even, share = evened(data)
    cases = [(Trainer, data), (SortishTrainer, data), (Trainer, even), (SortishTrainer, even)]
    train([(SortishTrainer, data.take(rest[1]))], model, *rest)  # The first run pays for imports.
    (stock, stock_weights), (ours, our_weights), (floor, _), (equal, _) = train(cases, model, *rest)
    update = stock_weights - parameters_to_vector(model.parameters()).detach()
    figures = {
        "stock s": f"{stock:.1f}",
        "ours s": f"{ours:.1f}",
        "speed-up": f"{stock / ours:.2f}×",
        "ours ÷ floor": f"{ours * share / floor:.2f}",
        "equal lengths, ours ÷ stock": f"{equal / floor:.3f}",
        "weights' difference": f"{(our_weights - stock_weights).norm() / update.norm():.0e}",
    }
    on_gpu = torch.cuda.is_available()
    print(torch.cuda.get_device_name() if on_gpu else f"{processor()}; one thread", "\n")
    print_table(list(figures), [list(figures.values())])


if __name__ == "__main__":
    main()
