"""The decision at the start of a run, as a table."""

from dataclasses import replace

import pytest

from hf_samplers.loss.splitting import LossRule
from hf_samplers.trainer.weighing.weighting import RunFacts, plan_run

MEAN = LossRule("rows", splits=True)
COUNTED = replace(MEAN, uses_count=True)
PADDED = replace(MEAN, sees_padding=True, reason="it changes with the padding")
UNKNOWN = LossRule("rows", reason="no evidence")
OWN = LossRule("rows", is_own=True)
JOINT = LossRule("rows", splits=False, reason="rows look at each other")


@pytest.mark.parametrize(
    ("stock_steps", "rule", "unit", "weighs", "balance_by", "note", "warning"),
    [
        (True, None, "auto", False, None, None, None),
        (True, MEAN, "auto", True, "sum", None, None),
        (True, COUNTED, "auto", True, "sum", None, None),
        (True, replace(COUNTED, recounts=True), "auto", True, "sum", None, None),
        (True, replace(COUNTED, times_ranks=True), "auto", True, "sum", "The loss is multi", None),
        (True, replace(COUNTED, lacks_ranks=True), "auto", True, "sum", "The loss is a sum", None),
        (True, MEAN, "none", False, None, None, None),
        (True, PADDED, "auto", False, None, "The stock scaling", None),
        (True, UNKNOWN, "auto", False, None, "The stock scaling", None),
        (True, OWN, "auto", False, None, "The stock scaling", None),
        (True, OWN, "rows", True, None, None, None),
        (True, JOINT, "auto", False, None, "The stock scaling", None),
        (True, JOINT, "rows", True, None, None, None),
        (False, MEAN, "auto", True, "sum", None, None),
        (False, PADDED, "auto", True, None, None, "The loss is not quite"),
        (False, UNKNOWN, "auto", True, None, None, "Can't tell"),
        (False, JOINT, "rows", True, None, None, None),
        (False, JOINT, "none", False, None, None, None),
    ],
)
def test_the_plan(stock_steps, rule, unit, weighs, balance_by, note, warning):
    plan = plan_run(RunFacts(stock_steps, rule, unit, balance_by="sum"))
    assert (plan.weighs, plan.balance_by) == (weighs, balance_by)
    for found, start in ((plan.note, note), (plan.warning, warning)):
        assert found is None if start is None else found.startswith(start)


def test_what_cannot_keep_its_meaning_is_refused():
    with pytest.raises(ValueError, match="doesn't split"):
        plan_run(RunFacts(False, JOINT))
    with pytest.raises(ValueError, match="Context parallelism"):
        plan_run(RunFacts(True, MEAN, splits_rows=True))
    assert not plan_run(RunFacts(True, COUNTED, splits_rows=True)).weighs


def test_a_count_of_the_users_own_is_kept():
    facts = RunFacts(True, replace(COUNTED, recounts=True), has_own_count=True)
    assert not plan_run(facts).rule.recounts
