"""Train on a CSV file as it is, with `encode` for its text and `stack` for its numbers.

    python examples/penguins.py penguins.csv

The data is Palmer Penguins, by Kristen Gorman and Palmer Station LTER.
"""

import sys

import torch

import batchwire
import batchwire_service

FEATURES = ["bill_length_mm", "bill_depth_mm", "flipper_length_mm", "body_mass_g"]


def train(address):
    torch.manual_seed(0)
    dataset = batchwire.Dataset(address, columns=[*FEATURES, "species"], row_ids=True)
    tensors = batchwire.Tensors(stack={"x": FEATURES}, dtypes={"x": torch.float32})
    loader = batchwire.Loader(dataset, 32, shuffle=True, collate_fn=tensors, device="cpu")
    classes = dataset.classes["species"]
    print(f"{len(dataset)} penguins of the species {', '.join(classes)}")

    model = torch.nn.Sequential(torch.nn.BatchNorm1d(4), torch.nn.Linear(4, len(classes)))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
    for epoch in range(10):
        hits = []
        for batch in loader:
            # The file's NA values arrive as NaN, and as False in the mask.
            measured, held_out = batch["x_mask"].all(dim=1), batch["row_id"] % 4 == 0
            learn, test = measured & ~held_out, measured & held_out
            scores = model.train()(batch["x"][learn])
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(scores, batch["species"][learn]).backward()
            optimizer.step()
            hits += (model.eval()(batch["x"][test]).argmax(1) == batch["species"][test]).tolist()
        print(f"epoch {epoch}: held-out accuracy {sum(hits) / len(hits):.1%}")


if __name__ == "__main__":
    with batchwire_service.local(sys.argv[1], encode=["species"]) as server:
        train(server.address)
