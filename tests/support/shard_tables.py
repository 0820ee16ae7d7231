"""Shards in this process, with no network, and comparing their rows with one server's."""

import contextlib
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from batchwire_proto import batchwire_pb2 as pb
from batchwire_proto import manifests, nesting
from batchwire_service.config.loading import dataset_settings
from batchwire_service.config.server import Settings
from batchwire_service.datasets.catalog import Catalog


class Served(NamedTuple):
    """One split. `tables` has each shard's part of it."""

    schema: pa.Schema
    fingerprint: str
    tables: list

    @property
    def rows(self):
        return [row for table in self.tables for row in rows_of(table)]

    def lengths(self, name):
        stored = (table.stored for table in self.tables)
        return [n for own in stored for n in own.lengths(name, np.arange(own.rows)).tolist()]


def rows_of(table):
    arrays = table.project(table.schema.names).take(np.arange(table.rows))
    assert [array.type for array in arrays] == table.schema.types
    batch = pa.record_batch(arrays, schema=table.schema)
    batch.validate(full=True)
    return batch.to_pylist()


class Fleets:
    """Prepares one path as one server or as shards, and joins those as a client would."""

    def __init__(self, cache):
        self._cache = cache

    def catalog(self, path, shard=None, **settings):
        given = {"d": dataset_settings("d", {"path": str(path), **settings})}
        catalog = Catalog(given, Settings(cache_dir=self._cache, shard=shard, memory_limit=2**30))
        catalog.prepare_all(lambda _: None)
        return catalog

    def served(self, path, count=None, **settings):
        """Each split, by its served name. Raises what a client would be told."""
        shards = [f"{i}/{count}" for i in range(count)] if count else [None]
        with contextlib.ExitStack() as stack:
            catalogs = [
                stack.enter_context(contextlib.closing(self.catalog(path, shard, **settings)))
                for shard in shards
            ]
            return {name: _joined(catalogs, name) for name in catalogs[0].entries}

    def alike(self, path, counts=(1, 2, 3), **settings):
        """Asserts that any of these numbers of shards serve what one server does. Gives that."""
        whole = self.served(path, **settings)
        for count in counts:
            fleet = self.served(path, count, **settings)
            assert list(fleet) == list(whole)
            for name, one in whole.items():
                assert_same(fleet[name], one)
                assert fleet[name].fingerprint == one.fingerprint
        return whole


def assert_same(shards, one):
    assert [(f, f.metadata) for f in shards.schema] == [(f, f.metadata) for f in one.schema]
    # As text, which tells -0.0 from 0.0.
    assert repr(shards.rows) == repr(one.rows)
    for field in one.schema:
        kind = nesting.plain_type(field.type)
        is_ragged = nesting.is_list(kind) and not pa.types.is_fixed_size_list(kind)
        if is_ragged or nesting.is_text(kind) or nesting.is_bytes(kind):
            assert shards.lengths(field.name) == one.lengths(field.name)


def _joined(catalogs, name):
    entries = [catalog.ready(name) for catalog in catalogs]
    datasets = [entry.dataset for entry in entries]
    if entries[0].part:
        asked = pb.Selection(shard={"revise": True})
        packed = manifests.pack(each.part.manifest for each in entries)
        while packed != asked.shard.manifests:
            asked.shard.manifests = packed
            packed = manifests.pack(each.snapshot(asked, 60).shard.manifest for each in entries)
        asked.shard.revise = False
        datasets = [entry.snapshot(asked, 60).dataset for entry in entries]
    tables, first = [dataset.table for dataset in datasets], 0
    for table in tables:
        assert table.schema.equals(tables[0].schema, check_metadata=True)
        assert table.fingerprint == tables[0].fingerprint
        # Row ids, splits and seeds all follow from this.
        assert table.stored.first_row == first
        first += table.stored.rows
    return Served(tables[0].schema, tables[0].fingerprint.digest(), tables)
