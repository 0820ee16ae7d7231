"""The chart of `compare.py`: a panel for each workload, with the spread of the rounds."""

from contenders import REFERENCES

OURS, PEER, REFERENCE = "#0b6bcb", "#6b7785", "#cfd6dd"


def short(rate):
    for unit, size in (("M", 1e6), ("k", 1e3)):
        if rate >= size:
            return f"{rate / size:.3g}{unit}"
    return f"{rate:.0f}"


def draw(report, path):
    import matplotlib
    from matplotlib.figure import Figure

    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9})
    workloads = report["workloads"]
    lines = -(-len(workloads) // 3)
    figure = Figure((10, 0.4 + 2.1 * lines), layout="constrained")
    figure.suptitle(
        "Rows a second, shuffled, as torch tensors. Pale bars are references, not loaders."
    )
    for number, (workload, results) in enumerate(workloads.items(), 1):
        axes = figure.add_subplot(lines, 3, number)
        rates = {name: result["rows_per_second"] for name, result in results.items()}
        # A reference may be many times any loader, so its bar is allowed to run off the panel.
        edge = 1.5 * max(rate["most"] for name, rate in rates.items() if name not in REFERENCES)
        for name, rate in rates.items():
            color = REFERENCE if name in REFERENCES else OURS if name == "batchwire" else PEER
            axes.barh(name, rate["median"], 0.7, color=color)
            axes.plot([rate["least"], rate["most"]], [name] * 2, color="black", linewidth=0.7)
            inside = rate["most"] > 0.85 * edge
            label = short(rate["median"]) + " →" * (rate["median"] > edge)
            at = 0.02 * edge + (0 if inside else rate["most"])
            axes.text(at, name, label, va="center")
        axes.set(xlim=(0, edge), xticks=[])
        axes.set_title(workload, loc="left", fontweight="bold")
        axes.invert_yaxis()
        axes.tick_params(left=False)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None})
