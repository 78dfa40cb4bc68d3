"""`score_labels`: the log-probability that a language model gives each row's labels."""

import os
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from accelerate.utils import send_to_device
from datasets import Dataset
from torch import Tensor
from torch.nn import functional

from ..base.digest import digest
from ..base.dry_runs.dry_run import in_eval_mode
from ..base.overrides import overriding
from ..batch import IGNORED
from ..lengths.units import TOKENS
from ..padding.calls.call import MASK, row_ends
from ..padding.intercept.skipper import Skipper, skippers_on
from ..padding.introspection import is_seq2seq
from ..padding.outputs.lazy import plain
from ..padding.run.skip_state import SkipOptions, TooLargeError
from ..padding.token_map import map_tokens
from .collating import default_collator
from .mapping import map_batches
from .prefixes import PrefixSource


def score_labels(
    model: Any,
    data: Any,
    *,
    max_tokens: float,
    cache_dir: str | os.PathLike[str] | None = None,
    save_rows: int = 10_000,
    max_batch_size: int | None = None,
    oversize: str = "error",
    num_workers: int = 0,
) -> Dataset:
    """Score the labels of every row, and compute common prefixes once. Every rank must call it.

    Args:
        model (`PreTrainedModel` or `PeftModel`):
            A causal language model or an encoder-decoder, on its device. It runs without dropout.
        data (`datasets.Dataset`, `torch.utils.data.Dataset` or `list[dict]`):
            Rows with `input_ids` and `labels`, as for training: -100 where nothing is scored.
        max_tokens (`float`):
            The most distinct tokens in a batch. The other keywords are `map_in_batches`'s.

    Returns:
        `datasets.Dataset`: In the order of `data`, each row's `logprob`, the sum over its labels,
        their number as `tokens`, and as `greedy` whether all were the model's top prediction.
    """
    if not getattr(model, "can_generate", bool)():
        raise TypeError(
            f"score_labels needs a model that generates, not a {type(model).__name__}. "
            "Load it with AutoModelForCausalLM, or use map_in_batches with a function of your own."
        )
    with ExitStack() as stack:
        for earlier in skippers_on(model):
            earlier.pause()
            stack.callback(earlier.resume)
        stack.enter_context(in_eval_mode(model.modules()))
        options = SkipOptions(must_skip=True, most_tokens=max_tokens)
        skipper = stack.enter_context(Skipper(model, options))
        return map_batches(
            PrefixSource,
            digest(_fingerprint(model)) if cache_dir else 0,
            data,
            partial(_in_parts, model, skipper),
            max_tokens=max_tokens,
            collate_fn=partial(_collate, is_seq2seq(model)),
            cache_dir=cache_dir,
            save_rows=save_rows,
            per_token=[],
            length_columns=TOKENS,
            max_batch_size=max_batch_size,
            oversize=oversize,
            device="cpu",
            num_workers=num_workers,
        )


