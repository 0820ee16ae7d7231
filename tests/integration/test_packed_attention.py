"""The documents of a batch stay apart in real models, by themselves and under the Trainer."""

import copy
import warnings
from itertools import pairwise
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from transformers import modeling_flash_attention_utils as flash
from transformers.integrations.flash_attention import flash_attention_forward
from transformers.masking_utils import flash_attention_mask

from batchwire import BatchwireError, Dataset, Loader, Tensors
from batchwire.huggingface import Trainer
from support.rows import save
from support.servers import serve_all

END, FLASH = 1, "simulated_flash"
DOCUMENTS = [[2 + (n * 7 + at * at) % 29 for at in range(2 + n * 5 % 9)] for n in range(11)]
ENDED = [[*each, END] for each in DOCUMENTS]
SIZES = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.3}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("attention")
    plain = save(folder / "plain.parquet", {"input_ids": DOCUMENTS})
    datasets = {
        "ragged": save(folder / "ragged.parquet", {"input_ids": ENDED, "labels": ENDED}),
        "packed": {"path": plain, "pack": {"length": 16, "whole": True, "end_token": END}},
    }
    with serve_all(folder, datasets) as server:
        yield {name: Dataset(server.address, name) for name in datasets}


def dense_kernel(q, k, v, **_):
    q, k, v = (each.transpose(1, 2) for each in (q, k, v))
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2)


def varlen_kernel(q, k, v, cu_seqlens_q, **_):
    spans = pairwise(cu_seqlens_q.tolist())
    return torch.cat([dense_kernel(q[None, a:b], k[None, a:b], v[None, a:b])[0] for a, b in spans])


@pytest.fixture(autouse=True)
def simulated_flash(monkeypatch):
    """transformers' own FlashAttention path, with kernels that run on a CPU."""
    kernels = (dense_kernel, varlen_kernel, None, None, None), (dict, dict)
    monkeypatch.setattr(flash, "lazy_import_flash_attention", lambda *_, **__: kernels)
    transformers.AttentionInterface.register(FLASH, flash_attention_forward)
    transformers.AttentionMaskInterface.register(FLASH, flash_attention_mask)


