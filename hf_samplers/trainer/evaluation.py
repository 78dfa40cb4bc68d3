"""Evaluate on length-sorted batches, and report every row once, in the data set's order."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from accelerate.utils import recursively_apply, send_to_device
from torch.utils.data import DataLoader
from transformers.trainer_pt_utils import nested_numpify
from transformers.trainer_utils import EvalLoopOutput, EvalPrediction, denumpify_detensorize

from ..loading.loader import Delivery, Loader
from ..loading.ordering import PADDING, in_row_order, row_count, take_rows
from ..loading.tables import TableLoader
from ..samplers.rng import borrowed
from .loss import LossMixin
from .measuring import PAIRS
from .setups import check_trainer


@dataclass(frozen=True, eq=False)
class _Result:
    """One batch's outcome, on the CPU."""

    ids: np.ndarray
    loss: tuple[float, float] | None  # the sum of its terms, and their number
    outputs: dict[str, Any]  # by the names of EvalPrediction, each with an entry per row


class EvaluationMixin(LossMixin):
    control: Any
    _several_per_row = False  # generated sequences

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> EvalLoopOutput:
        """Trainer's own loop gathers batches of one size only, and keeps them in running order."""
        arguments = (description, prediction_loss_only, ignore_keys, metric_key_prefix)
        if not isinstance(dataloader, Loader):
            return super().evaluation_loop(dataloader, *arguments)
        check_trainer(self)
        self._group.agree(lambda: dataloader, lambda loader: loader._facts())
        if prediction_loss_only is None:
            prediction_loss_only = self.args.prediction_loss_only
        with borrowed(self.args.seed % 2**32, self.args.device):
            # On no batches, Trainer's loop just prepares the model.
            nothing: Any = (
                DataLoader(dataloader.dataset, batch_sampler=[])
                if isinstance(dataloader, TableLoader)
                else []
            )
            metrics = super().evaluation_loop(nothing, *arguments).metrics
            self.callback_handler.eval_dataloader = dataloader
            keep = description == "Prediction" or not self.args.batch_eval_metrics
            results, computed = self._run(dataloader, prediction_loss_only, ignore_keys, keep)
            outputs = self._in_order(results) if keep else {}
            if not self.args.batch_eval_metrics:
                computed = self._compute_metrics(outputs)
        computed = denumpify_detensorize(computed or {})
        if losses := [result.loss for result in results if result.loss is not None]:
            total, count = np.sum(losses, axis=0).tolist()
            computed[f"{metric_key_prefix}_loss"] = total / count if count else float("nan")
        for name, value in computed.items():
            metrics[
                name if name.startswith(f"{metric_key_prefix}_") else f"{metric_key_prefix}_{name}"
            ] = value
        rows = sum(len(result.ids) for result in results)
        return EvalLoopOutput(outputs.get("predictions"), outputs.get("label_ids"), metrics, rows)

    def _run(
        self, loader: Loader, loss_only: bool, ignore_keys: list[str] | None, keep: bool
    ) -> tuple[list[_Result], dict[str, Any] | None]:
        model = self._wrap_model(self.model, training=False)
        results: list[_Result] = []
        metrics = None
        loader.set_epoch(0)
        for inputs in loader:
            # A filler runs too: sharded models and some losses need every rank in each pass.
            ours = self._predict_batch(model, loader, inputs, loss_only, ignore_keys)
            latest = [result for result in self._group.gather(ours) if len(result.ids)]
            self._batch_counts.add(self, "eval", [sum(r.loss[1] for r in latest if r.loss)])
            self.control = self.callback_handler.on_prediction_step(
                self.args, self.state, self.control
            )
            if self.args.batch_eval_metrics:
                outputs = in_row_order([(result.ids, result.outputs) for result in latest])
                outputs = send_to_device(self._as_generated(outputs), self.args.device)
                metrics = self._compute_metrics(outputs, compute_result=loader._finished)
            results += latest if keep else [_Result(r.ids, r.loss, {}) for r in latest]
        return results, metrics

    def _predict_batch(
        self,
        model: Any,
        loader: Loader,
        inputs: Any,
        loss_only: bool,
        ignore_keys: list[str] | None,
    ) -> _Result:
        batch, wanted = loader._step[loader._index], self.args.include_for_metrics
        rows = len(batch.lengths)
        has_labels = any(name in inputs for name in (*self.label_names, "labels"))
        count = self._count(batch) if has_labels else rows
        shown = None
        if "inputs" in wanted and self.args.batch_eval_metrics:
            shown = {name: value for name, value in inputs.items() if row_count(value) == rows}
        elif "inputs" in wanted:
            shown = inputs[getattr(self.model, "main_input_name", "input_ids")]
        with self._batch_mean(batch, count):
            loss, logits, labels = self.prediction_step(
                model, inputs, loss_only, ignore_keys=ignore_keys
            )
        if logits is not None and self.preprocess_logits_for_metrics is not None:
            logits = self.preprocess_logits_for_metrics(logits, labels)
        generates = getattr(self.args, "predict_with_generate", False) and torch.is_tensor(logits)
        self._several_per_row = generates and len(logits) > rows and len(logits) % rows == 0
        if self._several_per_row:
            logits = logits.unflatten(0, (rows, -1))
        losses = loss.detach().mean() if loss is not None and "loss" in wanted else None
        outputs = {"predictions": logits, "label_ids": labels, "inputs": shown, "losses": losses}
        terms = None
        if loss is not None:
            mean = loss.mean().item() / (rows if self._unit == "sum" else 1)
            terms = (mean * count if count else 0.0, count)
        return _Result(batch.ids, terms, take_rows(_by_row(outputs, batch, loader), slice(None)))

    def _as_generated(self, outputs: dict[str, Any]) -> dict[str, Any]:
        """A row's sequences follow each other, as `generate` returns them."""
        if not self._several_per_row:
            return outputs
        return {**outputs, "predictions": outputs["predictions"].flatten(0, 1)}

    def _in_order(self, results: list[_Result]) -> dict[str, Any]:
        outputs = in_row_order([(result.ids, result.outputs) for result in results])
        if self.args.eval_do_concat_batches:
            return {
                name: None if value is None else nested_numpify(value)
                for name, value in self._as_generated(outputs).items()
            }
        size = self.args.per_device_eval_batch_size * self._group.size
        chunks = [
            self._as_generated(take_rows(outputs, slice(at, at + size)))
            for at in range(0, sum(len(result.ids) for result in results), size)
        ]
        return {
            name: None
            if value is None
            else [nested_numpify(recursively_apply(_trimmed, chunk[name])) for chunk in chunks]
            for name, value in outputs.items()
        }

    def _compute_metrics(self, outputs: dict[str, Any], **kwargs: Any) -> dict[str, Any] | None:
        if (
            self.compute_metrics is None
            or outputs["predictions"] is None
            or outputs["label_ids"] is None
        ):
            return None
        return self.compute_metrics(EvalPrediction(**outputs), **kwargs)


