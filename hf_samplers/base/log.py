"""The package's logger. It shows by default, unless the program has set up logging itself."""

import logging
import sys


class _IfUnconfigured(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if not logging.root.handlers and len(logger.handlers) == 1:
            print(f"[hf_samplers] {self.format(record)}", file=sys.stderr)


logger = logging.getLogger("hf_samplers")
logger.addHandler(_IfUnconfigured())
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)