def make_model(attention="sdpa", kind="llama", **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.config._attn_implementation = attention
    return model.eval()


@pytest.fixture
def make_trainer(tmp_path):
    def make(model, loader=None, kind=Trainer, **options):
        options |= {"optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0, "max_steps": 1}
        options |= {"use_cpu": True, "report_to": [], "save_strategy": "no", "disable_tqdm": True}
        return kind(
            model, transformers.TrainingArguments(tmp_path, **options), train_dataset=loader
        )

    return make


def with_keys(**makers):
    def collate(record_batch):
        batch = Tensors()(record_batch)
        return batch | {key: make(batch) for key, make in makers.items()}

    return collate


def largest_error(batch, logits):
    """Against each document alone. Padding is left out."""
    tokens, logits = batch["input_ids"].flatten(), torch.as_tensor(logits).flatten(0, 1)
    starts = (batch["position_ids"].flatten() == 0).nonzero().flatten().tolist()
    spans = [slice(a, b) for a, b in pairwise([*starts, len(tokens)]) if b - a > 1]
    assert sorted(tokens[span].tolist() for span in spans) == sorted(ENDED)
    model = make_model()
    with torch.no_grad():
        return max((model(tokens[None, s]).logits[0] - logits[s]).abs().max() for s in spans)


def logits_of(attention, batch, **arguments):
    # Compiling flex attention would take longer than all these tests.
    uncompiled = mock.patch("torch.compile", lambda function, **_: function)
    with torch.no_grad(), uncompiled, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "_compile flag on create_block_mask")
        warnings.filterwarnings("ignore", "flex_attention called without torch.compile")
        return make_model(attention)(**batch, **arguments).logits


@pytest.mark.parametrize("attention", ["sdpa", "eager", "flex_attention", FLASH])
@pytest.mark.parametrize("name", ["packed", "ragged"])
def test_each_document_has_the_logits_that_it_has_alone(served, name, attention):
    batch = Loader(served[name], 99, collate_fn=Tensors(flatten=True)).batch_at(0)
    assert batch["input_ids"].shape == (1, sum(map(len, ENDED)))
    assert largest_error(batch, logits_of(attention, batch, use_cache=False)) < 1e-4


@pytest.mark.parametrize(
    ("attention", "flatten", "use_cache", "masked", "apart"),
    [
        ("sdpa", False, False, False, True),
        ("sdpa", False, True, False, False),
        ("sdpa", True, True, False, False),
        ("sdpa", False, False, True, False),
        (FLASH, False, False, False, False),
        (FLASH, True, True, False, True),
    ],
)
def test_the_hazards_are_as_the_manual_says(served, attention, flatten, use_cache, masked, apart):
    batch = Loader(served["packed"], 99, collate_fn=Tensors(flatten=flatten)).batch_at(0)
    mask = torch.ones_like(batch["input_ids"]) if masked else None
    error = largest_error(
        batch, logits_of(attention, batch, use_cache=use_cache, attention_mask=mask)
    )
    assert error < 1e-4 if apart else error > 0.1


COLLATES = {
    "packed": ("packed", Tensors()),
    "flattened": ("packed", Tensors(flatten=True)),
    "flattened rows": ("ragged", Tensors(flatten=True)),
    "a mask of ones": ("packed", with_keys(attention_mask=lambda b: b["input_ids"] >= 0)),
    "a padding mask": ("packed", with_keys(attention_mask=lambda b: b["input_ids"] != END)),
    "tokens as labels": ("packed", with_keys(labels=lambda b: b["input_ids"])),
    "tokens as labels, with a mask": (
        "packed",
        with_keys(labels=lambda b: b["input_ids"], attention_mask=lambda b: b["input_ids"] != END),
    ),
    "asking for a cache": ("packed", with_keys(use_cache=lambda _: True)),
    "padded": ("ragged", None),
}


@pytest.fixture(scope="module")
def after_one_step():
    """The weights after a step on the mean loss of all tokens, with each document alone."""
    model = make_model()
    rows = [torch.tensor([each]) for each in ENDED]
    total = sum(model(row, labels=row).loss * (row.numel() - 1) for row in rows)
    (total / sum(row.numel() - 1 for row in rows)).backward()
    return [weight - weight.grad for weight in model.parameters()]


@pytest.mark.parametrize(
    ("attention", "case"),
    [("sdpa", case) for case in COLLATES]
    + [(FLASH, case) for case in COLLATES if "padded" not in case],
)
def test_training_equals_that_on_each_document_alone(
    served, make_trainer, after_one_step, attention, case
):
    name, collate = COLLATES[case]
    model, loader = make_model(attention), Loader(served[name], 4, collate_fn=collate)
    assert len(loader) > 1
    make_trainer(model, loader, gradient_accumulation_steps=len(loader), use_cache=True).train()
    torch.testing.assert_close(list(model.parameters()), after_one_step, atol=1e-4, rtol=0)
    assert model.config.use_cache


@pytest.mark.parametrize("attention", ["sdpa", "eager", FLASH])
def test_predictions_for_packed_rows_are_those_of_each_document(served, make_trainer, attention):
    trainer = make_trainer(make_model(attention), use_cache=True)
    predicted = trainer.predict(Loader(served["packed"], 4)).predictions
    assert largest_error(Loader(served["packed"], 99).batch_at(0), predicted) < 1e-4


def test_padding_on_the_left_is_not_attended_to(served, make_trainer):
    model = make_model()
    loader = Loader(served["ragged"], 99, collate_fn=Tensors(pad_side="left"))
    first = make_trainer(model).predict(loader).predictions[0, -len(ENDED[0]) :]
    np.testing.assert_allclose(first, model(torch.tensor(ENDED[:1])).logits[0].detach(), atol=1e-4)


@pytest.mark.parametrize("name", ["packed", "ragged"])
def test_evaluation_weighs_a_flattened_batch_by_its_rows(served, make_trainer, name):
    trainer = make_trainer(make_model())
    assert len(served[name]) % 4
    rows, flat = (
        trainer.predict(Loader(served[name], 4, collate_fn=Tensors(flatten=on)))
        for on in (False, True)
    )
    assert flat.metrics["test_loss"] == pytest.approx(rows.metrics["test_loss"], rel=1e-5)
    assert len(flat.predictions) == len(flat.label_ids) == -(-len(served[name]) // 4)
    learned = [
        labels[labels != -100].tolist() for labels in (flat.label_ids, rows.label_ids[:, 1:])
    ]
    assert learned[0] == learned[1]


@pytest.mark.parametrize("flatten", [False, True])
def test_a_model_that_ignores_positions_is_refused(served, make_trainer, flatten):
    loader = Loader(served["packed"], 4, collate_fn=Tensors(flatten=flatten))
    trainer = make_trainer(make_model("eager", "bloom"), loader)
    for call in trainer.train, lambda: trainer.evaluate(loader), lambda: trainer.predict(loader):
        with pytest.raises(BatchwireError, match=r"BloomForCausalLM .* attend to the one before"):
            call()
    # Positions that never restart, among the real tokens, are no packing.
    counting = with_keys(
        position_ids=lambda b: b["labels_mask"].cumsum(1).sub(1) * b["labels_mask"]
    )
    assert trainer.evaluate(Loader(served["ragged"], 4, collate_fn=counting))["eval_loss"] > 0


def test_a_kernel_that_finds_documents_in_one_row_only_needs_flatten(served, make_trainer):
    def without_bounds(*arguments, cu_seq_lens_q=None, **options):
        return flash_attention_forward(*arguments, **options)

    transformers.AttentionInterface.register(FLASH, without_bounds)
    trainer = make_trainer(make_model(FLASH))
    with pytest.raises(BatchwireError, match=r"Tensors\(flatten=True\)"):
        trainer.evaluate(Loader(served["packed"], 4))
    loader = Loader(served["packed"], 99, collate_fn=Tensors(flatten=True))
    assert largest_error(loader.batch_at(0), trainer.predict(loader).predictions) < 1e-4


def test_a_mask_inside_a_document_is_refused(served, make_trainer):
    holed = with_keys(attention_mask=lambda batch: batch["position_ids"] != 1)
    with pytest.raises(BatchwireError, match="hides tokens inside a document"):
        make_trainer(make_model()).evaluate(Loader(served["packed"], 4, collate_fn=holed))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_experts_and_dropout_are_not_taken_for_a_leak(served, make_trainer, dtype):
    model = make_model("sdpa", "mixtral", attention_dropout=0.5).to(dtype)
    before = copy.deepcopy(model.lm_head.weight)
    make_trainer(model, Loader(served["packed"], 4)).train()
    assert not torch.equal(model.lm_head.weight, before)


class Wrapper(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = make_model()

    def forward(self, input_ids, labels, position_ids, scale):
        return {
            "loss": scale * self.inner(input_ids, position_ids=position_ids, labels=labels).loss
        }


def test_a_model_that_cannot_be_checked_runs_with_a_warning(served, make_trainer):
    loader = Loader(served["packed"], 4, collate_fn=with_keys(scale=lambda _: 2))
    with pytest.warns(UserWarning, match="Cannot check that Wrapper"):
        doubled = make_trainer(Wrapper()).evaluate(loader)["eval_loss"]
    plain = make_trainer(make_model()).evaluate(Loader(served["packed"], 4))["eval_loss"]
    assert doubled == pytest.approx(2 * plain)


def test_a_subclass_still_gets_the_masks(served, make_trainer):
    seen = []

    class Own(Trainer):
        def compute_loss(self, model, inputs, **options):
            seen.extend(inputs)
            return super().compute_loss(model, inputs, **options)

    make_trainer(make_model(), Loader(served["ragged"], 4), Own).train()
    assert seen == ["input_ids", "input_ids_mask", "labels", "labels_mask"]


@pytest.mark.parametrize(
    ("name", "flatten", "is_refused"),
    [
        ("packed", False, True),
        ("ragged", True, True),
        ("ragged", ["input_ids"], True),
        ("ragged", False, False),
    ],
)
def test_data_parallel_is_refused_what_it_would_cut(
    served, make_trainer, name, flatten, is_refused
):
    loader = Loader(served[name], 4, collate_fn=Tensors(flatten=flatten))
    trainer = make_trainer(make_model(), loader)
    trainer.args._n_gpu = 2
    for batches in (trainer.get_train_dataloader(), trainer.get_test_dataloader(loader)):
        if is_refused:
            with pytest.raises(BatchwireError, match=r"DataParallel.*torchrun"):
                list(batches)
        else:
            assert len(list(batches)) == 3


class Constant(torch.nn.Linear):
    def forward(self, labels, **others):
        return {"loss": torch.tensor(3.0)}


def test_evaluation_under_data_parallel_keeps_the_loss(served, make_trainer):
    loader = Loader(served["ragged"], 4)
    trainer = make_trainer(Constant(1, 1), loader)
    trainer.args._n_gpu = 2
    assert trainer.evaluate(loader)["eval_loss"] == 3
