"""A plain Arrow Flight server. One call streams an epoch, with a `take` from RAM for each batch."""

import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import flight


def shuffled(rows, batch_size, epoch, worker, workers):
    order = np.random.default_rng(epoch).permutation(rows)
    return (order[at : at + batch_size] for at in range(0, rows, batch_size)[worker::workers])


class Server(flight.FlightServerBase):
    def __init__(self, path):
        super().__init__("grpc://127.0.0.1:0")
        (self._table,) = pq.read_table(path).combine_chunks().to_batches()
        pa.default_memory_pool().release_unused()

    def do_get(self, _, ticket):
        order = shuffled(*map(int, ticket.ticket.split()))
        return flight.GeneratorStream(self._table.schema, map(self._table.take, order))


if __name__ == "__main__":
    server = Server(sys.argv[1])
    print(server.port, flush=True)
    server.serve()
