"""Why something is computed as the stock Trainer computes it, and what the user can do."""

from collections.abc import Callable
from enum import Enum
from typing import TypeVar

from ..base.dry_run import is_out_of_memory
from ..base.ranks import Ranks

T = TypeVar("T")

_NOTHING = "The result is unaffected; a token budget removes most padding for any model"
_VOUCH = 'If it treats all positions alike, say so with skip_padding="flat" or "groups"'


class Reason(Enum):
    """What happened, and the remedy. Checkpoints keep the names, so the words may change."""

    # The run's settings.
    TURNED_OFF = "skip_padding is off", 'Leave it at "auto" to skip the padding'
    MAX_SHAPES = "max_shapes fixes the batches' shapes", "Unset it to skip the padding"
    DATA_PARALLEL = (
        "nn.DataParallel copies the model for each pass",
        "Start one process for each GPU",
    )
    SPLIT_ROWS = "Each row is split among ranks", "Use a token budget to remove most padding"
    XLA = "XLA compiles each new shape", "Pad to a few fixed lengths"
    FULL_GRAPH = "The model is compiled with fullgraph=True", "Compile it without that option"
    NO_BACKBONE = "The model holds no Transformers model that takes tokens", _NOTHING
    # One call.
    NOT_WORTH_IT = (
        "A batch has too little to skip for that and its checks to be faster",
        "Larger batches gain more",
    )
    NO_MASK = (
        "The model is given no attention mask of zeros and ones for each row",
        "Have the collator return one",
    )
    UNKNOWN_INPUT = "The model is given an input that can't be packed", "Leave it out if unused"
    CACHE = "The call asks for a cache", "Pass use_cache=False, unless the cache is needed"
    OTHER_CACHE = (
        "The cache is not an empty DynamicCache, or the model is sharded",
        "Leave cache_implementation unset",
    )
    DRAWS_TOKENS = (
        "Dropout is active, and other masks would lead to other tokens",
        "Set lora_dropout=0, or call model.eval()",
    )
    INNER_STATES = (
        "The call asks for attention weights, or for hidden states with gradients",
        "Leave out output_attentions and output_hidden_states unless the loss needs them",
    )
    HOOK = "A hook looks inside the backbone", f"Put it on the whole model. {_VOUCH}"
    OWN_CODE = "Code that is no library's runs inside the backbone", _VOUCH
    ROW_ADAPTERS = "PEFT gives each row an adapter or an offset of its own", _NOTHING
    PADDING_LABELS = "Padded positions have labels", "Set those labels to -100"
    EMPTY_ROW = "A row has no tokens", "Filter out the empty rows"
    EAGER_LEFT_PADDING = (
        "A row's first token is scored from padding, which eager attention lets see everything",
        "Pad on the right, or load the model with SDPA",
    )
    # The model and the loss.
    READS_PADDING = (
        "The head, the loss or other code reads padded positions, or keeps an output that has some",
        "Mask them first, if that is unintended",
    )
    UNTESTED_READER = (
        "Your code gets the outputs of a sharded model, where one rank can't compute more later",
        "Use a token budget to remove most padding",
    )
    DEPENDS_ON_BATCH = (
        "A row's output depends on other rows or on padding",
        "Only the stock batches keep its result",
    )
    KEEPS_STATE = "The backbone keeps something from one batch for the next", _NOTHING
    LAYOUT_UNSUPPORTED = "The model's code doesn't allow this layout", _NOTHING
    DIFFERS = "The output differed from the padded one on a real batch", _NOTHING
    RANDOMNESS = (
        "Dropout or noise is active, and a loss that may compare rows needs a draw for each",
        "Set lora_dropout=0, or turn the model's dropout off",
    )
    SEES_EACH_BATCH = (
        "Your code could read a gradient or move a weight between the batches of a step",
        "Without that code, batches share their passes",
    )
    UNEXPECTED_CALL = (
        "The model wasn't called with a batch as it came, or not in the mode of the batch before",
        "Change the batches in the collator, and not in the loss",
    )
    ONE_BATCH_AT_A_TIME = (
        "The set-up needs each batch's backward pass before the next batch",
        "Put more rows in a batch, and accumulate less",
    )
    OWN_HEAD = (
        "The head or its loss is custom code, or a hook sits between it and the backbone",
        "Compute the loss in compute_loss, or use the model's own",
    )
    LOGITS_READ = (
        "Your code reads the logits there",
        "If it needs only those with labels, mask by the labels",
    )

    def explain(self, detail: str = "") -> str:
        happened, remedy = self.value
        return f"{happened} ({detail}). {remedy}." if detail else f"{happened}. {remedy}."


class Unsupported(Exception):
    """A call can't run in the way that was tried."""

    def __init__(self, reason: Reason, detail: str = "") -> None:
        super().__init__(reason.explain(detail))
        self.reason = reason
        self.detail = detail


def on_all_ranks(ranks: Ranks, attempt: Callable[[], T]) -> T:
    """The result of `attempt`. If it fails on any rank, all raise one and the same `Unsupported`.

    Running out of memory says nothing about the model, so that error passes through.
    """
    failure = None
    try:
        result = attempt()
    except Unsupported as error:
        failure = error.reason.name, error.detail
    except Exception as error:
        if is_out_of_memory(error):
            raise
        message = str(error).strip().partition("\n")[0][:100].rstrip(".")
        failure = Reason.LAYOUT_UNSUPPORTED.name, f"{type(error).__name__}: {message}"
    if ranks.any(failure is not None):
        name, detail = next(filter(None, ranks.gather(failure)))
        raise Unsupported(Reason[name], detail)
    return result
