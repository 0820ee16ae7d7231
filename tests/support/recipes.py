"""Serves and runs the recipes of docs/recipes.md as they stand, and records their training."""

import contextlib
import os
import pickle
import re
import runpy
import sys
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch

import batchwire
from support.forking import ForkServer
from support.processes import ROOT
from support.servers import FREE_PORTS, free_port, serve

SECTIONS = dict(
    re.findall(r"^## (.*?)\n(.*?)(?=^## |\Z)", (ROOT / "docs/recipes.md").read_text(), re.M | re.S)
)
# On one thread, since torch's wait for each other while other tests have the cores.
ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
    "PYTHONPATH": str(ROOT / "tests"),
}
# What the programs import, so that it is imported only once.
PYTHON = ForkServer(
    "support.recipes",
    "batchwire._trainers.post_training",
    "torch._dynamo",
    "torch.distributed.checkpoint.state_dict",
    "transformers.models.llama.modeling_llama",
    "transformers.models.wav2vec2.modeling_wav2vec2",
    "transformers.models.yolos.modeling_yolos",
    env=ENVIRONMENT,
)


@dataclass
class Training:
    """What one rank trained on, step by step, and what it printed."""

    batches: list = field(default_factory=list)
    epochs: list = field(default_factory=list)
    losses: list = field(default_factory=list)
    output: str = ""

    def loss_fell_to(self):
        """The mean loss of the last fifth of the steps, as a share of that of the first fifth."""
        fifth = max(1, len(self.losses) // 5)
        return np.mean(self.losses[-fifth:]) / np.mean(self.losses[:fifth])


class Recipe:
    """The blocks under one heading, each saved in `folder` under the name in its first line.

    `hub` gives a local folder for each name on the Hub.
    """

    def __init__(self, title, folder, hub=None):
        self.folder = folder
        self.files = dict(re.findall(r"^```\w+\n# (\S+)\n(.*?)^```", SECTIONS[title], re.M | re.S))
        for name, text in self.files.items():
            for remote, local in (hub or {}).items():
                text = self.files[name] = text.replace(remote, str(local))
            (folder / name).write_text(text)

    @contextlib.contextmanager
    def served(self):
        with serve(self.folder, *FREE_PORTS) as server:
            program = self.files["train.py"].replace("127.0.0.1:50051", server.address)
            (self.folder / "train.py").write_text(program)
            yield server

    def train(self, stop_at=None):
        """Runs train.py, and ends it on the spot if it asks for more than `stop_at` batches."""
        return self.train_on_ranks(1, stop_at)[0]

    def train_on_ranks(self, ranks, stop_at=None):
        """As `train`, with the variables of torchrun if there are several ranks."""
        job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        job |= {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks)}
        logs, processes = [self.folder / f".rank-{rank}" for rank in range(ranks)], []
        try:
            for rank, log in enumerate(logs):
                log.write_text("")
                env = job | {"RANK": str(rank), "LOCAL_RANK": str(rank)} if ranks > 1 else {}
                code = f"from support.recipes import record; record('{log}.pickle', {stop_at})"
                options = {"env": env, "cwd": self.folder, "stdout": log, "stderr": log}
                processes.append(PYTHON.start("-c", code, **options))
            for process, log in zip(processes, logs, strict=True):
                assert process.wait(150) == 0, log.read_text()
        finally:
            for process in processes:
                process.kill()
                process.wait()
        trainings = [pickle.loads(log.with_suffix(".pickle").read_bytes()) for log in logs]
        for training, log in zip(trainings, logs, strict=True):
            training.output = log.read_text()
        return trainings


def record(path, stop_at):
    """Runs train.py in this process, which it ends. A loader that shuffles is one for training."""
    training, iterate, backward = Training(), batchwire.Loader.__iter__, torch.Tensor.backward

    def end():
        Path(path).write_bytes(pickle.dumps(training))
        if torch.distributed.is_initialized():
            torch.distributed.destroy_process_group()
        # Taking the frameworks' modules apart would take longer than the run.
        sys.stdout.flush()
        os._exit(0)

    def recorded_iterate(loader):
        shuffles = loader.state_dict()["selection"]["shuffle"]
        for batch in iterate(loader):
            if shuffles:
                if len(training.batches) == stop_at:
                    end()
                training.batches.append(batch)
                training.epochs.append(loader.epoch)
            yield batch

    def recorded_backward(loss, **options):
        training.losses.append(loss.item())
        backward(loss, **options)

    batchwire.Loader.__iter__, torch.Tensor.backward = recorded_iterate, recorded_backward
    torch.manual_seed(0)
    np.random.seed(0)
    runpy.run_path("train.py", run_name="__main__")
    end()
