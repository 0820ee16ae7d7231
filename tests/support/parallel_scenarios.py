"""Jobs in which processes share a model. Only the children of `stacks.launch` import this."""

import shutil
import warnings
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import accelerate
import pytest
import torch
import torch.distributed as dist
import transformers
import with_fsdp
from accelerate import ParallelismConfig
from torch.distributed.device_mesh import init_device_mesh
from transformers.distributed import DistributedConfig
from with_huggingface import collate

import batchwire
from batchwire._core.ranks import group_size
from batchwire.huggingface import Trainer
from support.stacks import record, rows_of

SIZES = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.3}
# Nothing to save but the weights, which is all that transformers saves of a model that it sharded.
TRAINING = {"optim": "sgd", "learning_rate": 0.1, "lr_scheduler_type": "constant"}
TRAINING |= {"save_only_model": True, "save_steps": 3, "max_steps": 5, "logging_steps": 1}
TRAINING |= {"gradient_accumulation_steps": 2, "use_cpu": True, "report_to": "none"}


def as_if_on_gpus():
    """A new `Accelerator` takes a `parallelism_config` on every kind of device but the CPU."""
    return mock.patch.object(accelerate.Accelerator, "multi_device", new=True)


def make_loader(address, name, batch_size, **options):
    dataset = batchwire.Dataset(address, name, columns=["input_ids"])
    options |= {"shuffle": name == "train", "collate_fn": collate}
    return batchwire.Loader(dataset, batch_size, **options)


def make_trainer(folder, loader, sharding=None, **options):
    args = transformers.TrainingArguments(str(folder / "saved"), **TRAINING, **options)
    sharding = {"distributed_config": DistributedConfig(**sharding)} if sharding else {}
    model = transformers.LlamaForCausalLM.from_pretrained(folder / "model", **sharding)
    with as_if_on_gpus():
        return Trainer(model=model, args=args, train_dataset=loader)


def train(address, folder, batch_size, sharding=None, checkpoint=None):
    trainer = make_trainer(folder, make_loader(address, "train", batch_size), sharding)
    trainer.train(resume_from_checkpoint=checkpoint)
    predicted = trainer.predict(make_loader(address, "test", 12))
    return {
        "losses": [line["loss"] for line in trainer.state.log_history if "loss" in line],
        "total_batch_size": trainer.get_total_train_batch_size(trainer.args),
        "labels": [row[row != -100].tolist() for row in predicted.label_ids],
        "test_loss": predicted.metrics["test_loss"],
    }


def alone(address, folder):
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES)).save_pretrained(
        folder / "model"
    )
    return train(address, folder, 24)


def on_four_ranks(address, folder):
    """Each scenario leaves a `Run` in the working folder, under its name."""
    dist.init_process_group("gloo")
    shutil.rmtree(folder / "saved", ignore_errors=True)
    dist.barrier()

    def run(name, function, *arguments):
        record(Path(name), function, address, *arguments)
        dist.barrier()

    run("hsdp", fsdp, folder / "fsdp", {"replicate": 2, "shard": 2})
    if dist.get_rank() == 0:
        shutil.rmtree(folder / "fsdp/30")
        for name in "same", "fewer", "three":
            shutil.copytree(folder / "fsdp", folder / name)
    dist.barrier()
    run("hsdp resumed", fsdp, folder / "same", {"replicate": 2, "shard": 2})
    run("fsdp resumed in pairs", fsdp, folder / "fewer", {"shard": 2, "tp": 2})

    run("accelerate", plain_accelerate)
    run("tensor", train, folder, 12, {"tp_size": 2, "fsdp_size": 2})
    run("resumed without tensor", train, folder, 6, None, str(folder / "saved/checkpoint-3"))
    run("layouts", first_batches, folder)
    run("contradictions", contradictions, folder)


def fsdp(address, folder, sizes):
    if not dist.is_initialized():
        dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))
    data_parallel = mesh[tuple(name for name in sizes if name != "tp")]
    return with_fsdp.train(address, folder, data_parallel).flatten().tolist()


def plain_accelerate(address):
    made_before = make_loader(address, "train", 12)
    with as_if_on_gpus():
        accelerate.Accelerator(parallelism_config=ParallelismConfig(dp_shard_size=2, tp_size=2))
    whole = make_loader(address, "train", 24, world_size=1)
    return [rows_of(loader.batch_at(0)) for loader in (made_before, whole)]


def first_batches(address, folder):
    """These layouts cannot train on a CPU, or need DeepSpeed."""
    loader, found = make_loader(address, "train", 12), {}
    config = ParallelismConfig(dp_shard_size=2, cp_size=2)
    for name, trainer in {
        "context": lambda: make_trainer(folder, loader, parallelism_config=config),
        "pipeline": lambda: make_trainer(folder, loader, {"pp_size": 4}),
    }.items():
        trainer().get_train_dataloader()
        found[name] = rows_of(loader.batch_at(0))
    plugin = accelerate.DeepSpeedPlugin(
        hf_ds_config={"zero_optimization": {"stage": 1}, "tensor_parallel": {"autotp_size": 2}}
    )
    return found | {"autotp": group_size(SimpleNamespace(deepspeed_plugin=plugin))}


def contradictions(address, folder):
    def given(rank, world_size):
        return make_loader(address, "train", 12, rank=rank, world_size=world_size)

    rank = dist.get_rank()
    trainer = make_trainer(folder, given(rank, 4), {"tp_size": 2, "fsdp_size": 2})
    for call in trainer.train, lambda: trainer.evaluate(given(rank, 4)):
        with pytest.raises(batchwire.BatchwireError, match=f"rank is {rank // 2} of 2, since 2"):
            call()
    trainer.train_dataset = given(0, 1)
    with pytest.raises(batchwire.BatchwireError, match="Leave rank and world_size out"):
        trainer.train()
    trainer.train_dataset = given(rank // 2, 2)
    with warnings.catch_warnings(action="error"):
        trainer.get_train_dataloader()
        trainer.get_test_dataloader(given(0, 1))

    with pytest.warns(UserWarning, match="rows may be repeated or left out"):
        make_trainer(folder, given(0, 1)).get_train_dataloader()

    ulysses = ParallelismConfig(dp_shard_size=2, sp_size=2)
    trainer = make_trainer(folder, given(None, None), parallelism_config=ulysses)
    with pytest.raises(batchwire.BatchwireError, match="sp_size=2"):
        trainer.train()
