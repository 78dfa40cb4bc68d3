"""Evaluate on batches of any size and order, and report each row once, in the data set's order."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from accelerate.utils import send_to_device
from transformers.trainer_pt_utils import nested_numpify
from transformers.trainer_utils import EvalLoopOutput, EvalPrediction, denumpify_detensorize

from ..loading.loader import StepLoader
from ..loading.outputs import each, in_row_order, row_count
from ..samplers.rng import borrowed
from .loss import LossRule, as_batch_mean
from .predictions import by_row, in_chunks
from .standins import standing_in
from .trl import BatchCounts


@dataclass(frozen=True, eq=False)
class _Result:
    """One batch's outcome."""

    ids: np.ndarray
    loss: float | None  # the mean over its terms
    count: float  # of those terms
    outputs: dict[str, Any]  # by the names of EvalPrediction, each with an entry per row
    several_per_row: bool  # generated sequences


class Evaluator:
    """One evaluation. Trainer's loop drives it, but that gathers batches of one size only."""

    def __init__(
        self,
        trainer: Any,
        loader: StepLoader[Any],
        rule_for: Callable[[Any], LossRule],
        counts: BatchCounts,
    ) -> None:
        self._trainer, self._args, self._loader = trainer, trainer.args, loader
        self._rule_for, self._counts = rule_for, counts
        self._results: list[_Result] = []
        self._metrics: dict[str, Any] | None = None

    def run(self, loop: Callable[[], EvalLoopOutput], predicts: bool, prefix: str) -> Any:
        trainer, args = self._trainer, self._args
        keeps = predicts or not args.batch_eval_metrics
        self._loader.set_epoch(0)
        with borrowed(args.seed % 2**32, args.device):
            with standing_in(
                trainer,
                prediction_step=partial(self._predict, trainer.prediction_step, keeps),
                gather_function=lambda inputs: inputs[:0],
            ):
                metrics = loop().metrics
            outputs = self._in_order() if keeps else {}
            if not args.batch_eval_metrics:
                self._compute_metrics(outputs)
        computed = denumpify_detensorize(self._metrics or {})
        if losses := [(r.loss, r.count) for r in self._results if r.loss is not None]:
            computed[f"{prefix}_loss"] = _mean(*np.transpose(losses))
        for name, value in computed.items():
            metrics[name if name.startswith(f"{prefix}_") else f"{prefix}_{name}"] = value
        rows = sum(len(result.ids) for result in self._results)
        return EvalLoopOutput(outputs.get("predictions"), outputs.get("label_ids"), metrics, rows)

    def _predict(
        self, prediction_step: Any, keeps: bool, *args: Any, **kwargs: Any
    ) -> tuple[None, None, None]:
        # A filler runs too: sharded models and some losses need every rank in each pass.
        ours, outputs = self._predict_batch(prediction_step, *args, **kwargs)
        gathered = self._loader.world.gather_tensors((ours, outputs))
        latest = [replace(own, outputs=outputs) for own, outputs in gathered if len(own.ids)]
        self._counts.add("eval", [sum(r.count for r in latest if r.loss is not None)])
        if self._args.batch_eval_metrics:
            joined = self._as_generated(in_row_order([(r.ids, r.outputs) for r in latest]), latest)
            finished = self._loader.position.finished
            self._compute_metrics(
                send_to_device(joined, self._args.device), compute_result=finished
            )
        self._results += latest if keeps else [replace(own, outputs={}) for own in latest]
        return None, None, None

    def _predict_batch(
        self, prediction_step: Any, model: Any, inputs: Any, *args: Any, **kwargs: Any
    ) -> tuple[_Result, dict[str, Any]]:
        trainer, batch, wanted = self._trainer, self._loader.batch, self._args.include_for_metrics
        rows, shown = len(batch.lengths), None
        has_labels = any(name in inputs for name in (*trainer.label_names, "labels"))
        rule = self._rule_for(inputs) if has_labels else LossRule("rows")
        count = rule.count(inputs, rows)
        if "inputs" in wanted and self._args.batch_eval_metrics:
            shown = {name: value for name, value in inputs.items() if row_count(value) == rows}
        elif "inputs" in wanted:
            shown = inputs[getattr(trainer.model, "main_input_name", "input_ids")]
        own_count = rule.own_count(inputs, count, self._args.device)
        with (
            as_batch_mean(trainer, batch),
            standing_in(trainer, _get_num_items_in_batch=lambda *_: own_count),
        ):
            loss, logits, labels = prediction_step(model, inputs, *args, **kwargs)
        if logits is not None and trainer.preprocess_logits_for_metrics is not None:
            logits = trainer.preprocess_logits_for_metrics(logits, labels)
        generates = getattr(self._args, "predict_with_generate", False) and torch.is_tensor(logits)
        several = generates and len(logits) > rows and len(logits) % rows == 0
        if several:
            logits = logits.unflatten(0, (rows, -1))
        losses = loss.detach().mean() if loss is not None and "loss" in wanted else None
        outputs = {"predictions": logits, "label_ids": labels, "inputs": shown, "losses": losses}
        mean = None if loss is None else loss.mean().item() / (rows if rule.unit == "sum" else 1)
        return _Result(batch.ids, mean, count, {}, several), by_row(outputs, self._loader)

    @staticmethod
    def _as_generated(outputs: dict[str, Any], results: list[_Result]) -> dict[str, Any]:
        """A row's sequences follow each other, as `generate` returns them."""
        if not results[0].several_per_row:
            return outputs
        return {**outputs, "predictions": outputs["predictions"].flatten(0, 1)}

    def _in_order(self) -> dict[str, Any]:
        parts = [(result.ids, result.outputs) for result in self._results]

        def finished(outputs: dict[str, Any]) -> Any:
            outputs = self._as_generated(outputs, self._results)
            return each(lambda x: nested_numpify(x) if torch.is_tensor(x) else x, outputs)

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


def _mean(losses: np.ndarray, counts: np.ndarray) -> float:
    used = counts > 0
    return float(np.average(losses[used], weights=counts[used])) if used.any() else float("nan")
