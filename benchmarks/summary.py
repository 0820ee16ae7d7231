"""The tables that `compare.py` prints, as Markdown."""

from statistics import median

from contenders import Kind, transport_name

RATE, CPU = "rows_per_second", "trainer_cpu_s_per_gb"


def label(name, result):
    return name + " (same host)" * (result["kind"] == Kind.SAME_HOST)


def described(settings):
    return [
        value if key == "form" else f"{value} {key}" for key, value in settings.items() if value
    ]


def show_table(headings, rows):
    lines = [f"| {' | '.join(cells)} |" for cells in (headings, *rows)]
    print("", lines[0], "|---" * len(headings) + "|", *lines[1:], sep="\n", flush=True)


def show_workload(workload, results):
    rows = []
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
        rows.append(speed + ([""] * len(costs) if name == "raw TCP" else costs))
    headings = ["Rows/s", "Spread", "Trainer CPU, s/GB", "Trainer, MiB", "Server, MiB"]
    show_table([workload, *headings, "Cold, s", "Warm, s"], rows)


def ratio(result, other, measure=RATE):
    """The median of the rounds' ratios, or nothing if the other did not run."""
    if other is None:
        return ""
    return f"{median(a / b for a, b in zip(result[measure], other[measure], strict=True)):.2f}x"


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
    rows = [row for each in workloads.items() for row in ratio_rows(*each)]
    against = ["Against gRPC", "Raw TCP", "`datasets`", "The fastest peer"]
    if rows:
        show_table(["Workload", "Transport", *against, "Trainer CPU, against gRPC"], rows)
