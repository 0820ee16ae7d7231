"""The device path on real hardware. These use unittest, so that they need no test packages."""

import contextlib
import functools
import subprocess
import sys
import tempfile
import threading
import time
import unittest
import warnings
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.feather
import torch

import batchwire
import batchwire_service

ROWS, WIDTH, BATCH = 4096, 2**14, 64
# The tests queue this much work some 800 times, and a batch is copied in far less.
BUSY_SECONDS, SIDE = 0.025, 2048


def as_images(batch):
    """uint8 images in `channels_last`, as a decoder would give them."""
    pixels = batchwire.Tensors()(batch)["x"].to(torch.uint8)
    return {"image": pixels.view(-1, 64, 64, 4).permute(0, 3, 1, 2)}


def multiply(device, times):
    square = torch.ones(SIDE, SIDE, device=device)
    for _ in range(times):
        square @ square


@functools.cache
def products_to_keep_busy(device):
    """How many products take this device BUSY_SECONDS. The first round warms it up."""
    times = 16
    for _ in range(2):
        began = time.perf_counter()
        multiply(device, times)
        torch.cuda.synchronize(device)
    return max(1, round(BUSY_SECONDS * times / (time.perf_counter() - began)))


def keep_busy(device):
    """Queue work on the current stream, without waiting for it."""
    multiply(device, products_to_keep_busy(device))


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
        cls.address = stack.enter_context(batchwire_service.local(path)).address
        cls.dataset = batchwire.Dataset(cls.address, row_ids=True)

    def loader(self, **options):
        return batchwire.Loader(self.dataset, BATCH, shuffle=True, world_size=1, **options)

    def scenario(self, name):
        script = Path(__file__).with_name("scenarios.py")
        command = sys.executable, script, name, self.address
        return subprocess.run(command, capture_output=True, text=True, timeout=60)

    def assert_scenario(self, name):
        done = self.scenario(name)
        self.assertEqual(done.returncode, 0, done.stdout + done.stderr)

    def assert_checksums(self, loader, device="cuda:0", steps=ROWS // BATCH):
        """Each batch is read behind a queue of other work, after the host has let go of it."""
        found = []
        products_to_keep_busy(device)  # It synchronises, so it must come before the loop.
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

    def test_pinning_keeps_the_values_and_strides_of_any_type(self):
        images = torch.rand(8, 16, 16, 3).mul(100).permute(0, 3, 1, 2)
        dtypes = torch.bool, torch.uint8, torch.bfloat16, torch.float32, torch.complex128
        made = [images.to(dtype) for dtype in dtypes]
        made += [part for whole in made for part in (whole[:, :, ::2], whole[0, 0].T, whole[:0])]
        made += [images[:1].expand(5, -1, -1, -1), images[0, 0, 0, 0]]
        for device in ("cpu", "cuda"):
            batch = self.loader(collate_fn=lambda _: made, device=device, pin_memory=True).batch_at(
                0
            )
            for number, (found, source) in enumerate(zip(batch, made, strict=True)):
                with self.subTest(device=device, number=number):
                    self.assertTrue(torch.equal(found.cpu(), source))
                    if source.numel():
                        self.assertTrue(found.is_pinned() if device == "cpu" else found.is_cuda)
                        self.assertEqual(found.stride(), source.to(copy=True).stride())

    def test_channels_last_survives_the_transfer_and_normalize(self):
        pixels = self.loader(collate_fn=as_images, device="cpu").batch_at(0)["image"]
        expected = (pixels - torch.tensor([2.0, 4, 6, 8]).view(4, 1, 1)) / 2
        options = {"collate_fn": as_images, "normalize": {"image": ([2, 4, 6, 8], 2)}}
        for pin_memory in (True, False):
            with self.subTest(pin_memory=pin_memory):
                image = self.loader(pin_memory=pin_memory, **options).batch_at(0)["image"]
                self.assertTrue(image.is_cuda)
                self.assertTrue(image.is_contiguous(memory_format=torch.channels_last))
                torch.testing.assert_close(image.cpu(), expected)

    def test_normalize_warns_of_unscaled_floats_and_soon_stops_synchronising(self):
        def loader(divisor):
            def collate(batch):
                return {"image": batchwire.Tensors()(batch)["image"] / divisor}

            return batchwire.Loader(dataset, 4, collate_fn=collate, normalize={"image": (0.5, 0.5)})

        with batchwire_service.local({"image": np.full((64, 3, 8, 8), 200, np.uint8)}) as server:
            dataset = batchwire.Dataset(server.address)
            with warnings.catch_warnings(record=True, action="always") as warned:
                self.assertEqual(len(list(loader(1))), 16)
                scaled = loader(255)
                self.assertEqual(len(list(scaled)), 16)
            self.assertEqual(sum("divide it by 255" in str(each.message) for each in warned), 1)
            self.addCleanup(torch.cuda.set_sync_debug_mode, "default")
            with warnings.catch_warnings(action="ignore"):  # Torch calls this mode a prototype.
                torch.cuda.set_sync_debug_mode("error")
            self.assertEqual(len(list(scaled)), 16)

    def test_pinning_starts_no_threads(self):
        self.assert_scenario("count_threads")

    def test_graphs_can_be_captured_while_the_loader_pins(self):
        self.assert_scenario("capture")
        control = self.scenario("capture_without_exemption")
        if control.returncode == 0:
            self.skipTest("it passed, but so it does with this torch if the thread is not exempt")
        self.assertRegex(control.stderr, "stream is capturing|error during capture")

    @unittest.skipUnless(torch.cuda.device_count() > 1, "torch finds only one CUDA device")
    def test_gpu_1_is_used_without_a_context_on_gpu_0(self):
        self.assert_scenario("use_gpu_1")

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
