"""The plots of the training benchmarks. Our methods are blue, the upstream's own ways orange, and the rest grey."""

from __future__ import annotations

from pathlib import Path
from statistics import mean
from typing import Any

from grace_dl.bench import rivals
from grace_dl.bench.outputs import Row, Rows, grouped

_OURS, _THEIRS, _PLAIN = "#2a6fb0", "#e08a2c", "#8c8c8c"
#: Bars stop at this many times the fastest, so that the close ones can be told apart.
_LONGEST_BAR = 4.5


def _colour(name: str) -> str:
    return _PLAIN if name in (*rivals.SILENT, *rivals.DENSE) else _THEIRS if name in rivals.ALL else _OURS


def _label(name: str) -> str:
    return name if name in rivals.ALL else f"grace_dl {name}"


def _marker(index: int) -> str:
    return "osD^vPX*"[index % 8]


def _figure(width: float, height: float) -> Any:
    from matplotlib.figure import Figure

    return Figure(figsize=(width, height), layout="constrained")


def _bars(axes: Any, times: dict[str, float], limit: float) -> None:
    for place, (name, ms) in enumerate(times.items()):
        axes.barh(place, min(ms, limit), 0.72, color=_colour(name))
        if ms > 0.84 * limit:
            text = f"{ms:,.0f} →" if ms > limit else f"{ms:,.0f}"
            axes.text(min(ms, limit) - 0.015 * limit, place, text, ha="right", va="center", color="white", size=9)
        else:
            axes.text(ms + 0.015 * limit, place, f"{ms:,.0f}", va="center", size=9)
    for name in times.keys() & rivals.SILENT:
        axes.axvline(times[name], color="0.25", linewidth=0.7, linestyle=":")
    axes.set_yticks(range(len(times)), [_label(name) for name in times])
    axes.set(xlim=(0, limit), ylim=(len(times) - 0.4, -0.6))
    axes.tick_params(left=False)
    axes.spines[["top", "right"]].set_visible(False)


def steps(rows: Rows, path: Path) -> None:
    """A row of panels for each model, and a column for each link."""
    panels = grouped(rows, "model", "link")
    models, links = (list(dict.fromkeys(row[key] for row in rows)) for key in ("model", "link"))
    labels = {tuple(map(_label, names)) for names in panels.values()}
    margins = sum(0.085 * max(map(len, each)) for each in labels)
    figure = _figure(
        max(2.5, margins) + 2.4 * len(links), (0.9 + 0.26 * max(map(len, panels.values()))) * len(models) + 0.3
    )
    grid = figure.subplots(len(models), len(links), squeeze=False)
    for (model, link), of_panel in panels.items():
        axes, column = grid[models.index(model), links.index(link)], links.index(link)
        of_model = [row["ms"] for row in rows if row["model"] == model]
        limit = min(_LONGEST_BAR * min(of_model), 1.2 * max(of_model))
        _bars(axes, {name: row["ms"] for name, row in of_panel.items()}, limit)
        axes.set_title(link if len(models) == 1 else f"{model}, {link}", size=11)
        axes.tick_params(labelleft=not column or list(of_panel) != list(panels.get((model, links[0]), ())))
    of = f" of the {models[0].replace('mlp', 'MLP')}" if len(models) == 1 else ""
    figure.suptitle(f"A training step{of} on {rows[0]['ranks']} ranks, in ms")
    figure.savefig(path, dpi=110)


def accuracy(rows: Rows, path: Path) -> None:
    panels = grouped(rows, "link")
    figure = _figure(8, 4 * len(panels))
    for axes, ((link,), of_link) in zip(figure.subplots(len(panels), squeeze=False)[:, 0], panels.items()):
        for index, (name, row) in enumerate(of_link.items()):
            _, seconds, percents = zip(*row["curve"])
            axes.plot(seconds, percents, color=_colour(name), marker=_marker(index), markersize=5, label=name)
        target = rows[0]["target"]
        axes.axhline(target, color="0.25", linewidth=0.7, linestyle=":")
        axes.set(xlabel="seconds of training", ylabel="test accuracy, %", xlim=(0, None), ylim=(target - 15, None))
        axes.set_title(f"Time to {target:g}% on Fashion-MNIST, on {link}")
        axes.legend(frameon=False, loc="lower right")
    figure.savefig(path, dpi=110)


