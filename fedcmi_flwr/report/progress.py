"""What the user sees while a study runs."""

from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from fedcmi_flwr.errors import printable
from fedcmi_flwr.wire.events import Event, Listener


@contextmanager
def progress_bar(console: Console) -> Iterator[Listener]:
    """A bar with the time left or, where there is no terminal to redraw, a line every tenth."""
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeRemainingColumn(),
    )
    live = console.is_terminal or console.is_jupyter
    bar = Progress(
        *columns,
        console=console,
        transient=True,
        disable=not live,
        speed_estimate_period=3600,
        refresh_per_second=4,
    )
    task = bar.add_task("Reading the study", total=None)
    tenths: set[int] = set()

    def listen(event: Event) -> None:
        text = printable(event.text)
        if event.kind == "note":
            console.print(text, markup=False, highlight=False, emoji=False, soft_wrap=True)
        elif event.kind == "status":
            bar.update(task, description=text)
        elif event.kind == "progress":
            if event.value < bar.tasks[0].completed:  # the study follows its pilot runs
                tenths.clear()
            if not tenths:  # neither start-up nor what an earlier run did says how fast this one is
                bar.reset(task, total=1, completed=event.value)  # type: ignore[arg-type]
            bar.update(task, description=f"Training, {text}", completed=event.value)
            tenth, left = int(10 * event.value), bar.tasks[0].time_remaining
            if not live and tenth not in tenths:
                wait = f", about {left:.0f} s left" if left else ""
                console.print(f"Training, {text}: {event.value:.0%}{wait}", highlight=False)
            tenths.add(tenth)

    if not live:
        yield listen
        return
    with bar:
        yield listen
