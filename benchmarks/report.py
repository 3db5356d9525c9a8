"""Printing figures as Markdown tables, and drawing the chart."""

import importlib.metadata
import os
import platform

COMPARED = {}  # each comparison's timings, by its title
CHARTED = ("In-process", "Isolated", "ProcessPoolExecutor", "loky", "pebble")


def machine():
    packages = importlib.metadata.packages_distributions()
    names = [
        name for each in ("onnxruntime", "openvino", "numpy") for name in packages.get(each, ())
    ]
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in names)
    system = f"{platform.system()} on {platform.machine()}, {os.cpu_count()} cores"
    return f"{system}, Python {platform.python_version()}, {versions}"


def duration(seconds):
    scale, unit = (1e6, "µs") if seconds < 1e-3 else (1e3, "ms") if seconds < 1 else (1, "s")
    value = seconds * scale
    return f"{value:.{2 if value < 10 else 1 if value < 100 else 0}f} {unit}"


def ratio(value):
    return f"{value:.2f}" if value < 10 else f"{value:.0f}"


def with_spread(timing):
    return f"{ratio(timing.ratios.mean)} ± {ratio(timing.spread)}"


def megabytes(size):
    return f"{size / 1e6:,.0f} MB"


def table(title, header, lines):
    cells = [list(map(str, line)) for line in (header, *lines)]
    widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    print(f"\n### {title}\n")
    for line in cells:
        print("|", " | ".join(map(str.ljust, line, widths)), "|", flush=True)


def comparison(title, timings):
    def cells(timing):
        if timing is None:
            return ["unsupported", "", "", "", ""]
        pairs = zip(timing.seconds, timing.ratios, strict=True)
        found = [f"{duration(time)} ({ratio(r)})" for time, r in pairs]
        found[0] = f"{duration(timing.seconds.mean)} ({with_spread(timing)})"
        return [*found, f"{timing.calls:,}"]

    COMPARED[title] = timings
    header = ["", "Mean", "Median", "p99", "CPU time", "Calls"]
    table(title, header, [[name, *cells(timing)] for name, timing in timings.items()])


def summary():
    """One line for each way of using safeort in each comparison."""
    for heading, belongs in (
        ("In-process", lambda name: name.startswith("In-process")),
        ("Isolated", lambda name: name.startswith("Isolated")),
    ):
        lines = [
            [
                title + name.removeprefix(heading),
                duration(timings["Raw"].seconds.mean),
                with_spread(timing),
                *map(ratio, timing.ratios[1:]),
            ]
            for title, timings in COMPARED.items()
            for name, timing in timings.items()
            if timing and belongs(name)
        ]
        header = ["Work", "Raw's mean", "Mean", "Median", "p99", "CPU time"]
        table(f"{heading}, as ratios to raw", header, lines)


def chart(path):
    import matplotlib.pyplot as plt

    plt.rcParams |= {"svg.fonttype": "none", "font.size": 9}
    shown = {title: each for title, each in COMPARED.items() if each.keys() >= set(CHARTED)}
    figure, panels = plt.subplots(1, len(shown), figsize=(10, 2.3), sharey=True, squeeze=False)
    for panel, (title, timings) in zip(panels[0], shown.items(), strict=True):
        ratios = [timings[name].ratios.mean for name in CHARTED]
        bars = panel.barh(CHARTED, ratios, color=["#1f6feb"] * 2 + ["#9aa4af"] * 3)
        panel.bar_label(bars, [f"{ratio(each)}x" for each in ratios], padding=3)
        panel.axvline(1, color="black", linewidth=0.8)
        panel.set(title=title, xlim=(0, max(ratios) * 1.35), xticks=[])
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0][0].invert_yaxis()
    figure.supxlabel("Mean time for a call, relative to a raw session (the line)", fontsize=9)
    figure.tight_layout()
    figure.savefig(path, metadata={"Date": None})
