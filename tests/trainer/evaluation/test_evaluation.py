import numpy as np
import pytest
import torch
import transformers as tf
from datasets import Dataset
from packaging.version import Version

from hf_samplers import SortishSeq2SeqTrainer, SortishSeq2SeqTrainingArguments, SortishTrainer

from ...helpers import models as m
from ...helpers.ranks import on_ranks


def classified(rows):
    return Dataset.from_dict(
        {"input_ids": m.tokens(m.uneven(rows)), "labels": [row % 3 for row in range(rows)]}
    )


@torch.no_grad()
def one_by_one(model, data):
    return [model.eval()(**m.collate([row])) for row in data]


def _predict(folder, data, options):
    shown = []

    def metrics(prediction):
        shown.append(prediction)
        return {"rows": len(prediction.label_ids)}

    args = m.arguments(
        folder, include_for_metrics=["inputs", "loss"], per_device_eval_batch_size=4, **options
    )
    output = SortishTrainer(m.bert(), args, m.collate, compute_metrics=metrics).predict(data)
    return output, shown


@pytest.mark.parametrize(
    ("rows", "ranks", "options"),
    [
        (37, 3, {"max_tokens_per_batch": 100}),
        (25, 4, {"eval_accumulation_steps": 2, "dataloader_drop_last": True}),
        (3, 4, {"eval_max_tokens_per_batch": 100}),
        (9, 1, {"max_tokens_per_batch": 20, "oversize": "drop"}),
    ],
)
@pytest.mark.parametrize("streamed", [False, True])
def test_predict_equals_one_row_at_a_time_in_order(rows, ranks, options, streamed, tmp_path):
    data = classified(rows)
    expected = one_by_one(m.bert(), data)
    source = data.to_iterable_dataset(3) if streamed else data
    for output, (shown,) in on_ranks(ranks, _predict, tmp_path, source, options):
        np.testing.assert_allclose(
            output.predictions, torch.cat([e.logits for e in expected]), atol=1e-6
        )
        assert output.label_ids.tolist() == shown.label_ids.tolist() == list(data["labels"])
        assert [row[row > 0].tolist() for row in shown.inputs] == list(data["input_ids"])
        assert len(shown.losses) == output.metrics["test_rows"] == rows
        assert output.metrics["test_loss"] == pytest.approx(np.mean([e.loss for e in expected]))


LONG = m.text_rows(m.uneven(64, 4, 256)).remove_columns("row")


def _losses(folder, budget):
    trainer = SortishTrainer(
        m.llama(initializer_range=0.5),
        m.arguments(folder, eval_max_tokens_per_batch=budget),
        m.collate,
        eval_dataset=LONG,
    )
    return [trainer.evaluate()["eval_loss"] for _ in range(2)]


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("budget", [256, 2048])
def test_eval_loss_is_the_mean_per_token(budget, ranks, tmp_path):
    losses = [output.loss for output in one_by_one(m.llama(initializer_range=0.5), LONG)]
    expected = np.average(losses, weights=[len(row) - 1 for row in LONG["labels"]])
    for first, second in on_ranks(ranks, _losses, tmp_path, budget):
        assert first == second == pytest.approx(expected, rel=1e-6)


PAIRS = Dataset.from_dict(
    {"input_ids": m.tokens(m.uneven(9)), "labels": m.tokens(m.uneven(9, 2, 12, seed=1))}
)


def talkative_t5():
    model = m.t5()
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight *= 8 if "EncDecAttention" in name else 1
    return model


def _generate(folder, options):
    args = m.arguments(
        folder,
        SortishSeq2SeqTrainingArguments,
        predict_with_generate=True,
        generation_max_length=8,
        max_tokens_per_batch=100,
    )
    trainer = SortishSeq2SeqTrainer(
        talkative_t5(),
        args,
        tf.DataCollatorForSeq2Seq(m.tokenizer()),
        processing_class=m.tokenizer(),
    )
    sizes = [
        batch["input_ids"].numel() + batch["labels"].numel()
        for batch in trainer.get_test_dataloader(PAIRS)
    ]
    return trainer.predict(PAIRS, **options).predictions, max(sizes)


@pytest.mark.parametrize("options", [{}, {"num_beams": 2, "num_return_sequences": 2}])
def test_nine_pairs_generate_their_outputs_in_order(options, tmp_path):
    model = talkative_t5().eval()
    expected = [
        output
        for row in PAIRS["input_ids"]
        for output in model.generate(torch.tensor([row]), max_length=8, **options).tolist()
    ]
    assert len(set(map(tuple, expected))) > 3
    for predictions, largest in on_ranks(2, _generate, tmp_path, options):
        assert [row[row > 0].tolist() for row in predictions] == [
            [t for t in row if t > 0] for row in expected
        ]
        assert largest <= 100


