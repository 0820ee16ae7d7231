"""Real training stacks, killed and resumed.

The 241 training rows make 11 steps on two ranks, the last with a repeated row, and 21 on one.
"""

import json
import random
import runpy
import shutil
import sys
import tomllib

import pyarrow.parquet as pq
import pytest
import torch
import transformers

import batchwire
from support import corpus
from support.folders import lines
from support.forking import ForkServer
from support.processes import ROOT, succeed
from support.servers import free_port, serve_all
from support.stacks import ENVIRONMENT, EXAMPLES, PYTHON, Run, launch, rows_of, weights


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return runpy.run_path(EXAMPLES / "make_data.py")["save"](tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="module")
def address(files):
    with serve_all(files["train"].parent, files) as served:
        yield served.address


@pytest.fixture(scope="module", autouse=True)
def frameworks():
    yield
    PYTHON.close()


def epochs(address, column, global_batch, steps=None):
    """The global batches of three epochs, as one plain loader gives them."""
    dataset = batchwire.Dataset(address, "train", columns=[column])
    loader = batchwire.Loader(dataset, global_batch, shuffle=True, device="cpu")
    return [rows_of(batch) for _ in range(3) for batch in list(loader)[:steps]]


def kill_and_resume(folder, target, address, *, kill_at, **options):
    return (
        launch(folder / "unbroken", target, address, folder / "other", **options),
        launch(folder / "killed", target, address, folder / "saved", kill_at=kill_at, **options),
        launch(folder / "resumed", target, address, folder / "saved", **options),
    )


def check(unbroken, killed, resumed, expected, *, saved_at):
    assert unbroken.batches() == expected
    assert saved_at < len(killed.batches()) < len(expected)
    assert killed.batches()[:saved_at] + resumed.batches() == expected
    assert resumed.result == unbroken.result


def torchrun(ranks, *arguments):
    return PYTHON.run(
        *("-c", "from torch.distributed.run import main; main()", "--nproc-per-node", ranks),
        *("--run-path", "--start-method", "fork"),
        *("--rdzv-backend", "static", "--master-addr", "127.0.0.1", "--local-addr", "127.0.0.1"),
        *("--master-port", free_port(), ROOT / "tests/support/stacks.py", *arguments),
    )


@pytest.fixture(scope="module")
def killed_torchrun(address, tmp_path_factory):
    folder = tmp_path_factory.mktemp("torchrun")
    done = torchrun(2, address, folder, "unbroken", "killed")
    assert "SIGKILL" in done.stderr, done.stderr
    return folder


@pytest.mark.parametrize("ranks", [2, 1, 3])
def test_torchrun_resumes_on_any_number_of_ranks(address, killed_torchrun, tmp_path, ranks):
    shutil.copytree(killed_torchrun / "killed-checkpoints", tmp_path / "resumed-checkpoints")
    done = torchrun(ranks, address, tmp_path, "resumed")
    assert done.returncode == 0, done.stderr
    unbroken, killed = Run(killed_torchrun / "unbroken"), Run(killed_torchrun / "killed")
    resumed, expected = Run(tmp_path / "resumed"), epochs(address, "x", 24)
    assert len(resumed.results) == ranks
    if ranks == 2:
        check(unbroken, killed, resumed, expected, saved_at=15)
    else:
        assert resumed.batches() == expected[15:]
        assert resumed.result == pytest.approx(unbroken.result, abs=1e-5)


@pytest.mark.parametrize("ranks", [1, 2])
def test_accelerate_resumes_and_does_not_shard_again(address, tmp_path, ranks):
    runs = kill_and_resume(tmp_path, "with_accelerate.train", address, ranks=ranks, kill_at=30)
    check(*runs, epochs(address, "x", 12 * ranks), saved_at=28)
    assert "on 49 rows" in runs[-1].output


@pytest.mark.parametrize(("ranks", "limit"), [(1, None), (1, 6), (2, None)])
def test_lightning_resumes_and_does_not_shard_again(address, files, tmp_path, ranks, limit):
    options = {"ranks": ranks, "devices": ranks, "limit_train_batches": limit}
    runs = kill_and_resume(tmp_path, "with_lightning.train", address, kill_at=10, **options)
    check(*runs, epochs(address, "x", 12 * ranks, limit), saved_at=8)
    validated = [row for batch in runs[-1].batches("test") for row in batch]
    assert validated[-98:] == 2 * pq.read_table(files["test"])["x"].to_pylist()


