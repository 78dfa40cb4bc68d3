"""Evaluate on batches of any size and order, and report each row once, in the data set's order."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from accelerate.utils import send_to_device
from torch.utils._pytree import tree_map_only
from transformers import Trainer
from transformers.trainer_pt_utils import nested_numpify
from transformers.trainer_utils import EvalLoopOutput, EvalPrediction, denumpify_detensorize

from ...base.overrides import overriding
from ...base.rng import fork_rng
from ...batch import in_row_order, output_rows
from ...data.loader import StepLoader
from ...loss.counts import GIVEN
from ...loss.splitting import LossRule
from ..config.fields import option
from ..config.own_code import has_own_loss
from ..config.private_api import overrides
from ..logs.trl_logs import BatchCounts
from ..weighing.accelerators import BatchAccelerator
from ..weighing.loss_rules import has_labels, items_in
from .predictions import by_row, in_chunks

# From the model to the rule of its loss. It may start dry runs on all ranks.
RuleFinder = Callable[[Any], LossRule]


@dataclass(frozen=True, eq=False)
class _Result:
    """One batch's outcome."""

    ids: np.ndarray
    loss: float | None  # the mean over its terms
    count: float  # of those terms
    outputs: Any = None  # by the names of EvalPrediction, each with an entry per row
    several_per_row: bool = False  # generated sequences


