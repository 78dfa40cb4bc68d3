"""The `hf-samplers` command."""

import argparse
import json
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from .. import __version__


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"hf-samplers: error: {message} (see --help)\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="hf-samplers")
    parser.add_argument("--version", action="version", version=__version__)
    about = "Show what each batching strategy would save on your data, and which settings to use."
    report = parser.add_subparsers(dest="command", required=True).add_parser(
        "report", help=about, description=about
    )
    add = report.add_argument
    add("data", nargs="+", help="Parquet, JSON Lines or CSV files, a saved data set, or a Hub name")
    add("--max-tokens", type=float, help="the budget per batch and rank, padding included")
    add(
        "--batch-size",
        type=int,
        help="your present rows per batch and rank (default: from the budget, else 8)",
    )
    add("--num-replicas", type=int, default=1, help="data-parallel ranks (default: 1)")
    add("--accumulation-steps", type=int, default=1, help="batches per rank in a step (default: 1)")
    add("--tokenizer", help="a tokenizer's name or folder, to measure text columns")
    add(
        "--columns",
        nargs="+",
        metavar="NAME",
        help="length columns, or text columns to join and tokenise",
    )
    add("--max-length", type=float, help="count longer rows as truncated to this length")
    add("--split", default="train", help="of a saved or Hub data set (default: train)")
    add(
        "--decimal",
        choices=(".", ","),
        metavar="MARK",
        help="a CSV file's decimal mark, where it is unclear",
    )
    add("--json", action="store_true", help="print only the figures, keyed by strategy")
    add("--plot", metavar="FILE", help="also draw pictures into this .png, .svg or .pdf file")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    try:
        print(_report(options))
    except Exception as error:  # readers and tokenizers raise all kinds, and none needs a traceback
        print("hf-samplers: error:", *(str(error) or repr(error)).split(), file=sys.stderr)
        return 1
    return 0


def _load_tokenizer(name: str) -> Any:
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(name)
    except Exception as error:
        raise ValueError(f"Can't load the tokenizer {name!r}: {error}") from error


def _report(options: argparse.Namespace) -> str:
    import datasets

    from .files import open_rows
    from .reading import length_table
    from .summary import make_report

    datasets.disable_progress_bars()
    datasets.logging.set_verbosity(datasets.logging.CRITICAL)
    rows = open_rows(options.data, options.split)
    tokenizer = _load_tokenizer(options.tokenizer) if options.tokenizer else None
    lengths, texts = length_table(rows, options.columns, tokenizer, options.decimal)
    report = make_report(
        lengths,
        options.max_tokens,
        batch_size=options.batch_size,
        num_replicas=options.num_replicas,
        accumulation_steps=options.accumulation_steps,
        columns=lengths.column_names,
        max_length=options.max_length,
    )
    if texts and tokenizer is not None:
        note = f"Lengths are the tokens of {texts}" + ", joined by a line break" * (len(texts) > 1)
        if longer := int((report.lengths > tokenizer.model_max_length).sum()):
            note += (
                f". {longer:,} rows exceed the tokenizer's limit; if you truncate them for "
                f"training, pass --max-length {tokenizer.model_max_length}"
            )
        report.notes.insert(0, f"{note}.")
    if options.plot:
        report.plot(options.plot)
    return json.dumps(report.to_dict(), indent=2) if options.json else str(report)