def _trimmed(tensor: torch.Tensor) -> torch.Tensor:
    """Without the last positions of the second axis that are padding in every row."""
    if tensor.ndim < 2:
        return tensor
    used = (tensor != PADDING).transpose(0, 1).flatten(1).any(dim=1).nonzero()
    return tensor[:, : int(used[-1]) + 1] if len(used) else tensor


def _by_row(value: Any, batch: Delivery, loader: Loader) -> Any:
    """Give every tensor in `value` one entry per row along its first axis."""
    if isinstance(value, Mapping):
        return {name: _by_row(item, batch, loader) for name, item in value.items()}
    if isinstance(value, tuple | list):
        if value and isinstance(value[0], str):
            return list(value)
        return tuple(_by_row(item, batch, loader) for item in value)
    if value is None:
        return None
    tensor, rows = torch.as_tensor(value), len(batch.lengths)
    if tensor.ndim == 0:
        return tensor.expand(rows)
    if len(tensor) == rows:
        return tensor
    lengths = batch.lengths[:, 0].tolist()
    if (
        len(tensor) == 1
        and tensor.ndim > 1
        and loader._settings.cost == "sum"
        and tensor.shape[1] >= sum(lengths)
    ):
        pieces = tensor[0, : sum(lengths)].split(lengths)
        return torch.nn.utils.rnn.pad_sequence(
            list(pieces), batch_first=True, padding_value=PADDING
        )
    if len(tensor) == 2 * rows and loader._columns == [PAIRS]:
        return tensor.unflatten(0, (2, rows)).transpose(0, 1)
    raise ValueError(
        f"An output of shape {tuple(tensor.shape)} has no entry for each of {rows} rows, "
        "so it can't be put in row order. Leave it out with ignore_keys, or reshape it in "
        "preprocess_logits_for_metrics."
    )
