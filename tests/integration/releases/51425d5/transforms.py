import pyarrow as pa


def with_seeds(batch, seeds, augment):
    batch = batch.append_column("seed", pa.array(seeds))
    return batch.append_column("augmented", pa.array([augment] * len(batch), pa.bool_()))
