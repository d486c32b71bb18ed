"""Progress bars."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def progress_bar(label: str | None, total: int) -> Iterator[Callable[[int], None]]:
    """Yield a function that advances a bar on standard error. No label, no bar."""
    if label is not None:
        from rich.console import Console
        from rich.progress import Progress

        console = Console(stderr=True)
        if console.is_terminal or console.is_jupyter:
            with Progress(console=console, transient=True, refresh_per_second=4) as progress:
                task = progress.add_task(label, total=total)
                yield lambda steps: progress.advance(task, steps)
            return
    yield lambda steps: None
