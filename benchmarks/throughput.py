"""Shuffled epochs through batchwire, beside a DataLoader over tensors in RAM and raw TCP."""

import argparse
import multiprocessing
import socket
import statistics
import time

import numpy as np
import pyarrow as pa
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, TensorDataset

import batchwire
import batchwire_service
from workloads import CACHE, WORKLOADS

TARGETS = {"small": 4, "tabular": 100, "tokens": 0.7, "ragged": 1.5, "pixels": 0.35}
# A DataLoader needs minutes for an epoch of the tabular workload, at a steady rate.
MOST_SECONDS = 3


def in_ram(column):
    array = column.combine_chunks()
    if isinstance(array, pa.FixedShapeTensorArray):
        return torch.from_numpy(array.to_numpy_ndarray().copy())
    if pa.types.is_fixed_size_list(array.type):
        return torch.from_numpy(array.flatten().to_numpy().copy()).view(len(array), -1)
    if pa.types.is_list(array.type):
        values = torch.from_numpy(array.flatten().to_numpy().copy())
        return list(values.split(np.diff(array.offsets).tolist()))
    return torch.from_numpy(array.to_numpy().copy())


def pad(rows):
    ids = pad_sequence(rows, batch_first=True)
    lengths = torch.tensor([row.shape[0] for row in rows])
    return ids, torch.arange(ids.shape[1]) < lengths[:, None]


def dataloader(workload, table):
    columns = [in_ram(column) for column in table.columns]
    if isinstance(columns[0], list):
        return DataLoader(columns[0], workload.batch_size, shuffle=True, collate_fn=pad)
    return DataLoader(TensorDataset(*columns), workload.batch_size, shuffle=True)


def rows_per_second(loader, key):
    rows, began = 0, time.perf_counter()
    for batch in loader:
        rows += batch[key].shape[0]
        if time.perf_counter() - began > MOST_SECONDS:
            break
    return rows / (time.perf_counter() - began)


def send(port, size):
    block = memoryview(bytearray(np.random.default_rng(0).bytes(size)))
    with socket.create_connection(("127.0.0.1", port)) as peer:
        while peer.recv(1):
            for start in range(0, size, 2**20):
                peer.sendall(block[start : start + 2**20])


class RawTcp:
    """Another process sends as many bytes from RAM, which land in one reused buffer."""

    def __init__(self, size):
        self.size = size
        with socket.create_server(("127.0.0.1", 0)) as listener:
            arguments = listener.getsockname()[1], size
            multiprocessing.get_context("spawn").Process(target=send, args=arguments).start()
            self.peer = listener.accept()[0]

    def seconds(self):
        buffer, left, began = bytearray(2**20), self.size, time.perf_counter()
        self.peer.send(b"!")
        while left:
            left -= self.peer.recv_into(buffer)
        return time.perf_counter() - began


def measure(workload, rounds):
    table = workload.table()
    local, tcp = dataloader(workload, table), RawTcp(table.nbytes)
    with batchwire_service.local(workload.parquet(), cache_dir=CACHE) as server, tcp.peer:
        dataset = batchwire.Dataset(server.address)
        remote = batchwire.Loader(dataset, workload.batch_size, shuffle=True, device="cpu")
        contenders = {
            "batchwire": lambda: rows_per_second(remote, table.column_names[0]),
            "DataLoader": lambda: rows_per_second(local, 0),
            "raw TCP": lambda: workload.rows / tcp.seconds(),
        }
        rates = [{name: run() for name, run in contenders.items()} for _ in range(rounds)]
    return {name: statistics.median(rate[name] for rate in rates) for name in contenders}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    print("| Workload | batchwire | DataLoader | raw TCP | Ratio | Target |\n" + "|---" * 6 + "|")
    for name in arguments.workloads:
        rates = measure(WORKLOADS[name], arguments.rounds)
        reference = "raw TCP" if name == "pixels" else "DataLoader"
        cells = " | ".join(f"{rate:,.0f}" for rate in rates.values())
        ratio = rates["batchwire"] / rates[reference]
        print(f"| {name} | {cells} | {ratio:.2f}x {reference} | {TARGETS[name]}x |", flush=True)


if __name__ == "__main__":
    main()
