import random

import numpy as np
import pyarrow as pa


def with_seeds(batch, seeds, augment):
    batch = batch.append_column("seed", pa.array(seeds))
    return batch.append_column("augmented", pa.array([augment] * len(batch), pa.bool_()))


def with_noise(row, augment):
    return {**row, "noise": random.getrandbits(31), "augmented": augment}


class Noise:
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return self.rows

    def __getitem__(self, index):
        return {"id": index, "noise": random.getrandbits(31), "more": np.random.randint(2**31)}
