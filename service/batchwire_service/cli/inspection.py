"""`batchwire inspect`, which prints the columns and first rows of a path or a served dataset."""

import json
import logging
import re
import sys
from collections.abc import Iterator
from typing import Any, cast

import numpy as np
import pyarrow as pa
from rich.console import Console
from rich.table import Table

import batchwire
from batchwire._convert.memory import Allocator
from batchwire._data.dataset import served_names
from batchwire._data.parts import ShardView, open_part
from batchwire._data.remote import DatasetSource
from batchwire._data.source import source_of
from batchwire._net.security import Tls
from batchwire_proto import batchwire_pb2 as pb
from batchwire_proto import column_stats
from batchwire_proto.steps import Runs
from batchwire_service.api import preview
from batchwire_service.app import console
from batchwire_service.config import loading
from batchwire_service.core.budget import Budget
from batchwire_service.datasets.catalog import Catalog
from batchwire_service.ingest.discovery import Recognised
from batchwire_service.serving.producer import Producer
from batchwire_service.serving.reading import Reading
from batchwire_service.storage import sources

Report = dict[str, Any]

_MAX_CELL = 60


def run(
    source: str, rows: int, as_json: bool, cache_dir: str | None, tls: Tls, timeout: float
) -> None:
    if re.fullmatch(r"[^/\\]+:[0-9]+", source) and not sources.exists(source):
        logging.getLogger("batchwire").setLevel(logging.ERROR)
        reports = list(_from_servers(source.split(","), rows, tls, timeout))
    else:
        reports = list(_from_path(source, rows, cache_dir))
    if all("error" in report for report in reports):
        raise batchwire.BatchwireError("\n".join(report["error"] for report in reports))
    if as_json:
        print(json.dumps({"datasets": reports}, indent=2, allow_nan=False))
        return
    out = Console(markup=False, highlight=False, emoji=False)
    for report in reports:
        _print(report, out)


def _from_path(path: str, rows: int, cache_dir: str | None) -> Iterator[Report]:
    options = loading.server_settings({"cache_dir": cache_dir})
    name = loading.default_name(path)
    datasets = {name: loading.dataset_settings(name, {"path": path})}
    catalog = Catalog(datasets, options)
    try:
        with console.progress_bars() as watch:
            catalog.prepare_all(watch)
    except KeyboardInterrupt:
        catalog.stopping.set()
        raise
    for entry in catalog.entries.values():
        if entry.dataset is None:
            yield {"name": entry.name, "error": entry.error}
            continue
        view = catalog.view(pb.Selection(dataset=entry.name), 0)
        first = Runs(0, min(max(rows, 1), view.table.rows))
        # The memory limit is a server's, and must not keep a large row from being shown.
        with Producer(Reading.of_first_rows(view), Budget(sys.maxsize)).batches(first) as batches:
            head = pa.concat_batches(list(batches) or [_no_rows(view.schema)])
        report = _report(entry.name, view.table.rows, entry.dataset.fingerprint, head, rows)
        part = ShardView.alone(entry.part) if entry.part else None
        yield report | vars(entry.recognised) | _part(part)


def _from_servers(addresses: list[str], rows: int, tls: Tls, timeout: float) -> Iterator[Report]:
    for name in served_names(addresses, tls, timeout):
        try:
            dataset, part = open_part(addresses, name, tls, timeout)
        except batchwire.BatchwireError as error:
            yield {"name": name, "error": str(error)}
            continue
        loader = batchwire.Loader(
            dataset, max(rows, 1), rank=0, world_size=1, collate_fn=lambda b: b, device="cpu"
        )
        head = loader.batch_at(0) if len(dataset) else _no_rows(dataset.schema)
        report = _report(name, len(dataset), dataset.fingerprint, head, rows)
        description = cast(DatasetSource, source_of(dataset)).description
        yield report | _recognised(description) | _part(part)


def _part(part: ShardView | None) -> Report:
    return {"part": part._asdict()} if part else {}


