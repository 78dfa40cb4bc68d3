"""Decide, from the facts of a run, how its steps' rows are assigned and its losses weighted."""

from dataclasses import dataclass, replace

from ...loss.splitting import LossRule


@dataclass(frozen=True)
class RunFacts:
    stock_steps: bool  # each step has the rows of the stock Trainer's
    rule: LossRule | None  # None if no step is split, so that the question wasn't asked
    loss_unit: str = "auto"
    # The cost by which a step's rows would best be balanced over the ranks, if they may move.
    balance_by: str | None = None
    has_own_count: bool = False  # the trainer overrides how num_items_in_batch is counted
    splits_rows: bool = False  # context parallelism
    averages_over_devices: bool = True


@dataclass(frozen=True)
class RunPlan:
    rule: LossRule
    weighs: bool  # otherwise Trainer's own scaling of the loss stays
    balance_by: str | None
    note: str | None = None
    warning: str | None = None


def plan_run(facts: RunFacts) -> RunPlan:
    """Raises for a run whose loss would change its meaning in silence."""
    rule = facts.rule or LossRule("rows")
    if facts.has_own_count:
        rule = replace(rule, recounts=False)
    warning = None if facts.stock_steps else _check_regrouping(rule, facts.loss_unit)
    is_counted = rule.uses_count and facts.averages_over_devices
    if facts.splits_rows and not (is_counted or (rule.is_own and facts.stock_steps)):
        raise ValueError(
            "Context parallelism needs a causal language model that takes num_items_in_batch, "
            "and average_tokens_across_devices=True. Otherwise set cp_size=1."
        )
    if facts.rule is None or facts.loss_unit == "none":
        return RunPlan(rule, weighs=False, balance_by=None, warning=warning)
    if facts.stock_steps and not rule.is_exact and facts.loss_unit == "auto":
        why = 'it is your own code. With loss_unit="rows" or "tokens", a step is one big batch'
        note = (
            f"The stock scaling of the loss stays, because {why if rule.is_own else rule.reason}."
        )
        return RunPlan(rule, weighs=False, balance_by=None, note=note)
    # Under context parallelism a rank sees part of each row, so it has no batch mean.
    plan = RunPlan(rule, not facts.splits_rows, facts.balance_by if rule.is_exact else None)
    return replace(plan, note=_weighting_note(plan), warning=warning)


def _weighting_note(plan: RunPlan) -> str | None:
    rule = plan.rule
    if plan.weighs and rule.times_ranks:
        return "The loss is multiplied by the number of ranks, so that isn't done a second time."
    if plan.weighs and rule.lacks_ranks:
        return (
            "The loss is a sum, so the ranks' gradients are added up, which gives one big batch's. "
            'The stock Trainer averages them; loss_unit="none" keeps its way.'
        )
    return None


def _check_regrouping(rule: LossRule, loss_unit: str) -> str | None:
    """The warning for an option that makes other steps than the stock Trainer's."""
    if loss_unit != "auto" or rule.is_exact:
        return None
    if rule.splits is False:
        raise ValueError(
            f"The loss doesn't split over batches ({rule.reason}), so regrouping the rows would "
            "change what is learned. Leave batching_strategy and the budget unset, which keeps the "
            "stock batches and skips their padding. Or divide a sum by num_items_in_batch. Or "
            'accept the change with loss_unit="rows" or "tokens".'
        )
    if rule.splits:
        return f"The loss is not quite the stock Trainer's with less padding: {rule.reason}."
    return (
        f"Can't tell what the loss averages over ({rule.reason}); going by its labels, it is "
        f"weighted by {rule.unit}. Set loss_unit to rows, tokens, sum or none to say so yourself."
    )
