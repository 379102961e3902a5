"""What the command line prints."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from rich.console import Console, RenderableType
from rich.markup import escape
from rich.progress import Progress
from rich.text import Text

from onnxshrink.report import tables
from onnxshrink.report.wording import printable
from onnxshrink.utils.progress import Track
from onnxshrink.utils.torchrun import rank


@contextmanager
def progress_bars() -> Iterator[Track]:
    """Bars on standard error while it is a terminal. Each vanishes when its work is done."""
    console = Console(stderr=True)
    hidden = not console.is_terminal or rank() != 0
    with Progress(console=console, transient=True, disable=hidden) as progress:

        def track[T](items: Sequence[T], label: str, /) -> Iterable[T]:
            task = progress.add_task(escape(printable(label)), total=len(items))
            try:
                for item in items:
                    yield item
                    progress.advance(task)
            finally:
                progress.remove_task(task)

        yield track


def show(parts: Iterable[RenderableType]) -> None:
    console = Console()
    for part in parts:
        console.print(part, soft_wrap=isinstance(part, Text))


def show_error(message: str) -> None:
    text = tables.plain("error: ", "bold red") + tables.plain(" ".join(message.split("\n")))
    Console(stderr=True).print(text, soft_wrap=True)
