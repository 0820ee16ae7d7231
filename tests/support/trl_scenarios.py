"""What tests/integration/test_post_training.py runs in child processes, beside stock TRL."""

import json
import warnings
from pathlib import Path

import datasets
import peft
import pytest
import torch
import transformers
import trl

import batchwire
from batchwire.huggingface import DPOTrainer, SFTTrainer

OURS = {"sft": SFTTrainer, "dpo": DPOTrainer}
STOCK = {"sft": trl.SFTTrainer, "dpo": trl.DPOTrainer}
CONFIGS = {"sft": trl.SFTConfig, "dpo": trl.DPOConfig}


def trainer_of(kind, model, data, folder="out", *, stock=False, lora=False, given=(), **options):
    usual = {"learning_rate": 1e-3, "logging_steps": 1, "max_steps": 3, "save_strategy": "no"}
    usual |= {"use_cpu": True, "bf16": False, "report_to": [], "disable_tqdm": True}
    usual |= {"train_sampling_strategy": "sequential", "per_device_train_batch_size": 4}
    usual |= {"per_device_eval_batch_size": 4}
    return (STOCK if stock else OURS)[kind](
        str(model),
        args=CONFIGS[kind](str(folder), **usual | options),
        train_dataset=data,
        peft_config=peft.LoraConfig(r=2, task_type="CAUSAL_LM") if lora else None,
        **dict(given),
    )


def loader_of(address, name, batch_size=4, **options):
    return batchwire.Loader(batchwire.Dataset(address, name), batch_size, device="cpu", **options)


def logged(trainer, key="loss"):
    return [line[key] for line in trainer.state.log_history if key in line]


def losses(trainer):
    """Those of training, and then that of evaluation if there is one."""
    trainer.train()
    assert len(set(logged(trainer))) == 3
    return logged(trainer) + ([trainer.evaluate()["eval_loss"]] if trainer.eval_dataset else [])


def rows_in(folder, name):
    lines = Path(folder, f"{name}.jsonl").read_text().splitlines()
    return datasets.Dataset.from_list(list(map(json.loads, lines)))


def beside_stock(address, folder, model, kind, name, **options):
    """Stock TRL reads the same file, and tokenizes it itself."""
    rows = rows_in(folder, name)
    own = {"assistant_only_loss": True} if name == "chats" else {}
    own |= {"given": {"eval_dataset": rows}}
    stock = trainer_of(kind, model, rows, stock=True, **options, **own)
    given = {"eval_dataset": loader_of(address, name)}
    ours = trainer_of(kind, model, loader_of(address, name), given=given, **options)
    assert losses(ours) == pytest.approx(losses(stock), rel=1e-5)
    assert logged(ours, "num_tokens") == logged(stock, "num_tokens")
    if name == "completions":
        assert ours.evaluate(rows)["eval_loss"] == pytest.approx(logged(stock, "eval_loss")[0])
    if name == "chats":
        stops = [each.model.generation_config.eos_token_id for each in (ours, stock)]
        assert stops[0] == stops[1]


def layouts(address, model):
    """Packing and flattening change no loss, and every token counts if there are no labels."""
    padded = losses(trainer_of("sft", model, loader_of(address, "chats")))
    flat = loader_of(address, "chats", collate_fn=batchwire.Tensors(flatten=True))
    skipping = {"dataset_kwargs": {"skip_prepare_dataset": True}, "given": {"eval_dataset": flat}}
    assert losses(trainer_of("sft", model, flat, **skipping))[:3] == pytest.approx(padded, rel=1e-5)

    def evaluated(loader):
        return trainer_of("sft", model, loader).evaluate(loader)["eval_loss"]

    packed, whole = (evaluated(loader_of(address, name, 99)) for name in ("packed", "chats"))
    assert packed == pytest.approx(whole, rel=1e-5)
    unlabelled = batchwire.Loader(batchwire.Dataset(address, "chats", columns=["input_ids"]), 99)
    rows = [{"input_ids": ids[real].tolist()} for ids, real in _tokens(unlabelled.batch_at(0))]
    rows = datasets.Dataset.from_list(rows)
    stock = trainer_of("sft", model, rows, per_device_eval_batch_size=99)
    assert evaluated(unlabelled) == pytest.approx(stock.evaluate(rows)["eval_loss"], rel=1e-5)


def _tokens(batch):
    return zip(batch["input_ids"], batch["input_ids_mask"], strict=True)


