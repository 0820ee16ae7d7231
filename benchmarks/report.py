"""The tables and the chart of `compare`."""

from statistics import median

from contenders import EXACT, Kind, transport_name
from harness import heading, median_ratio, row

RATE, CPU = "rows_per_second", "trainer_cpu_s_per_gb"
LEGEND = {
    Kind.REMOTE: ("#0b6bcb", "batchwire, over the network"),
    Kind.SAME_HOST: ("#e08a1e", "batchwire, same host only"),
    Kind.PEER: ("#8994a1", "Peers"),
    Kind.REFERENCE: ("#d9dee4", "References, not loaders"),
}


def label(name, result):
    return name + " (same host)" * (result["kind"] == Kind.SAME_HOST)


def described(settings):
    return [
        value if key == "form" else f"{value} {key}" for key, value in settings.items() if value
    ]


def show_workload(workload, results):
    headings = "Rows/s", "Spread", "Trainer CPU, s/GB", "Trainer, MiB", "Server, MiB"
    heading(workload, *headings, "Cold, s", "Warm, s")
    for name, result in results.items():
        rates = result[RATE]
        speed = [
            ", ".join([label(name, result), *described(result["settings"])]),
            f"{median(rates):,.0f}",
            f"±{(max(rates) - min(rates)) / 2 / median(rates):.0%}",
            f"{median(result[CPU]):.2f}",
        ]
        costs = [
            f"{result['trainer_mib']:,.0f}",
            f"{result['server_mib']:,.0f}" if result["server_mib"] else "",
            f"{result['cold_seconds']:.1f}",
            f"{result['warm_seconds']:.1f}",
        ]
        # Raw TCP loads nothing, so its memory and its start say nothing.
        row(*speed, *([""] * len(costs) if name == "raw TCP" else costs))


def ratio(result, other, measure=RATE):
    """The median of the rounds' ratios, or nothing if the other did not run."""
    if other is None:
        return ""
    return f"{median_ratio(result[measure], other[measure]):.2f}x"


def ratio_rows(workload, results):
    peers = [name for name, result in results.items() if result["kind"] == Kind.PEER]
    fastest = max(peers, key=lambda name: median(results[name][RATE]), default=None)
    for name, result in results.items():
        if result["kind"] in (Kind.REMOTE, Kind.SAME_HOST):
            grpc = results.get(transport_name("gRPC", result["cached_pixels"]))
            yield [
                workload + ", not decoding as the peers do" * result["cached_pixels"],
                label(name.removeprefix("batchwire, "), result),
                ratio(result, grpc),
                ratio(result, results.get("raw TCP")),
                ratio(result, results.get("datasets")),
                f"{ratio(result, results[fastest])} {fastest}" if fastest else "",
                ratio(result, grpc, CPU),
            ]


def show_ratios(workloads):
    """Cached pixels are set against gRPC with cached pixels."""
    against = "Against gRPC", "Raw TCP", "`datasets`", "The fastest peer"
    heading("Workload", "Transport", *against, "Trainer CPU, against gRPC")
    for workload, results in workloads.items():
        for cells in ratio_rows(workload, results):
            row(*cells)
    if results := workloads.get("jpeg"):
        others = [name for name in ("DataLoader", EXACT, "DALI") if name in results]
        heading("jpeg", *others)
        for name, result in results.items():
            if result["kind"] in (Kind.REMOTE, Kind.SAME_HOST):
                row(name, *(ratio(result, results[other]) for other in others))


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
        rates, bar = result["rows_per_second"], label(name.removesuffix(", cached pixels"), result)
        middle = median(rates)
        axes.barh(bar, middle, 0.7, color=LEGEND[result["kind"]][0])
        axes.plot([min(rates), max(rates)], [bar] * 2, color="black", linewidth=0.7)
        at = 0.02 * edge + (0 if max(rates) > 0.85 * edge else max(rates))
        axes.text(at, bar, short(middle) + " →" * (middle > edge), va="center")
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