def _batch_metrics(folder):
    seen = []

    def metrics(prediction, compute_result):
        assert len(prediction.predictions) == len(prediction.inputs["input_ids"])
        seen.extend(prediction.label_ids.tolist())
        return {"sum": sum(seen), "rows": len(seen)} if compute_result else None

    args = m.arguments(
        folder, batch_eval_metrics=True, max_tokens_per_batch=40, include_for_metrics=["inputs"]
    )
    return SortishTrainer(m.bert(), args, m.collate, compute_metrics=metrics).evaluate(
        classified(7)
    )


def test_batch_eval_metrics_sees_each_row_once(tmp_path):
    for metrics in on_ranks(3, _batch_metrics, tmp_path):
        assert (metrics["eval_rows"], metrics["eval_sum"]) == (7, 6)


@pytest.mark.parametrize("collator", [m.collate, tf.DataCollatorWithFlattening()])
def test_preprocessed_token_predictions_come_in_ordered_chunks(collator, tmp_path):
    data = LONG.select(range(10))
    options = {"per_device_eval_batch_size": 4, "batching_strategy": "sortish"}
    args = m.arguments(tmp_path, eval_do_concat_batches=False, **options)
    trainer = SortishTrainer(
        m.llama(),
        args,
        collator,
        preprocess_logits_for_metrics=lambda logits, labels: logits.max(dim=-1).values,
    )
    chunks = trainer.predict(data).predictions
    assert [len(chunk) for chunk in chunks] == [4, 4, 2]
    for row, alone in zip(
        (row for chunk in chunks for row in chunk), one_by_one(m.llama(), data), strict=True
    ):
        expected = alone.logits[0].max(dim=-1).values
        np.testing.assert_allclose(row[: len(expected)], expected, atol=1e-5)


def test_evaluating_a_masked_model_is_deterministic_and_leaves_training_alone(tmp_path):
    data, runs = LONG.select(range(24)).remove_columns("labels"), []
    for strategy in ("no", "steps"):
        args = m.arguments(tmp_path, eval_strategy=strategy, eval_steps=2, max_steps=5)
        model, collator = (
            m.bert(tf.BertForMaskedLM, dropout=0.2),
            tf.DataCollatorForLanguageModeling(m.tokenizer()),
        )
        trainer = SortishTrainer(model, args, collator, data, data)
        trainer.train()
        runs.append(
            (
                m.weights_of(model).tolist(),
                trainer.evaluate()["eval_loss"],
                trainer.evaluate()["eval_loss"],
            )
        )
    assert runs[0] == runs[1]
    assert runs[0][1] == runs[0][2]


def test_a_dict_of_sets_early_stopping_the_best_model_and_a_resume(tmp_path):
    data = classified(24)
    contrary = data.map(lambda row: {"labels": (row["labels"] + 1) % 3})

    def make(patience):
        args = m.arguments(
            tmp_path,
            eval_strategy="epoch",
            save_strategy="epoch",
            num_train_epochs=12,
            learning_rate=0.02,
            load_best_model_at_end=True,
            metric_for_best_model="eval_contrary_loss",
            save_total_limit=2,
            dataloader_num_workers=1,
            dataloader_persistent_workers=True,
        )
        return SortishTrainer(
            m.bert(),
            args,
            m.collate,
            data,
            {"same": data, "contrary": contrary},
            callbacks=[tf.EarlyStoppingCallback(patience)],
        )

    trainer = make(patience=2)
    trainer.train()
    assert trainer.state.epoch < 12
    assert trainer.evaluate()["eval_contrary_loss"] == trainer.state.best_metric
    resumed = make(patience=99)
    resumed.train(resume_from_checkpoint=True)
    assert (resumed.state.epoch, resumed.state.global_step) == (12, 36)


def test_an_oversize_evaluation_row_stops_the_run_before_it_starts(tmp_path):
    args = m.arguments(tmp_path, max_tokens_per_batch=50, eval_strategy="epoch")
    trainer = SortishTrainer(m.llama(), args, m.collate, m.text_rows([5, 9]), LONG)
    with pytest.raises(
        ValueError, match="evaluation set.*of 64 rows exceed.*eval_max_tokens_per_batch"
    ):
        trainer.train()
    assert trainer.state.global_step == 0


