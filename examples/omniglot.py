"""Train on a folder of images that the server decodes and augments.

    python examples/omniglot.py images_background_small1/

The data is Omniglot, by Lake, Salakhutdinov and Tenenbaum. It has 136 classes of 20 images.
"""

import sys

import torch
from torch import nn

import batchwire
import batchwire_service

IMAGE = {"mode": "L", "random_resized_crop": 28, "scale": [0.7, 1.0]}


def block(inputs, outputs):
    layers = nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU()
    return nn.Sequential(*layers, nn.MaxPool2d(2))


def train(address, epochs):
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    options = {"normalize": {"image": (0.92, 0.27)}, "device": device}
    training = batchwire.Dataset(address, split=(0.0, 0.9), augment=True)
    loader = batchwire.Loader(training, 64, shuffle=True, **options)
    held_out = batchwire.Loader(batchwire.Dataset(address, split=(0.9, 1.0)), 256, **options)

    head = nn.Linear(64 * 3 * 3, len(training.classes["label"]))
    model = nn.Sequential(block(1, 16), block(16, 32), block(32, 64), nn.Flatten(), head)
    optimizer = torch.optim.Adam(model.to(device).parameters(), lr=0.002)
    for epoch in range(epochs):
        model.train()
        for batch in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(batch["image"]), batch["label"]).backward()
            optimizer.step()
        model.eval()
        right = sum((model(b["image"]).argmax(1) == b["label"]).sum().item() for b in held_out)
        print(f"epoch {epoch}: held-out accuracy {right / len(held_out.dataset):.1%}")


if __name__ == "__main__":
    with batchwire_service.local(sys.argv[1], image=IMAGE) as server:
        train(server.address, epochs=6)
