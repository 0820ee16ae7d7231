"""Train on scikit-learn's handwritten digits, streamed from a server in another process.

The data is the UCI set "Optical Recognition of Handwritten Digits", by E. Alpaydin and C. Kaynak.
"""

import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import batchwire
import batchwire_service


def save(folder):
    x, x_test, y, y_test = train_test_split(*load_digits(return_X_y=True), random_state=0)
    paths = {"train": folder / "train.parquet", "test": folder / "test.parquet"}
    pq.write_table(pa.table({"pixels": list(x / 16), "label": y}), paths["train"])
    pq.write_table(pa.table({"pixels": list(x_test / 16), "label": y_test}), paths["test"])
    return paths


def train(address):
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    options = {"collate_fn": batchwire.Tensors(dtypes={"pixels": torch.float32}), "device": device}
    loader = batchwire.Loader(batchwire.Dataset(address, "train"), 32, shuffle=True, **options)
    held_out = batchwire.Loader(batchwire.Dataset(address, "test"), 256, **options)

    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 10))
    optimizer = torch.optim.Adam(model.to(device).parameters(), lr=0.01)
    for epoch in range(10):
        for batch in loader:
            loss = torch.nn.functional.cross_entropy(model(batch["pixels"]), batch["label"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        right = sum((model(b["pixels"]).argmax(1) == b["label"]).sum().item() for b in held_out)
        print(f"epoch {epoch}: held-out accuracy {right / len(held_out.dataset):.1%}")


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as folder,
        batchwire_service.local(save(Path(folder))) as server,
    ):
        train(server.address)