def _fingerprint(model: Any) -> list[Any]:
    weights = (one.detach().flatten() for one in model.parameters() if not one.is_meta)
    return [one[:: len(one) // 64 + 1].float() for one in weights]


def _collate(is_seq2seq: bool, rows: list[Mapping[str, Any]]) -> dict[str, Tensor]:
    for row in rows:
        if row.get("labels") is None or not np.ndim(row["labels"]):
            raise ValueError(
                f"score_labels needs a list of labels in each row, and one has {list(row)}. "
                "Copy input_ids into labels, with -100 where nothing is scored."
            )
        if len(row["labels"]) != len(row[TOKENS]) and not is_seq2seq:
            raise ValueError(
                f"A row has {len(row[TOKENS])} input_ids and {len(row['labels'])} labels. "
                "Give each token a label, with -100 where nothing is scored."
            )
    names = [name for name in (TOKENS, MASK, "labels") if name in rows[0]]
    batch = default_collator([{name: row[name] for name in names} for row in rows], False)
    return {name: values.long() for name, values in batch.items()}


def _in_parts(model: Any, skipper: Skipper, batch: dict[str, Tensor]) -> dict[str, Tensor]:
    """A model that can't share gets fewer rows at a time, so that the budget holds for it too."""
    try:
        return _scores(model, batch)
    except TooLargeError:
        order = torch.arange(len(batch[MASK]))
    if skipper.layout == "off":
        order = batch[MASK].sum(dim=1).argsort(stable=True)
    halves = ({name: own[rows] for name, own in batch.items()} for rows in order.chunk(2))
    first, second = (_in_parts(model, skipper, half) for half in halves)
    return {name: torch.cat([first[name], second[name]])[order.argsort()] for name in first}


def _scores(model: Any, batch: dict[str, Tensor]) -> dict[str, Tensor]:
    inputs, targets, slot = _inputs(model, batch)
    rows, columns = np.nonzero(targets.numpy() != IGNORED)
    # Rows that share a token share its logits too.
    _, first, place = np.unique(slot[rows, columns], return_index=True, return_inverse=True)
    totals = torch.zeros(3, len(targets), dtype=torch.float64)
    if len(rows):
        chosen = torch.from_numpy(rows[first]), torch.from_numpy(columns[first] - targets.shape[1])
        logits = _logits_at(model, send_to_device(inputs, model.device), chosen).float()
        labels = targets[rows, columns].to(logits.device)
        logprob = logits[place, labels] - logits.logsumexp(dim=1)[place]
        each = torch.stack([logprob, torch.ones_like(logprob), logits.argmax(1)[place] != labels])
        totals.index_add_(1, torch.from_numpy(rows), each.cpu().double())
    return {"logprob": totals[0], "tokens": totals[1].long(), "greedy": totals[2] == 0}


def _inputs(model: Any, batch: dict[str, Tensor]) -> tuple[dict[str, Tensor], Tensor, np.ndarray]:
    """The model's, the label that each of its outputs is scored against, and which are the same."""
    ids, mask, labels = batch[TOKENS], batch[MASK], batch["labels"]
    if is_seq2seq(model):
        width = row_ends(mask.numpy()).max()
        labels = labels[:, : max(1, row_ends(labels.numpy() != IGNORED).max())].contiguous()
        shifted = model.prepare_decoder_input_ids_from_labels(labels)
        inputs = {TOKENS: ids[:, :width], MASK: mask[:, :width], "decoder_input_ids": shifted}
        slot = np.arange(labels.numel()).reshape(labels.shape)
        return inputs | {f"decoder_{MASK}": torch.ones_like(shifted)}, labels, slot
    targets = functional.pad(labels.where(mask != 0, IGNORED)[:, 1:], (0, 1), value=IGNORED)
    # No score depends on what follows the last label.
    ends = row_ends(targets.numpy() != IGNORED).clip(1)
    real = np.arange(ends.max()) < ends[:, None]
    ids, mask = ids[:, : ends.max()], mask[:, : ends.max()] * torch.from_numpy(real)
    slot = map_tokens(real, None, [ids.numpy(), mask.numpy()])[0].slot
    return {TOKENS: ids, MASK: mask}, targets[:, : ends.max()], slot


def _logits_at(model: Any, inputs: dict[str, Tensor], chosen: tuple[Tensor, Tensor]) -> Tensor:
    """Columns count from the end, since an adapter may put tokens of its own in front."""
    head, calls = model.get_output_embeddings(), list[None]()

    def on_chosen(forward: Any, states: Tensor) -> Tensor:
        calls.append(None)
        return forward(plain(states[chosen])[None])

    with overriding(head, forward=partial(on_chosen, head.forward)) if head else ExitStack():
        logits = model(**inputs, use_cache=False, return_dict=True).logits
    return plain(logits[0] if calls else logits[chosen])