def _recognised(description: pb.Description) -> Report:
    if not description.HasField("recognised"):
        return {}
    given = description.recognised
    lists = list(given.left_out), given.left_out_count, list(given.warnings)
    return vars(Recognised(given.layout, given.version or None, *lists))


def _no_rows(schema: pa.Schema) -> pa.RecordBatch:
    return pa.record_batch([pa.nulls(0, field.type) for field in schema], schema=schema)


def _report(name: str, total: int, fingerprint: str, head: pa.RecordBatch, rows: int) -> Report:
    return {
        "name": name,
        "rows": total,
        "fingerprint": fingerprint,
        "columns": [
            {"name": f.name, "type": str(f.type), "tensors": list(_tensors(head.select([f.name])))}
            for f in head.schema
        ],
        "classes": column_stats.classes(head.schema),
        "first_rows": preview.rows(head.slice(0, rows)),
    }


def _tensors(column: pa.RecordBatch) -> Iterator[Report]:
    """What `Tensors()` makes of a column. A ragged dimension is None."""
    conversion = batchwire.Arrays()._conversion(column.schema, column)
    # With no rows, a ragged dimension is 0. Only rows show what a list of objects holds.
    empty, filled = (
        conversion.by_key(conversion.decode(rows), 0, len(rows), Allocator(np.asarray))
        for rows in (column.slice(0, 0), column)
    )
    for path, value in empty.items():
        key = path if isinstance(path, str) else ".".join(path)
        if isinstance(value, np.ndarray):
            shape = [size or None for size in value.shape[1:]]
            yield {"key": key, "dtype": value.dtype.name, "shape": shape}
        else:
            kinds = [type(item).__name__ for item in filled[path] if item is not None]
            yield {"key": key, "dtype": f"list[{kinds[0]}]" if kinds else "list", "shape": None}


def _print(report: Report, out: Console) -> None:
    if "error" in report:
        out.print(report["error"])
        return
    out.print(f"{report['name']}: {report['rows']:,} rows, fingerprint {report['fingerprint']}")
    if "part" in report:
        part = ShardView(**report["part"])
        out.print(f"Read from {part}.")
        if part.shard is not None:
            out.print("The whole dataset may have other types, classes and row numbers.")
    if "layout" in report:
        version = f", version {report['version']}" if report["version"] else ""
        out.print(_escaped(f"Recognised as {report['layout']}{version}."))
    if count := report.get("left_out_count"):
        names = [*map(_clip, report["left_out"]), *["..."] * (count > len(report["left_out"]))]
        out.print(f"Left out {count:,} file(s): {', '.join(names)}")
    for warning in report.get("warnings", ()):
        out.print(f"Warning: {_escaped(warning)}")
    table = Table()
    for heading in ("Column", "Arrow type", "Becomes", "First rows"):
        table.add_column(heading, overflow="fold")
    for column in report["columns"]:
        becomes = [_describe(tensor, column["name"]) for tensor in column["tensors"]]
        if classes := report["classes"].get(column["name"]):
            becomes.append(f"{len(classes):,} classes")
        values = [
            json.dumps(row[column["name"]], ensure_ascii=False) for row in report["first_rows"]
        ]
        shown = ("\n" if sum(map(len, values)) > _MAX_CELL else ", ").join(map(_clip, values))
        table.add_row(_clip(column["name"]), _clip(column["type"]), "\n".join(becomes), shown)
    out.print(table)


def _describe(tensor: Report, column: str) -> str:
    text = ("" if tensor["key"] == column else f"{_clip(tensor['key'])}: ") + tensor["dtype"]
    if tensor["shape"] is None:
        return str(text)
    return f"{text} [{', '.join(['B', *(str(size or '*') for size in tensor['shape'])])}]"


def _clip(text: str) -> str:
    return _escaped(text if len(text) <= _MAX_CELL else text[: _MAX_CELL - 3] + "...")


def _escaped(text: str) -> str:
    """The text, made safe to print: it has no control character that a terminal would obey."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
