"""Save the plot of a command that is still of use without matplotlib."""

from collections.abc import Callable
from pathlib import Path

from tasks import InputError


def save_plot(path: str, panels: int, draw: Callable[..., None]) -> None:
    """Call draw(*axes) on a row of panels and save the figure, if matplotlib is installed."""
    try:
        from matplotlib.figure import Figure
    except ImportError:
        print("For a plot, run `pip install matplotlib` and then this command again.")
        return

    figure = Figure(figsize=(4.2 * panels, 3.8), layout="constrained")
    axes = figure.subplots(1, panels)
    draw(*axes)

    try:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path, dpi=90)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot write --plot {path}: {error}") from error
    print(f"The plot is in {path}")