@pytest.mark.skipif(Version(tf.__version__) < Version("5.27"), reason="Trainer keeps such batches")
def test_a_batch_whose_loss_is_not_finite_is_left_out_as_by_the_stock_trainer(tmp_path):
    data = classified(8).map(
        lambda row, n: {"labels": float("inf") if n == 0 else 1.0},
        with_indices=True,
        remove_columns="labels",
    )
    for filters in (True, False):
        args = m.arguments(tmp_path, per_device_eval_batch_size=2, logging_nan_inf_filter=filters)
        stock, ours = (
            kind(m.bert(num_labels=1), args, m.collate).evaluate(data)["eval_loss"]
            for kind in (tf.Trainer, SortishTrainer)
        )
        assert ours == pytest.approx(stock)


@pytest.mark.parametrize("empty", [1, 5])
def test_empty_rows_are_predicted_under_a_budget(empty, tmp_path):
    data = Dataset.from_dict({"input_ids": [[]] * empty + m.tokens([30, 30, 30])})
    args = m.arguments(tmp_path, max_tokens_per_batch=30)
    trainer = SortishTrainer(m.bert(), args, tf.DataCollatorWithPadding(m.tokenizer()))
    predictions = trainer.predict(data).predictions
    expected = m.bert().eval()(torch.tensor(data["input_ids"][empty:])).logits.detach()
    np.testing.assert_allclose(predictions[empty:], expected, atol=1e-6)


def test_labels_that_are_a_tensor_per_row_come_back_as_such(tmp_path):
    class Detector(torch.nn.Linear):
        def forward(self, input_ids, labels):
            return {"loss": self.weight.sum(), "logits": input_ids[:, :1].float()}

    def listed(rows):
        boxes = [{"boxes": torch.tensor(row["labels"])} for row in rows]
        return {"input_ids": m.collate(rows)["input_ids"], "labels": boxes}

    trainer = SortishTrainer(
        Detector(1, 1), m.arguments(tmp_path, max_tokens_per_batch=600), listed
    )
    labels = trainer.predict(LONG.select(range(9))).label_ids
    assert [row["boxes"].tolist() for row in labels] == LONG["labels"][:9]


def _gathering(folder, options):
    class Gathers(SortishTrainer):
        def compute_loss(self, model, inputs, *args, **kwargs):
            labels, named = self.accelerator.gather_for_metrics(
                (inputs["labels"], {"a": inputs["labels"]})
            )
            self.rows += len(labels) + len(named["a"])
            return super().compute_loss(model, inputs, *args, **kwargs)

    args = m.arguments(folder, num_train_epochs=1, per_device_train_batch_size=3, **options)
    trainer = Gathers(m.bert(), args, m.collate, classified(19), classified(19))
    trainer.rows = 0
    trainer.train()
    trainer.evaluate()
    loader = trainer.get_eval_dataloader()
    if options:
        return trainer.rows, loader.gather_in_order([batch["labels"] for batch in loader]).tolist()
    gathered = [trainer.accelerator.gather_for_metrics(batch["labels"]) for batch in loader]
    return trainer.rows, torch.cat(gathered).tolist()


@pytest.mark.parametrize("options", [{}, {"max_tokens_per_batch": 90}])
def test_users_gathers_see_each_row_once(options, tmp_path):
    assert (
        on_ranks(2, _gathering, tmp_path, options) == [(4 * 19, list(classified(19)["labels"]))] * 2
    )


@pytest.mark.parametrize("options", [{"num_beams": 3}, {"num_beams": 2, "max_new_tokens": 30}])
def test_generation_stays_within_the_budget_and_predicts_as_the_stock_trainer(options, tmp_path):
    data = Dataset.from_dict({"input_ids": m.tokens(m.uneven(24)), "labels": [[5, 6]] * 24})
    model, costs, outputs = talkative_t5(), [], []
    generate, new = model.generate, options.get("max_new_tokens", 8)

    def noting(input_ids, **kwargs):
        costs.append(len(input_ids) * options["num_beams"] * (input_ids.shape[1] + new))
        return generate(input_ids=input_ids, **kwargs)

    model.generate = noting
    for kind, budget in ((tf.Seq2SeqTrainer, None), (SortishSeq2SeqTrainer, 600)):
        costs.clear()
        generating = {"predict_with_generate": True, "generation_max_length": 8}
        args = m.arguments(
            tmp_path, SortishSeq2SeqTrainingArguments, max_tokens_per_batch=budget, **generating
        )
        trainer = kind(
            model, args, tf.DataCollatorForSeq2Seq(m.tokenizer()), processing_class=m.tokenizer()
        )
        outputs.append(
            [row[row > 0].tolist() for row in trainer.predict(data, **options).predictions]
        )
    assert outputs[0] == outputs[1]
    assert 300 <= max(costs) <= 600
