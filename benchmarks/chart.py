"""The chart of `compare.py`: a panel for each workload, with the spread of the rounds."""

import statistics

from contenders import Kind
from summary import label

LEGEND = {
    Kind.REMOTE: ("#0b6bcb", "batchwire, over the network"),
    Kind.SAME_HOST: ("#e08a1e", "batchwire, same host only"),
    Kind.PEER: ("#8994a1", "Peers"),
    Kind.REFERENCE: ("#d9dee4", "References, not loaders"),
}


def short(rate):
    for unit, size in (("M", 1e6), ("k", 1e3)):
        if rate >= size:
            return f"{rate / size:.3g}{unit}"
    return f"{rate:.0f}"


def panels(workloads):
    """Those that read cached pixels have a panel apart from those that decode."""
    for workload, results in workloads.items():
        for cached, title in ((False, workload), (True, f"{workload}, cached pixels: no decoding")):
            part = {n: result for n, result in results.items() if result["cached_pixels"] == cached}
            if part:
                yield title, part


def draw_panel(axes, title, results):
    loaders = [result for result in results.values() if result["kind"] != Kind.REFERENCE]
    # A reference may be many times any loader, so its bar is allowed to run off the panel.
    edge = 1.5 * max(max(result["rows_per_second"]) for result in loaders or results.values())
    for name, result in results.items():
        rates, row = result["rows_per_second"], label(name.removesuffix(", cached pixels"), result)
        median = statistics.median(rates)
        axes.barh(row, median, 0.7, color=LEGEND[result["kind"]][0])
        axes.plot([min(rates), max(rates)], [row] * 2, color="black", linewidth=0.7)
        at = 0.02 * edge + (0 if max(rates) > 0.85 * edge else max(rates))
        axes.text(at, row, short(median) + " →" * (median > edge), va="center")
    axes.set(xlim=(0, edge), xticks=[])
    axes.set_title(title, loc="left", fontweight="bold")
    axes.tick_params(left=False)
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def draw(report, path):
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9})
    parts = dict(panels(report["workloads"]))
    lines, bars = -(-len(parts) // 2), max(map(len, parts.values()))
    figure = Figure((11, 0.8 + (0.5 + 0.18 * bars) * lines), layout="constrained")
    figure.suptitle("Rows a second, shuffled, as torch tensors")
    for number, (title, results) in enumerate(parts.items(), 1):
        axes = figure.add_subplot(lines, 2, number)
        draw_panel(axes, title, results)
        axes.set_ylim(bars - 0.5, -0.5)
    keys = [Patch(color=color, label=text) for color, text in LEGEND.values()]
    figure.legend(handles=keys, loc="outside lower center", ncols=len(keys), frameon=False)
    figure.savefig(path, metadata={"Date": None})
