"""Shows the package's log on the terminal."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from torchtune_judges.errors import printable


class _Printable(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


@contextmanager
def logging_to_stderr(is_main: bool = True) -> Iterator[None]:
    """Processes other than the main one say only what is their own news."""
    logger, data_logger = logging.getLogger("torchtune_judges"), logging.getLogger("torchtune_judges.data")
    before = logger.level, logger.propagate, data_logger.level
    handler = logging.StreamHandler()
    handler.setFormatter(_Printable())
    logger.addHandler(handler)
    logger.propagate = False
    logger.setLevel(logging.INFO if is_main else logging.WARNING)
    data_logger.setLevel(logging.NOTSET if is_main else logging.ERROR)  # all processes read the same prompts
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(before[0])
        logger.propagate = before[1]
        data_logger.setLevel(before[2])
