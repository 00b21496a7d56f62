"""One process. Its prefetcher has died, and rich goes on drawing its progress bars."""

import queue

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TimeElapsedColumn

batches = queue.Queue()
screen = Console(
    file=open("/dev/null", "w"), force_terminal=True, width=120, color_system="truecolor"
)
with Progress(
    SpinnerColumn(), *Progress.get_default_columns(), TimeElapsedColumn(), console=screen
) as bars:
    bars.add_task("epochs", total=10, completed=3)
    bars.add_task("steps", total=None)
    print("the fault is now", flush=True)
    batches.get()  # <- here
