"""`score_labels`: the log-probability that a language model gives each row's labels."""

import inspect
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
from ..base.kinds import is_a
from ..base.overrides import overriding
from ..base.trusted import peft_hooks_removed
from ..batch import IGNORED
from ..lengths.units import TOKENS
from ..padding.calls.call import MASK, row_ends
from ..padding.intercept.skipper import Skipper, skippers_on
from ..padding.introspection import is_seq2seq, pretrained_models
from ..padding.outputs.lazy import plain
from ..padding.run.skip_state import SkipOptions, TooLargeError
from ..padding.token_map import map_tokens
from .collating import default_collator
from .mapping import map_batches
from .prefixes import PrefixSource

_COLUMNS = ("logprob", "tokens", "greedy")
_PER_TOKEN = (TOKENS, MASK, "token_type_ids", "mm_token_type_ids")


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
        scores = map_batches(
            PrefixSource,
            digest(_fingerprint(model)) if cache_dir else 0,
            data,
            partial(_in_parts, model, skipper),
            max_tokens=max_tokens,
            collate_fn=partial(_collate, is_seq2seq(model), _input_names(model)),
            cache_dir=cache_dir,
            save_rows=save_rows,
            per_token=[],
            length_columns=TOKENS,
            max_batch_size=max_batch_size,
            oversize=oversize,
            device="cpu",
            num_workers=num_workers,
        )
    return scores if len(scores) else Dataset.from_dict({name: [] for name in _COLUMNS})


def _fingerprint(model: Any) -> list[Any]:
    """Samples of the weights, and which adapters are on."""
    weights = (one.detach().flatten() for one in model.parameters() if not one.is_meta)
    layers = (m for m in model.modules() if is_a(m, "peft.tuners.tuners_utils", "BaseTunerLayer"))
    return [
        [one[:: len(one) // 64 + 1].float() for one in weights],
        [(m.disable_adapters, m.active_adapters, getattr(m, "scaling", None)) for m in layers],
        is_a(model, "peft", "PeftModel")
        and (model.active_adapter, model.has_active_enabled_adapter),
    ]


def _input_names(model: Any) -> set[str]:
    names = inspect.signature(pretrained_models(model)[0].forward).parameters
    return {TOKENS, MASK, *names} - {"labels", "kwargs"}


def _collate(is_seq2seq: bool, inputs: set[str], rows: list[Any]) -> dict[str, Tensor]:
    batch = default_collator([_unpadded(is_seq2seq, inputs, row) for row in rows], False)
    return {name: values.long() for name, values in batch.items()}


def _unpadded(is_seq2seq: bool, inputs: set[str], row: Mapping[str, Any]) -> dict[str, Any]:
    """What the model takes of a row, from its first real token on."""
    given = [name for name in row if name in inputs and row[name] is not None]
    if others := [name for name in given if name not in _PER_TOKEN]:
        raise ValueError(
            f"score_labels scores plain text, and the model would also read {others}. Remove those "
            "columns if they don't matter, or use map_in_batches with a function of your own."
        )
    if row.get("labels") is None or np.ndim(row["labels"]) != 1:
        raise ValueError(
            f"score_labels needs a list of labels in each row, and one has {list(row)}. "
            "Copy input_ids into labels, with -100 where nothing is scored."
        )
    if len(row["labels"]) != len(row[TOKENS]) and not is_seq2seq:
        raise ValueError(
            f"A row has {len(row[TOKENS])} input_ids and {len(row['labels'])} labels. "
            "Give each token a label, with -100 where nothing is scored."
        )
    start = int(np.argmax(np.append(row[MASK], 1) != 0)) if MASK in given else 0
    labels = row["labels"][0 if is_seq2seq else start :]
    return {name: row[name][start:] for name in given} | {"labels": labels}


def _in_parts(model: Any, skipper: Skipper, batch: dict[str, Tensor]) -> dict[str, Tensor]:
    """A model that can't share gets fewer rows at a time, so that the budget holds for it too."""
    try:
        with peft_hooks_removed(model):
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
    totals = torch.zeros(3, len(targets), dtype=torch.float64)
    if len(rows):
        chosen = torch.from_numpy(rows), torch.from_numpy(columns - targets.shape[1])
        inputs = send_to_device(inputs, model.device)
        logits, place = _logits_at(model, inputs, chosen, slot[rows, columns])
        labels = targets[rows, columns].to(logits.device)
        logprob = logits[place, labels] - logits.logsumexp(dim=1)[place]
        each = torch.stack([logprob, torch.ones_like(logprob), logits.argmax(1)[place] != labels])
        totals.index_add_(1, torch.from_numpy(rows), each.cpu().double())
    return dict(zip(_COLUMNS, (totals[0], totals[1].long(), totals[2] == 0), strict=True))


def _inputs(model: Any, batch: dict[str, Tensor]) -> tuple[dict[str, Tensor], Tensor, np.ndarray]:
    """The model's, the label that each of its outputs is scored against, and which may be equal."""
    width, labels = max(1, row_ends(batch[MASK].numpy()).max()), batch["labels"]
    inputs = {name: values[:, :width] for name, values in batch.items() if name != "labels"}
    if is_seq2seq(model):
        labels = labels[:, : max(1, row_ends(labels.numpy() != IGNORED).max())].contiguous()
        shifted = _decoder_ids(model, labels)
        inputs |= {"decoder_input_ids": shifted, f"decoder_{MASK}": torch.ones_like(shifted)}
        return inputs, labels, np.arange(labels.numel()).reshape(labels.shape)
    labels = labels[:, :width].where(inputs[MASK] != 0, IGNORED)
    targets = functional.pad(labels[:, 1:], (0, 1), value=IGNORED)
    # No score depends on the states after the last label. An adapter may still read those ids.
    real = np.arange(width) < row_ends(targets.numpy() != IGNORED).clip(1)[:, None]
    slot = map_tokens(real, None, [values.numpy() for values in inputs.values()])[0].slot
    return inputs | {MASK: inputs[MASK] * torch.from_numpy(real)}, targets, slot


def _decoder_ids(model: Any, labels: Tensor) -> Tensor:
    if hasattr(model, "prepare_decoder_input_ids_from_labels"):
        return model.prepare_decoder_input_ids_from_labels(labels)
    ids = labels[:, :-1].where(labels[:, :-1] != IGNORED, model.config.pad_token_id)
    return functional.pad(ids, (1, 0), value=model.config.decoder_start_token_id)


def _logits_at(
    model: Any, inputs: dict[str, Tensor], chosen: tuple[Tensor, Tensor], slot: np.ndarray
) -> tuple[Tensor, np.ndarray]:
    """Logits, and each chosen position's place among them.

    Columns count from the end, since an adapter may put tokens of its own in front.
    """
    head, places = model.get_output_embeddings(), []
    _, first, group = np.unique(slot, return_index=True, return_inverse=True)

    def on_distinct(forward: Any, states: Tensor) -> Tensor:
        states = plain(states[chosen])
        is_same = (states == states[first[group]]).all(dim=1).cpu().numpy()
        source = np.where(is_same, first[group], np.arange(len(slot)))
        kept, place = np.unique(source, return_inverse=True)
        places.append(place)
        return forward(states[kept][None])

    with overriding(head, forward=partial(on_distinct, head.forward)) if head else ExitStack():
        logits = model(**inputs, use_cache=False, return_dict=True).logits
    if places:
        return plain(logits[0]).float(), places[0]
    return plain(logits[chosen]).float(), np.arange(len(slot))
