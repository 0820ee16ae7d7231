import pyarrow as pa


def with_seeds(batch, seeds):
    return batch.append_column("seed", pa.array(seeds))
