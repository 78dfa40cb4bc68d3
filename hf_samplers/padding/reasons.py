"""Why something is computed as the stock Trainer computes it, and what the user can do."""

from collections.abc import Callable
from enum import Enum
from typing import TypeVar

from ..base.dry_runs.dry_run import is_out_of_memory
from ..base.ranks import Ranks

T = TypeVar("T")

_NO_DROPOUT = "Set lora_dropout=0, and turn off the model's own dropout and NEFTune."


class Reason(Enum):
    """What happened, and the advice, if any works. Checkpoints keep only the names."""

    # The run's settings.
    TURNED_OFF = "The option is set so", 'Set {layout}="auto" in {where}.'
    MAX_SHAPES = "max_shapes fixes the batches' shapes", "Unset max_shapes."
    DATA_PARALLEL = (
        "nn.DataParallel copies the model for each pass",
        "Start one process for each GPU, with accelerate launch.",
    )
    SPLIT_ROWS = "Each row is split among ranks", ""
    XLA = "XLA compiles each new shape", ""
    FULL_GRAPH = "The model is compiled with fullgraph=True", "Compile it without that option."
    NO_BACKBONE = "The model holds no Transformers model that takes tokens or sound", ""
    # One call.
    NOT_WORTH_IT = "A batch has too little to skip for that and its checks to be faster", ""
    NO_MASK = "The model is given no attention mask of zeros and ones for each row", ""
    UNKNOWN_INPUT = "hf_samplers can't pack one of the backbone's inputs", ""
    CACHE = "The call asks for a cache", "Pass use_cache=False, unless you need the cache."
    INNER_STATES = (
        "The call asks for attention weights, or for hidden states with gradients",
        "Leave out output_attentions and output_hidden_states, unless you need them.",
    )
    HOOK = "A hook looks inside the backbone", ""
    OWN_CODE = "Code that is no library's runs inside the backbone", ""
    ROW_ADAPTERS = "PEFT gives each row an adapter or an offset of its own", ""
    PADDING_LABELS = "Padded positions have labels", "Set the labels of the padding to -100."
    EMPTY_ROW = "A row has no tokens", "Filter out the empty rows."
    EAGER_LEFT_PADDING = (
        "A row's first token is scored from padding, which eager attention lets see everything",
        "Pad on the right.",
    )
    # The model and the loss.
    READS_PADDING = (
        "The head, the loss or other code reads padded positions, or keeps an output that has some",
        "If that code is yours, have it mask the padding first.",
    )
    UNTESTED_READER = (
        "Your code gets the outputs of a sharded model, where one rank can't compute more later",
        "",
    )
    DEPENDS_ON_BATCH = "A row's output depends on other rows or on padding", ""
    KEEPS_STATE = "The backbone keeps something from one batch for the next", ""
    LAYOUT_UNSUPPORTED = "hf_samplers can't pack this model that way", ""
    DIFFERS = "The output differed from the padded one on a real batch", ""
    # Shared prefixes, running ahead, the head and generation.
    RANDOMNESS = (
        "Dropout or noise is active, and a loss that may compare rows needs a draw for each",
        _NO_DROPOUT,
    )
    EMBEDDINGS = "The backbone is given embeddings that your code or an adapter has made", ""
    SEES_EACH_BATCH = (
        "Other code could read a gradient or move a weight between the batches of a step",
        "If you can, do without the code that runs between the batches.",
    )
    UNEXPECTED_CALL = (
        "The model wasn't called with a batch as it came, or not in the mode of the batch before",
        "",
    )
    ONE_BATCH_AT_A_TIME = (
        "The set-up needs a pass for each batch",
        "If it fits in memory, put more rows in a batch and accumulate less.",
    )
    OWN_HEAD = (
        "The head or its loss is custom code, or a hook sits between it and the backbone",
        "If you can, use the model's own head and loss, without a hook.",
    )
    LOGITS_READ = (
        "Your code reads the logits there",
        "If your code needs only the logits with labels, have it mask by the labels.",
    )
    OTHER_CACHE = "The cache is not an empty DynamicCache, or the model is sharded", ""
    DRAWS_TOKENS = "Dropout is active, and other masks would lead to other tokens", _NO_DROPOUT


class Unsupported(Exception):
    """A call can't run in the way that was tried."""

    def __init__(self, reason: Reason, detail: str = "", advice: str = "") -> None:
        self.reason = reason
        self.detail = detail
        self.happened = f"{reason.value[0]} ({detail})." if detail else f"{reason.value[0]}."
        self.advice = advice or reason.value[1]
        super().__init__(self.happened)


def on_all_ranks(ranks: Ranks, attempt: Callable[[], T]) -> T:
    """The result of `attempt`. If it fails on any rank, all raise one and the same `Unsupported`.

    Running out of memory says nothing about the model, so that error passes through.
    """
    failure = None
    try:
        result = attempt()
    except Unsupported as error:
        failure = error.reason.name, error.detail, error.advice
    except Exception as error:
        if is_out_of_memory(error):
            raise
        message = str(error).strip().partition("\n")[0][:100].rstrip(".")
        failure = Reason.LAYOUT_UNSUPPORTED.name, f"{type(error).__name__}: {message}", ""
    if ranks.any(failure is not None):
        name, *words = next(filter(None, ranks.gather(failure)))
        raise Unsupported(Reason[name], *words)
    return result