@pytest.mark.parametrize("limit", [None, 6])
@pytest.mark.parametrize("moment", ["epoch end", "last batch", "validation end", "mid-epoch check"])
def test_lightning_resumes_from_every_kind_of_checkpoint(address, tmp_path, moment, limit):
    steps = limit or 21
    when, options, step = {
        "epoch end": ({"save_on_train_epoch_end": True}, {}, steps),
        "last batch": ({"every_n_train_steps": steps}, {}, steps),
        "validation end": ({"save_on_train_epoch_end": False}, {}, steps),
        "mid-epoch check": ({}, {"val_check_interval": 3}, steps + 3),
    }[moment]
    options["limit_train_batches"] = limit
    arguments = "support.stack_scenarios.lightning_saving", address, tmp_path / "saved", when
    unbroken = launch(tmp_path / "unbroken", *arguments, **options)
    checkpoint = tmp_path / "saved" / f"step={step}.ckpt"
    resumed = launch(tmp_path / "resumed", *arguments, checkpoint, **options)
    assert resumed.batches() == epochs(address, "x", 12, limit)[step:]
    assert resumed.result == unbroken.result


def test_lightning_validation_counts_no_repeated_row(address, tmp_path):
    target = "support.stack_scenarios.lightning_accuracy"
    logged, exact = launch(tmp_path / "run", target, address, tmp_path, ranks=2, devices=2).result
    assert logged == pytest.approx(exact)


@pytest.mark.parametrize(("ranks", "kill_at", "saved_at"), [(1, 31, 29), (2, 19, 17), (2, 13, 11)])
def test_huggingface_resumes_and_does_not_shard_again(address, tmp_path, ranks, kill_at, saved_at):
    target = "with_huggingface.train"
    runs = kill_and_resume(tmp_path, target, address, ranks=ranks, kill_at=kill_at)
    check(*runs, epochs(address, "input_ids", 12 * ranks), saved_at=saved_at)


@pytest.fixture(scope="module")
def saving_every_step(address, tmp_path_factory):
    """Six steps an epoch: five of four batches, and one of a single batch."""
    folder = tmp_path_factory.mktemp("huggingface")
    options = {"gradient_accumulation_steps": 4, "save_steps": 1}
    return launch(folder / "run", "support.stack_scenarios.huggingface", address, folder, **options)


@pytest.mark.parametrize(("step", "batches"), [(1, 4), (5, 20), (6, 21), (7, 25), (17, 62)])
def test_huggingface_resumes_around_an_epochs_end(
    address, saving_every_step, tmp_path, step, batches
):
    checkpoint = saving_every_step.folder.parent / f"checkpoint-{step}"
    resumed = launch(
        *(tmp_path / "run", "support.stack_scenarios.huggingface", address, tmp_path, checkpoint),
        gradient_accumulation_steps=4,
        restore_callback_states_from_checkpoint=step == 7,
    )
    assert resumed.batches() == epochs(address, "input_ids", 12)[batches:]
    assert resumed.result == saving_every_step.result


def test_huggingface_resumes_on_more_ranks(address, saving_every_step, tmp_path):
    checkpoint = saving_every_step.folder.parent / "checkpoint-8"
    target = "support.stack_scenarios.huggingface"
    resumed = launch(tmp_path / "run", target, address, tmp_path, checkpoint, ranks=2)
    assert resumed.batches() == epochs(address, "input_ids", 24)[15:]
    assert resumed.result["epochs"] == saving_every_step.result["epochs"]


@pytest.mark.parametrize(
    ("ranks", "batch_size", "world_size"),
    [(1, 12, None), (2, 12, None), (2, 10, None), (2, 5, 1)],
    ids=["one rank", "a repeated row", "an uneven step", "every rank reads all"],
)
def test_huggingface_evaluates_each_row_once(
    address, files, tmp_path, ranks, batch_size, world_size
):
    arguments = (
        "support.stack_scenarios.huggingface_evaluation",
        address,
        tmp_path,
        batch_size,
        world_size,
    )
    result = launch(tmp_path / "run", *arguments, ranks=ranks).result
    assert result["labels"] == pq.read_table(files["test"])["input_ids"].to_pylist()
    assert result["rows"] == [49, 49, 49]
    assert result["loss"] == pytest.approx(result["expected_loss"], rel=1e-6)


def test_huggingface_evaluation_does_not_move_the_training_loader(address, tmp_path):
    plain = launch(tmp_path / "plain", "with_huggingface.train", address, tmp_path / "a")
    target = "support.stack_scenarios.huggingface_evaluating_its_training_loader"
    assert launch(tmp_path / "run", target, address, tmp_path / "b").result == plain.result


