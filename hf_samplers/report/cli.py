"""The `hf-samplers` command."""

import argparse
import json
import sys
from collections.abc import Sequence
from typing import NoReturn

from ..base.version import __version__


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"hf-samplers: error: {message} (see --help)\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="hf-samplers")
    parser.add_argument("--version", action="version", version=__version__)
    about = "Show what SortishTrainer would save on your data, and which settings to use."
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
    add("--tokenizer", help="a tokenizer's name or folder, to measure text and chats")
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


def _report(options: argparse.Namespace) -> str:
    import datasets

    from .columns import length_table
    from .files import open_rows
    from .summary import make_report
    from .tokens import BadRowError

    datasets.disable_progress_bars()
    datasets.logging.set_verbosity(datasets.logging.CRITICAL)
    rows = open_rows(options.data, options.split)
    data, columns = length_table(rows, options.columns, bool(options.tokenizer), options.decimal)
    try:
        report = make_report(
            data,
            options.max_tokens,
            batch_size=options.batch_size,
            num_replicas=options.num_replicas,
            accumulation_steps=options.accumulation_steps,
            columns=columns,
            max_length=options.max_length,
            tokenizer=options.tokenizer or None,
        )
    except BadRowError as error:
        raise ValueError(f"{rows.locate(error.row)} {error.problem}") from error
    if options.plot:
        report.plot(options.plot)
    return json.dumps(report.to_dict(), indent=2) if options.json else str(report)
