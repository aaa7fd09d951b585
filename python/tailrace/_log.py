"""What the user is told. The `tailrace` logger writes to standard error until the program sets up its own logging."""

import logging
import sys

from tailrace._core import InvalidArgumentError

LEVELS = ("CRITICAL", "FATAL", "ERROR", "WARN", "WARNING", "INFO", "DEBUG", "NOTSET")

logger = logging.getLogger("tailrace")


class _StandardError(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if logging.getLogger().handlers or len(logger.handlers) > 1 or sys.stderr is None:
            return
        label = "" if hasattr(record, "notice") else f"{record.levelname.lower()}: "
        try:
            print(f"tailrace: {label}{self.format(record)}", file=sys.stderr, flush=True)
        except (OSError, ValueError):
            self.handleError(record)


logger.addHandler(_StandardError())


def notice(message: str) -> None:
    """Tells of a choice made for the user. It shows whenever warnings do."""
    logger.warning("%s", message, extra={"notice": True})


def tell(notices: list[str], warnings: list[str]) -> None:
    for warning in warnings:
        logger.warning("%s", warning)
    for line in notices:
        notice(line)


def show(report: object) -> None:
    """Prints to standard output. A report may hold letters that the terminal lacks."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    print(str(report).encode(encoding, "backslashreplace").decode(encoding))


def can_draw_bars() -> bool:
    """True on a terminal or in a notebook."""
    return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())


def set_level(level: str | int) -> None:
    if not isinstance(level, int) and str(level).upper() not in LEVELS:
        raise InvalidArgumentError(f"log_level is {level!r}; set it to one of {', '.join(LEVELS)}")
    logger.setLevel(level if isinstance(level, int) else level.upper())