def _log_scale(axes: Any) -> None:
    """For x, with plain numbers at 1, 2 and 5, or only at 1 over a wide range."""
    from matplotlib.ticker import LogLocator, NullFormatter

    axes.set_xscale("log")
    low, high = axes.get_xlim()
    axes.xaxis.set_major_locator(LogLocator(subs=(1,) if high > 300 * low else (1, 2, 5)))
    axes.xaxis.set_major_formatter("{x:,g}")
    axes.xaxis.set_minor_formatter(NullFormatter())


def _legend(figure: Any, columns: int) -> None:
    entries = {label: line for axes in figure.axes for line, label in zip(*axes.get_legend_handles_labels())}
    figure.legend(entries.values(), entries, loc="outside lower center", ncols=columns, frameon=False, fontsize=9)


def quality(rows: Rows, path: Path) -> None:
    """A panel for each workload and number of ranks, with the mean and the range over the seeds."""
    panels, names = grouped(rows, "workload", "ranks"), list(dict.fromkeys(row["method"] for row in rows))
    figure = _figure(max(7, 4.6 * len(panels)), 4.8)
    for axes, ((workload, ranks), own) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels.items()):
        for name, row in own.items():
            kilobytes, values, colour = row["bytes_a_step"] / 1000, row["values"], _colour(name)
            axes.vlines(kilobytes, min(values), max(values), color=colour, linewidth=1)
            axes.plot(kilobytes, mean(values), _marker(names.index(name)), color=colour, label=_label(name))
        dense = own[rivals.DDP]
        axes.axhline(mean(dense["values"]), color="0.25", linewidth=0.7, linestyle=":")
        measure = "validation loss" if dense["measure"] == "loss" else "test accuracy, %"
        _log_scale(axes)
        axes.set(xlabel="kB that a rank sends in a step", ylabel=measure)
        axes.set_title(f"The {workload.replace('cnn', 'CNN')} on {ranks} ranks, {dense['steps']:,} steps", size=11)
    _legend(figure, 2)
    figure.savefig(path, dpi=110)


def _loss_curve(axes: Any, row: Row, label: str, colour: str, marker: str) -> None:
    _, seconds, losses = zip(*row["curve"])
    style = "--" if row["estimated"] else "-"
    axes.plot(seconds, losses, style, color=colour, linewidth=1.2)
    end = (row["seconds"], row["goal"]) if row["seconds"] else (seconds[-1], losses[-1])
    axes.plot(*end, marker, color=colour, markersize=7, markeredgecolor="white", label=label, zorder=3)


def loss_in_time(rows: Rows, on_loopback: Row, path: Path) -> None:
    """A panel for each link. A mark is where a curve reaches the goal, or else where it ends."""
    panels, goal = grouped(rows, "link"), on_loopback["goal"]
    figure = _figure(max(7.5, 5 * len(panels)), 5)
    grid = figure.subplots(1, len(panels), squeeze=False, sharey=True)[0]
    for axes, ((link,), own) in zip(grid, panels.items()):
        _loss_curve(axes, on_loopback, f"{rivals.DDP} on loopback", "black", "o")
        for index, (name, row) in enumerate(own.items()):
            if row is not on_loopback:
                _loss_curve(axes, row, _label(name), _colour(name), _marker(index))
        axes.axhline(goal, color="0.25", linewidth=0.7, linestyle=":")
        axes.set(xlabel="seconds of training", ylim=(0.93 * goal, 1.4 * goal), title=link)
        _log_scale(axes)
        axes.spines[["top", "right"]].set_visible(False)
    grid[0].set_ylabel("validation loss")
    dashed = "\nA dashed curve is steps times the measured step" * any(row["estimated"] for row in [*rows, on_loopback])
    figure.suptitle(f"A small transformer under AdamW on 2 ranks: the time to 1.05 times dense's loss{dashed}", size=11)
    _legend(figure, 1 + len(panels))
    figure.savefig(path, dpi=110)
