"""The device path on real hardware. These use unittest, so that they need no test packages."""

import contextlib
import tempfile
import threading
import unittest
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.feather
import torch

import batchwire
import batchwire_service

ROWS, WIDTH, BATCH = 4096, 2**14, 64


def keep_busy(device):
    """Queue tens of milliseconds of work on the current stream, without waiting for it."""
    square = torch.ones(8192, 8192, device=device)
    for _ in range(2):
        square @ square


@unittest.skipUnless(torch.cuda.is_available(), "torch finds no CUDA device")
class CudaTest(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        values = np.random.default_rng(0).integers(1000, size=(ROWS, WIDTH), dtype=np.int32)
        cls.sums = torch.from_numpy(values.sum(axis=1, dtype=np.int64))
        stack = cls.enterClassContext(contextlib.ExitStack())
        path = Path(stack.enter_context(tempfile.TemporaryDirectory()), "data.arrow")
        table = pa.table({"x": pa.FixedSizeListArray.from_arrays(values.ravel(), WIDTH)})
        pyarrow.feather.write_feather(table, path, compression="uncompressed")
        server = stack.enter_context(batchwire_service.local(path))
        cls.dataset = batchwire.Dataset(server.address, row_ids=True)

    def loader(self, **options):
        return batchwire.Loader(self.dataset, BATCH, shuffle=True, world_size=1, **options)

    def assert_checksums(self, loader, device="cuda:0", steps=ROWS // BATCH):
        """Each batch is read behind a queue of other work, after the host has let go of it."""
        found = []
        for batch in loader:
            self.assertEqual(batch["x"].device, torch.device(device))
            keep_busy(device)
            found.append(torch.stack([batch["row_id"], batch["x"].sum(dim=1)]))
            del batch
            if len(found) == steps:
                break
        row_ids, sums = torch.cat(found, dim=1).cpu()
        self.assertEqual(len(row_ids.unique()), steps * BATCH)
        self.assertTrue(torch.equal(sums, self.sums[row_ids]))

    def test_checksums_under_a_busy_compute_stream(self):
        for options in ({}, {"pin_memory": False}, {"non_blocking": False}):
            with self.subTest(**options):
                self.assert_checksums(self.loader(**options))

    def test_checksums_on_the_trainers_own_stream(self):
        with torch.cuda.stream(torch.cuda.Stream()):
            self.assert_checksums(self.loader())

    def test_short_lived_tensors_and_breaks(self):
        tensors = batchwire.Tensors()
        loader = self.loader(collate_fn=lambda b: {k: v.clone() for k, v in tensors(b).items()})
        for steps in (1, 2, 7, 20):
            self.assert_checksums(loader, steps=steps)

    def test_batches_for_the_host_can_be_pinned(self):
        batch = self.loader(device="cpu", pin_memory=True).batch_at(0)
        self.assertTrue(batch["x"].is_pinned())
        self.assertEqual(batch["x"].untyped_storage().nbytes(), batch["x"].nbytes)

    def test_pinned_memory_levels_off(self):
        loader, pinned = self.loader(prefetch_bytes=2**25), []
        for _ in range(6):
            self.assert_checksums(loader)
            pinned.append(batchwire.memory_stats("cuda")["pinned_bytes"])
        if pinned[0] is None:
            self.skipTest("this torch does not report pinned memory")
        self.assertLessEqual(pinned[-1] - pinned[0], 2 * BATCH * WIDTH * 4)

    def test_the_device_holds_few_batches(self):
        before, most = torch.cuda.memory_allocated(), 0
        for _ in self.loader():
            most = max(most, torch.cuda.memory_allocated() - before)
        self.assertLess(most, 3.5 * BATCH * WIDTH * 4)

    def test_memory_stats(self):
        held = torch.ones(2**20, device="cuda")
        stats = batchwire.memory_stats()
        self.assertGreaterEqual(stats["allocated_bytes"], held.nbytes)
        self.assertGreaterEqual(stats["total_bytes"], stats["reserved_bytes"])

    def test_a_real_out_of_memory_error_is_retried(self):
        gibibytes = torch.cuda.get_device_properties(0).total_memory // 2**30
        search = batchwire.find_executable_batch_size(
            lambda size: len(torch.empty(size, 2**30, dtype=torch.uint8, device="cuda")),
            2 * gibibytes,
        )
        self.assertLessEqual(search(), gibibytes)
        torch.cuda.empty_cache()

    @unittest.skipUnless(torch.cuda.device_count() > 1, "torch finds only one CUDA device")
    def test_a_device_that_is_not_the_default(self):
        self.assert_checksums(self.loader(device="cuda:1"), "cuda:1")
        with torch.cuda.device(1):
            self.assert_checksums(self.loader(device="cuda"), "cuda:1")
        found = []

        def iterate():
            torch.cuda.set_device(1)
            found.append(self.loader().batch_at(0)["x"].device)

        thread = threading.Thread(target=iterate)
        thread.start()
        thread.join()
        self.assertEqual(found, [torch.device("cuda:1")])
