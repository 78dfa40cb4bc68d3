"""What kind of object the user passed, found without importing the library that it is from."""

import sys
from typing import Any


def is_a(value: Any, module: str, *names: str) -> bool:
    """`isinstance` that imports nothing: a value can't be of a class that was never loaded."""
    return isinstance(value, tuple(getattr(sys.modules.get(module), name, ()) for name in names))


def is_plain_table(dataset: Any) -> bool:
    """Whether it is a `datasets.Dataset` whose rows are stored, and not made by a transform."""
    return is_a(dataset, "datasets", "Dataset") and dataset.format["type"] != "custom"


def check_one_split(source: Any) -> None:
    if is_a(source, "datasets", "DatasetDict", "IterableDatasetDict"):
        raise TypeError(
            f"This {type(source).__name__} has the splits {list(source)}. "
            'Pass one split, such as dataset["train"].'
        )


def is_stream(source: Any) -> bool:
    return any(
        is_a(source, module, "IterableDataset") for module in ("torch.utils.data", "datasets")
    )


def is_datasets_stream(dataset: Any) -> bool:
    return is_a(dataset, "datasets", "IterableDataset")