class Evaluator:
    """One evaluation, driven by Trainer's loop. That alone gathers only batches of one size."""

    def __init__(
        self, trainer: Trainer, loader: StepLoader[Any], find_rule: RuleFinder, counts: BatchCounts
    ) -> None:
        self._trainer, self._args, self._loader = trainer, trainer.args, loader
        self._find_rule, self._counts = find_rule, counts
        self._results: list[_Result] = []
        self._metrics: dict[str, Any] | None = None
        self._is_own = has_own_loss(trainer, evaluating=True)
        self.difference: str | None = None  # from the stock Trainer's loss

    def run(self, loop: Callable[[], EvalLoopOutput], predicts: bool, prefix: str) -> Any:
        loader = self._loader
        loader.set_epoch(0)
        with (
            fork_rng(self._args.seed % 2**32, self._args.device),
            overriding(loader, even_batches=False),
        ):
            output = self._joined(loop) if loader.keeps_row_order else self._sorted(loop, predicts)
        metrics = dict(output.metrics)
        for name, value in denumpify_detensorize(self._metrics or {}).items():
            metrics[name if name.startswith(f"{prefix}_") else f"{prefix}_{name}"] = value
        if losses := [(r.loss, r.count) for r in self._results if r.loss is not None]:
            metrics[f"{prefix}_loss"] = true = self._mean(*np.transpose(losses))
            by_rows = [(r.loss, len(r.ids)) for r in self._results if r.loss is not None]
            stock = self._mean(*np.transpose(by_rows))
            if loader.keeps_row_order and abs(true - stock) > 1e-4 * abs(true):
                self.difference = (
                    f"{prefix}_loss is the mean over all labels, {true:.5g}. "
                    f"The stock Trainer's mean of batch means is {stock:.5g}."
                )
        rows = sum(len(result.ids) for result in self._results)
        return output._replace(metrics=metrics, num_samples=rows)

    def _mean(self, losses: np.ndarray, counts: np.ndarray) -> float:
        used = counts > 0
        if self._args.logging_nan_inf_filter and np.isfinite(losses[used]).any():
            used &= np.isfinite(losses)
        return float(np.average(losses[used], weights=counts[used])) if used.any() else float("nan")

    @contextmanager
    def _uneven(self, is_even: bool = False) -> Iterator[BatchAccelerator]:
        is_filler = self._loader.batch.is_filler
        accelerator = BatchAccelerator(self._trainer.accelerator, is_filler, is_even=is_even)
        with overriding(self._trainer, accelerator=accelerator):
            yield accelerator

    def _step(self, step: Any, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """`prediction_step`, with the loss made the mean over this batch alone."""
        trainer, batch, world = self._trainer, self._loader.batch, self._loader.world
        rule = self._find_rule(model) if has_labels(trainer, inputs) else LossRule(GIVEN)
        rows = len(batch.lengths)
        is_stock = rule.is_own and option(self._args, "loss_unit") in ("auto", "none")
        count = rows if is_stock or rule.splits is False else rule.count(batch.inputs, rows)
        with ExitStack() as stack:
            if not is_stock:
                stack.enter_context(overriding(self._args, average_tokens_across_devices=False))
                items = self._items(rule, inputs, count)
                stack.enter_context(overriding(trainer, _get_num_items_in_batch=lambda *_: items))
            # A filler runs too: sharded models and some losses need every rank in each pass.
            stack.enter_context(self._uneven())
            loss, logits, labels = step(model, inputs, *args, **kwargs)
        if loss is not None:
            loss = loss.detach().mean()
            if (parts := trainer.get_cp_size()) > 1:  # each of which has seen a part of every row
                loss = (
                    trainer.accelerator.gather(loss).view(world.size, -1)[world.rank].mean() * parts
                )
        per_row = rows if rule.unit == "sum" and not self._loader.keeps_row_order else 1
        ranks = world.size if rule.times_ranks and rule.uses_count else 1
        mean = None if loss is None else loss.item() / per_row / ranks
        return _Result(batch.ids, mean, count), loss, logits, labels

    def _items(self, rule: LossRule, inputs: Any, count: float) -> Any:
        """The `num_items_in_batch` that makes a loss the mean over this batch."""
        trainer = self._trainer
        if not isinstance(inputs, Mapping) or not self._is_own:
            return None  # a library's loss then takes its own mean
        items = items_in(trainer, inputs, self._loader.world.members)
        if (rule.uses_count or rule.is_own) and (items is None or rule.recounts):
            return torch.tensor(count, device=self._args.device)
        return items

    def _note(self, results: list[_Result]) -> list[_Result]:
        latest = [result for result in results if len(result.ids)]
        self._counts.add("eval", [sum(r.count for r in latest if r.loss is not None)])
        return latest

    # Batches in the data set's order: Trainer's loop joins them as it always does.

    def _joined(self, loop: Callable[[], EvalLoopOutput]) -> EvalLoopOutput:
        trainer, world = self._trainer, self._loader.world
        losses: list[np.ndarray] = []
        step, compute = trainer.prediction_step, trainer.compute_metrics
        has_own_loop, is_even = overrides(trainer, "evaluation_loop"), False

        def predict(*args: Any, **kwargs: Any) -> Any:
            nonlocal is_even
            result, loss, logits, labels = self._step(step, *args, **kwargs)
            size = output_rows((logits, labels)) or 0
            ranks = world.gather_numbers(len(result.ids), result.loss or 0, result.count, size)
            is_even = bool(ranks[:, [0, 3]].all() and (ranks[:, 3] == size).all())
            is_even &= trainer.preprocess_logits_for_metrics is None  # it may keep any rows
            latest = self._note(
                [
                    _Result(np.arange(rows), None if loss is None else mean, count)
                    for rows, mean, count, _ in ranks.tolist()
                ]
            )
            self._results += latest
            if "loss" in self._args.include_for_metrics and loss is not None:
                losses.append(np.array([r.loss for r in latest for _ in r.ids], np.float32))
            # Trainer's mean is replaced afterwards, but a parent's loop may read it before that.
            return loss if has_own_loop else None, logits, labels

        def gather(outputs: Any) -> Any:
            # Objects arrive as a list of rows, and Trainer would join those entry by entry.
            as_objects = self._args.eval_use_gather_object and not self._args.eval_do_concat_batches
            with self._uneven(is_even) as accelerator:
                return accelerator.gather_for_metrics(outputs, as_objects)

        with overriding(
            trainer,
            prediction_step=predict,
            gather_function=gather,
            compute_metrics=compute and partial(self._with_losses, compute, losses),
        ):
            return loop()

    def _with_losses(
        self, compute: Any, losses: list[np.ndarray], prediction: EvalPrediction, **kwargs: Any
    ) -> Any:
        """`compute_metrics`, given our losses. With keywords, it is called for each batch."""
        if losses:
            shown: Any = np.concatenate(losses) if self._args.eval_do_concat_batches else losses
            if kwargs:
                shown = torch.tensor(losses.pop(), device=self._args.device)
            parts = (prediction.predictions, prediction.label_ids, prediction.inputs)
            prediction = EvalPrediction(*parts, losses=shown)
        if not kwargs:
            return compute(prediction)
        with self._uneven():
            return compute(prediction, **kwargs)

    # Batches in another order: their outputs are taken out of Trainer's loop, and sorted.

    def _sorted(self, loop: Callable[[], EvalLoopOutput], predicts: bool) -> EvalLoopOutput:
        trainer, keeps = self._trainer, predicts or not self._args.batch_eval_metrics
        with overriding(
            trainer,
            prediction_step=partial(self._collect, trainer.prediction_step, keeps),
            gather_function=lambda inputs: inputs[:0],
        ):
            output = loop()
        outputs = self._in_order() if keeps else {}
        if not self._args.batch_eval_metrics:
            self._compute_metrics(outputs)
        return output._replace(
            predictions=outputs.get("predictions"), label_ids=outputs.get("label_ids")
        )

    def _collect(
        self, step: Any, keeps: bool, model: Any, inputs: Any, *args: Any, **kwargs: Any
    ) -> tuple[None, None, None]:
        trainer, wanted = self._trainer, self._args.include_for_metrics
        rows, shown = len(self._loader.batch.lengths), self._inputs_for_metrics(inputs)
        result, loss, logits, labels = self._step(step, model, inputs, *args, **kwargs)
        if logits is not None and trainer.preprocess_logits_for_metrics is not None:
            logits = trainer.preprocess_logits_for_metrics(logits, labels)
        generates = getattr(self._args, "predict_with_generate", False) and torch.is_tensor(logits)
        if generates and len(logits) > rows and len(logits) % rows == 0:
            result, logits = replace(result, several_per_row=True), logits.unflatten(0, (rows, -1))
        outputs = {"predictions": logits, "label_ids": labels, "inputs": shown}
        outputs = by_row({**outputs, "losses": loss if "loss" in wanted else None}, self._loader)
        gathered = self._loader.world.gather_tensors((result, outputs))
        latest = self._note([replace(own, outputs=outputs) for own, outputs in gathered])
        if self._args.batch_eval_metrics:
            joined = _as_generated(in_row_order([(r.ids, r.outputs) for r in latest]), result)
            joined, finished = (
                send_to_device(joined, self._args.device),
                self._loader.position.finished,
            )
            with self._uneven():
                self._compute_metrics(joined, compute_result=finished)
        self._results += latest if keeps else [replace(own, outputs=None) for own in latest]
        return None, None, None

    def _inputs_for_metrics(self, inputs: Any) -> Any:
        if "inputs" not in self._args.include_for_metrics:
            return None
        if not self._args.batch_eval_metrics:
            return inputs[getattr(self._trainer.model, "main_input_name", "input_ids")]
        rows = len(self._loader.batch.lengths)
        return {name: value for name, value in inputs.items() if output_rows(value) == rows}

    def _in_order(self) -> dict[str, Any]:
        parts = [(result.ids, result.outputs) for result in self._results]

        def finished(outputs: dict[str, Any]) -> Any:
            outputs = _as_generated(outputs, self._results[0])
            return tree_map_only(torch.Tensor, nested_numpify, outputs)

        if self._args.eval_do_concat_batches:
            return dict(finished(in_row_order(parts)))
        size = self._args.per_device_eval_batch_size * self._loader.world.size
        chunks = list(map(finished, in_chunks(parts, size)))
        return {
            name: None if first is None else [chunk[name] for chunk in chunks]
            for name, first in chunks[0].items()
        }

    def _compute_metrics(self, outputs: dict[str, Any], **kwargs: Any) -> None:
        compute = self._trainer.compute_metrics
        if compute and outputs["predictions"] is not None and outputs["label_ids"] is not None:
            self._metrics = compute(EvalPrediction(**outputs), **kwargs)


def _as_generated(outputs: dict[str, Any], result: _Result) -> dict[str, Any]:
    """A row's sequences follow each other, as `generate` returns them."""
    if not result.several_per_row:
        return outputs
    return {**outputs, "predictions": outputs["predictions"].flatten(0, 1)}