def pairs_count_alike(address, model):
    """One update of all pairs, in batches of any sizes on any ranks. Gives its weights and loss."""
    loader = loader_of(address, "pairs", None, max_tokens=800)
    reference = transformers.AutoModelForCausalLM.from_pretrained(model)
    torch.nn.init.zeros_(reference.lm_head.weight)
    options = {"optim": "sgd", "max_steps": 1, "max_grad_norm": 0, "learning_rate": 0.1}
    whole = loader_of(address, "pairs", 24 // transformers.TrainingArguments("out").world_size)
    assert len({len(batch["chosen_labels"]) for batch in loader}) > 1
    results = []
    for each in loader, whole:
        given = {"ref_model": reference, "eval_dataset": each}
        steps = {"gradient_accumulation_steps": len(each)}
        (trainer := trainer_of("dpo", model, each, given=given, **options, **steps)).train()
        weights = torch.cat([tensor.flatten() for tensor in trainer.model.parameters()]).tolist()
        results.append([trainer.evaluate()["eval_loss"], *weights])
    assert results[0] == pytest.approx(results[1], abs=1e-5)


def resumable(address, model, kind, folder, lora):
    world_size = transformers.TrainingArguments(str(folder)).world_size
    loader = loader_of(
        address, {"sft": "chats", "dpo": "pairs"}[kind], 4 // world_size, shuffle=True
    )
    options = {"max_steps": -1, "num_train_epochs": 2, "gradient_accumulation_steps": 2}
    options |= {"save_strategy": "steps", "save_steps": 2, "optim": "sgd", "learning_rate": 0.1}
    trainer = trainer_of(kind, model, loader, folder, lora=lora, **options)
    trainer.train(resume_from_checkpoint=any(Path(folder).glob("*/trainer_state.json")))
    return trainer.model


def with_positions(rows):
    return batchwire.Tensors()(rows) | {"position_ids": torch.zeros(1)}


def short_last_step(address, model):
    """Seven pairs end with a step of three, which two ranks share unevenly."""
    world_size = transformers.TrainingArguments("out").world_size
    rows = batchwire.Dataset(address, "pairs", filters=[("number", "<", 7)])
    loader = batchwire.Loader(rows, 4 // world_size, device="cpu")
    (trainer := trainer_of("dpo", model, loader, optim="sgd", learning_rate=0.1)).train()
    return trainer.model


def refusals(address, model):
    chats, pairs = loader_of(address, "chats"), loader_of(address, "pairs")
    for kind, loader, options in [
        ("sft", chats, {"packing": True}),
        ("sft", chats, {"eval_packing": True}),
        ("sft", chats, {"padding_free": True}),
        ("sft", chats, {"pad_to_multiple_of": 8}),
        ("sft", chats, {"shuffle_dataset": True}),
        ("sft", chats, {"dataset_text_field": "words"}),
        ("sft", chats, {"chat_template_path": "t.jinja"}),
        ("sft", chats, {"eos_token": "<|im_end|>"}),
        ("sft", chats, {"assistant_only_loss": True}),
        ("sft", chats, {"completion_only_loss": False}),
        ("sft", chats, {"max_length": 20}),
        ("sft", loader_of(address, "packed"), {"max_length": 200}),
        ("sft", chats, {"auto_find_batch_size": True}),
        ("sft", chats, {"given": {"formatting_func": str}}),
        ("sft", chats, {"given": {"data_collator": transformers.default_data_collator}}),
        ("dpo", pairs, {"precompute_ref_log_probs": True}),
        ("dpo", pairs, {"truncation_mode": "keep_end"}),
        ("dpo", pairs, {"max_length": 20}),
    ]:
        [name] = options.get("given", options)
        with pytest.raises(batchwire.BatchwireError, match=f"^{name}"):
            trainer_of(kind, model, loader, **options).train()
    flat = loader_of(address, "pairs", collate_fn=batchwire.Tensors(flatten=["rejected_input_ids"]))
    for kind, loader, message in [
        ("sft", pairs, "needs 'input_ids', and the batch has"),
        ("dpo", chats, "needs 'chosen_input_ids'.*`columns`"),
        ("dpo", flat, "as a padded tensor"),
        ("dpo", loader_of(address, "pairs", collate_fn=with_positions), "not see 'position_ids'"),
        ("sft", chats.dataset, "takes a Loader"),
    ]:
        with pytest.raises(batchwire.BatchwireError, match=message):
            trainer_of(kind, model, loader).train()
    longest = max(
        pairs.dataset[list(range(24))][f"{s}_labels"].shape[1] for s in ("chosen", "rejected")
    )
    with warnings.catch_warnings(action="error", category=UserWarning):
        trainer_of("dpo", model, pairs, max_length=longest)
    with pytest.warns(UserWarning, match="max_length=1024 .* whole"):
        trainer_of("sft", model, loader_of(address, "long", 1), max_steps=1).train()


def other_vocabularies(address, model):
    own, foreign = (loader_of(address, name) for name in ("completions", "foreign"))
    mixed = batchwire.Loader(batchwire.Mixture([(own.dataset, 1), (foreign.dataset, 1)]), 4)
    for kind, loader, given in [
        ("sft", foreign, {}),
        ("sft", mixed, {}),
        ("sft", loader_of(address, "foreign packed"), {}),
        ("sft", own, {"eval_dataset": foreign}),
        ("dpo", loader_of(address, "foreign pairs"), {}),
        ("dpo", loader_of(address, "pairs"), {"eval_dataset": loader_of(address, "foreign pairs")}),
    ]:
        with pytest.raises(batchwire.BatchwireError, match=r"'foreign.*`tokenize.tokenizer`"):
            trainer_of(kind, model, loader, given=given)
    extended = transformers.AutoTokenizer.from_pretrained(model)
    extended.add_tokens(["<new>"])
    trainer_of("sft", model, own, given={"processing_class": extended})