def test_huggingface_weights_the_losses_of_max_tokens_by_their_labels(address, tmp_path):
    target = "support.stack_scenarios.huggingface_under_max_tokens"
    found, expected = launch(tmp_path / "run", target, address, tmp_path, ranks=2).result
    assert found == pytest.approx(expected, abs=2e-4)


def test_lightning_takes_every_step_of_unequal_epochs_or_is_stopped(address, tmp_path):
    target = "support.stack_scenarios.lightning_under_max_tokens"
    steps, taken = launch(tmp_path / "run", target, address).result
    assert steps[0] < max(steps[:-1])
    assert taken == sum(steps)


def test_huggingface_refuses_what_it_cannot_honour(address, tmp_path):
    launch(tmp_path / "run", "support.stack_scenarios.huggingface_misuse", address, tmp_path)


WORDS = [*corpus.WORDS, "user", "assistant"]
TEMPLATE = (
    "{% for turn in messages %}{{ turn.role }} {{ turn.content }} {{ eos_token }} {% endfor %}"
    "{% if add_generation_prompt %}assistant {% endif %}"
)


def conversation(chance):
    """The assistant only ever says w7."""
    turns = []
    for _ in range(chance.randint(1, 2)):
        question = " ".join(chance.choices(corpus.WORDS[10:], k=chance.randint(1, 8)))
        answer = " ".join(["w7"] * chance.randint(1, 3))
        turns += [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    return {"messages": turns}


@pytest.fixture
def chat_model(tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=len(WORDS), num_hidden_layers=1, **sizes)
    (made := transformers.LlamaForCausalLM(config)).save_pretrained(folder := tmp_path / "model")
    corpus.tokenizer(folder / "tokenizer.json", WORDS)
    described = {"eos_token": WORDS[corpus.END], "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(described))
    return folder, made


def test_the_chat_example_resumes_on_other_ranks_with_the_same_batches(tmp_path, chat_model):
    """With its own settings, but a tiny model."""
    (folder, untrained), chance = chat_model, random.Random(0)
    (tmp_path / "chats.jsonl").write_text(lines(*(conversation(chance) for _ in range(150))))
    datasets = tomllib.loads((ROOT / "examples/chat/batchwire.toml").read_text())["datasets"]
    datasets["chats"]["tokenize"]["tokenizer"], datasets["chats"]["pack"]["length"] = folder, 32
    with serve_all(tmp_path, datasets) as server:
        loader = batchwire.Loader(batchwire.Dataset(server.address), 12, shuffle=True, device="cpu")
        batches = [*loader, *loader]
        call = "finetune.train", server.address, folder
        unbroken = launch(tmp_path / "unbroken", *call, tmp_path / "other")
        killed = launch(tmp_path / "killed", *call, tmp_path / "saved", ranks=2, kill_at=7)
        resumed = launch(tmp_path / "resumed", *call, tmp_path / "saved", ranks=3)
    assert {WORDS[i] for b in batches for i in b["labels"].unique()[1:]} == {"w7", "<|endoftext|>"}
    expected = list(map(rows_of, batches))
    assert killed.batches()[:5] + resumed.batches() == unbroken.batches() == expected
    assert len(expected) > 10
    assert resumed.result == pytest.approx(unbroken.result, abs=2e-5)
    assert resumed.result != pytest.approx(weights(untrained), abs=5e-4)


@pytest.fixture(scope="module")
def with_torch():
    """Has imported what every version of transformers needs."""
    modules = "batchwire", "pytest", "torch._dynamo", "torch.distributed.tensor"
    python = ForkServer(*modules, env=ENVIRONMENT)
    yield python
    python.close()


@pytest.mark.parametrize("version", ["4.57", "5.22"])
def test_older_transformers_resume_an_epoch_that_ends_in_a_short_accumulation(
    address, with_torch, tmp_path, version
):
    packages = ROOT / ".venv/older_transformers" / version
    if not (packages / "installed").exists():
        pytest.skip(f"transformers {version} is not installed. `make pytest` does that.")
    with_torch.succeed("-m", "support.older_transformers", packages, address, tmp_path)
    found, (unbroken, *resumed) = json.loads((tmp_path / "result.json").read_text())
    assert found.startswith(f"{version}.")
    assert unbroken[0] == 12
    assert resumed == [unbroken] * 3


@pytest.fixture(scope="module")
def parallel(address, tmp_path_factory):
    """The runs of `parallel_scenarios`, by name."""
    folder = tmp_path_factory.mktemp("parallel")
    launch(folder / "alone", "support.parallel_scenarios.alone", address, folder)
    launch(folder / "four", "support.parallel_scenarios.on_four_ranks", address, folder, ranks=4)
    fsdp = "support.parallel_scenarios.fsdp", address, folder / "three", {"shard": 3}
    launch(folder / "fsdp resumed on three", *fsdp, ranks=3)
    folders = [*folder.iterdir(), *(folder / "four").iterdir()]
    return {each.name: Run(each) for each in folders}


def batches_of_pairs(run):
    """The global batches of four processes, of which 0 and 1 must read alike, as must 2 and 3."""
    steps = run.lines("train")
    assert [(a, c) for a, _, c, _ in steps] == [(b, d) for _, b, _, d in steps]
    return [a + c for a, _, c, _ in steps]


def test_huggingface_trains_under_tensor_parallelism_as_it_does_alone(address, parallel):
    alone, shared = parallel["alone"].result, parallel["tensor"].result
    assert batches_of_pairs(parallel["tensor"]) == epochs(address, "input_ids", 24)[:10]
    assert shared["losses"] == pytest.approx(alone["losses"], rel=1e-4)
    assert shared["total_batch_size"] == 48


def test_huggingface_evaluates_each_row_once_under_tensor_parallelism(files, parallel):
    alone, shared = parallel["alone"].result, parallel["tensor"].result
    assert shared["labels"] == pq.read_table(files["test"])["input_ids"].to_pylist()
    assert shared["test_loss"] == pytest.approx(alone["test_loss"], rel=1e-4)


def test_huggingface_resumes_at_another_layout(address, parallel):
    resumed = parallel["resumed without tensor"]
    assert resumed.batches() == epochs(address, "input_ids", 24)[6:10]
    assert resumed.result["losses"] == pytest.approx(parallel["alone"].result["losses"], rel=1e-4)


def test_processes_that_share_a_sequence_or_a_pipeline_share_its_rows(address, parallel):
    first = epochs(address, "input_ids", 24)[0]
    for rank, found in enumerate(parallel["layouts"].results):
        half = first[:12] if rank < 2 else first[12:]
        assert found == {"context": half, "pipeline": first[:12], "autotp": 2}


def test_huggingface_checks_a_rank_that_was_given_and_refuses_ulysses(parallel):
    assert len(parallel["contradictions"].results) == 4


def test_a_loader_follows_accelerates_parallelism_config(address, parallel):
    first = epochs(address, "input_ids", 24)[0]
    assert parallel["accelerate"].results == (
        *[[first[:12], first]] * 2,
        *[[first[12:], first]] * 2,
    )


def test_fsdp_resumes_from_a_distributed_checkpoint_on_any_mesh(address, parallel):
    unbroken, expected = parallel["hsdp"], epochs(address, "x", 24)
    assert unbroken.batches() == expected
    same, pairs, three = (
        parallel[name]
        for name in ("hsdp resumed", "fsdp resumed in pairs", "fsdp resumed on three")
    )
    assert same.batches() == batches_of_pairs(pairs) == three.batches() == expected[15:]
    assert same.result == unbroken.result
    for run in pairs, three:
        assert run.result == pytest.approx(unbroken.result, abs=1e-5)


WITHOUT_FRAMEWORKS = """
import sys, batchwire
print({"accelerate", "lightning", "transformers", "batchwire.huggingface"} & set(sys.modules))
sys.modules["transformers"] = None
try:
    import batchwire.huggingface
except batchwire.BatchwireError as error:
    print(error)
"""


def test_no_framework_is_needed_and_a_missing_one_names_its_install_command():
    imported, error = succeed(sys.executable, "-c", WITHOUT_FRAMEWORKS).splitlines()
    assert imported == "set()"
    assert "pip install 'transformers[torch]'" in error


WITHOUT_TRL = """
import sys, batchwire
from batchwire.huggingface import *
print("trl" in sys.modules)
sys.modules["trl"] = None
try:
    from batchwire.huggingface import DPOTrainer
except batchwire.BatchwireError as error:
    print(error)
"""


def test_trl_is_imported_only_for_its_trainers():
    imported, error = PYTHON.succeed("-c", WITHOUT_TRL).splitlines()
    assert imported == "False"
    assert "pip install trl" in error
