"""`tokenize.chat` on preference pairs: their forms, what is learned, and how they are batched."""

import json
import random

import pyarrow as pa
import pytest

from batchwire import BatchwireError, Dataset, Loader, Mixture, Tensors
from support import chat
from support.chat import CHATML, turns, unmarked
from support.rows import contents, save
from support.servers import get, serve_all

SIDES = "chosen", "rejected"
COLUMNS = [f"{side}_{key}" for side in SIDES for key in ("input_ids", "labels")]
ASKED, YES, NO = turns("hi"), turns("hi", "yes"), turns("hi", "no")
HEAD = "<|im_start|>user\nhi<|im_end|>\n<|im_start|>assistant\n"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return chat.save_tokenizer(tmp_path_factory.mktemp("model"), chat_template=unmarked(CHATML))


@pytest.fixture
def table_of(tmp_path, prepared, model):
    def table_of(rows, as_parquet=False, max_length=None, **settings):
        if as_parquet:
            path = save(tmp_path / "t.parquet", pa.Table.from_pylist(rows))
        else:
            path = chat.save_rows(tmp_path / "t.jsonl", rows)
        tokenize = {"tokenizer": str(model), "chat": True, "max_length": max_length}
        return prepared(path, tokenize=tokenize, **settings)

    return table_of


@pytest.fixture
def shown(table_of, model):
    def shown(*given, **settings):
        table = table_of(*given, **settings)
        return list(zip(*(chat.shown(table, model, f"{side}_") for side in SIDES), strict=True))

    return shown


def sharegpt(messages):
    names = {"user": "human", "assistant": "gpt"}
    return [{"from": names[each["role"]], "value": each["content"]} for each in messages]


@pytest.mark.parametrize("as_parquet", [False, True])
@pytest.mark.parametrize(
    "row",
    [
        {"prompt": ASKED, "chosen": YES[1:], "rejected": NO[1:]},
        {"prompt": sharegpt(ASKED), "chosen": sharegpt(YES)[1], "rejected": sharegpt(NO)[1]},
        {"chosen": YES, "rejected": NO},
        {"chosen": json.dumps(YES), "rejected": json.dumps(NO), "prompt": None},
        {"prompt": ASKED, "chosen": YES, "rejected": NO},
        {"prompt": "hi", "chosen": YES, "rejected": NO},
    ],
)
def test_every_form_of_messages_gives_the_same_pair(shown, row, as_parquet):
    expected = f"{HEAD}«yes<|im_end|>\n»", f"{HEAD}«no<|im_end|>\n»"
    assert shown([row], as_parquet) == [expected]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "say", "chosen": " yes", "rejected": " no"},
        {"chosen": "say yes", "rejected": "say no<eos>"},
        # " yes" is one token, which has the prompt's space.
        {"prompt": "say ", "chosen": "yes", "rejected": "no"},
    ],
)
def test_every_form_of_text_gives_the_same_pair(shown, row):
    assert shown([row]) == [("<bos>say« yes<eos>»", "<bos>say« no<eos>»")]


def test_turns_that_both_sides_share_are_not_learned(shown):
    same, longer = turns("a", "b", "c", "d"), turns("a", "b", "c", "e", "f", "g")
    rows = [{"chosen": same, "rejected": longer}, {"chosen": same, "rejected": same}]
    learned = [[[part[0] for part in side.split("«")[1:]] for side in pair] for pair in shown(rows)]
    assert learned == [[["d"], ["e", "g"]], [["d"], ["d"]]]


def test_both_sides_are_learned_from_where_their_tokens_part(shown):
    """Two newlines are one token, but not before a word."""
    rows = [{"prompt": "say\n\n", "chosen": "yes", "rejected": " yes"}]
    assert shown(rows) == [("<bos>say«\n\nyes<eos>»", "<bos>say«\n\n yes<eos>»")]


def test_a_template_gets_each_row_as_it_was_written(shown):
    parts = [{"role": "assistant", "content": [{"type": "text", "text": "yes"}]}]
    rows = [{"prompt": ASKED, "chosen": each, "rejected": NO[1:]} for each in (YES[1:], parts)]
    first, second = shown(rows)
    assert first == second


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"chosen": YES, "rejected": None}, "'rejected' is missing"),
        ({"chosen": YES, "rejected": "no"}, "one of 'chosen' and 'rejected' is messages"),
        ({"prompt": "why", "chosen": YES[1:], "rejected": NO[1:]}, "one of 'prompt' and 'chosen'"),
        ({"prompt": "why", "chosen": YES, "rejected": NO}, "'chosen' has an unlearned user"),
        ({"prompt": ASKED, "chosen": YES[1:], "rejected": NO}, "'rejected' has an unlearned user"),
        ({"chosen": YES, "rejected": turns("why", "no")}, "must answer one prompt"),
        ({"question": "hi", "chosen": "yes", "rejected": "no"}, "`rename` that to 'prompt'"),
        ({"question": "hi", "chosen": YES[1:], "rejected": NO[1:]}, "`rename` that to 'prompt'"),
        (
            {"chosen": YES, "rejected": [NO[0], NO[1] | {"weight": 0}]},
            "'rejected' has an unlearned assistant",
        ),
        ({"prompt": "a", "chosen": "b", "rejected": "c", "system": "d"}, "with 'chosen', a prompt"),
    ],
)
def test_a_malformed_pair_is_named_or_skipped_whole(table_of, shown, row, message):
    rows = [{"chosen": YES, "rejected": NO}, row]
    with pytest.raises(BatchwireError, match=rf"t\.jsonl, row 1.*{message}"):
        table_of(rows)
    assert shown([*rows, rows[0]], on_error="skip") == shown(rows[:1]) * 2


def test_pairs_cannot_be_packed(table_of):
    with pytest.raises(BatchwireError, match="`pack` cannot hold preference pairs"):
        table_of([{"chosen": YES, "rejected": NO}], pack=64)


def test_a_conversation_goes_before_a_pair_which_then_stays_as_it_is(table_of):
    rows = [{"chosen": YES, "rejected": NO, "messages": YES, "score": 1}]
    found = contents(table_of(rows))
    assert list(found) == ["chosen", "rejected", "input_ids", "labels", "score"]
    assert found["chosen"] == [YES]
    votes = [{"chosen": 0}, {"chosen": 1, "messages": YES}]
    assert contents(table_of(votes, on_error="skip"))["chosen"] == [1]
    with pytest.raises(BatchwireError, match=r"nothing to learn.*`rename` 'messages' to 'prompt'"):
        table_of([{"messages": ASKED, "chosen": YES[1], "rejected": NO[1]}])
    assert table_of(rows, columns=[*SIDES, "score"]).schema.names == [*COLUMNS, "score"]


def test_a_prompt_that_is_there_twice_is_warned_of(table_of):
    table = table_of([{"prompt": "say", "chosen": "say yes", "rejected": "say no"}])
    assert "1 of the pairs have two answers that begin with" in table.notes["warnings"][-1]


def test_text_that_runs_together_under_a_chat_model_is_warned_of(table_of):
    table = table_of([{"prompt": "Why?", "chosen": "So.", "rejected": " No."}])
    assert "1 of the completions are plain text" in table.notes["warnings"][0]


def random_pair(chance):
    sizes = (int(chance.lognormvariate(2.3, 0.8)) + 1 for _ in range(3))
    prompt, chosen, rejected = ("".join(chance.choices("uvwx", k=size)) for size in sizes)
    return {"prompt": prompt, "chosen": f"+{chosen}", "rejected": f"-{rejected}"}


@pytest.mark.parametrize("most", [4, 17, 40])
def test_max_length_cuts_both_prompts_alike(table_of, most):
    chance = random.Random(most)
    rows = [random_pair(chance) for _ in range(200)]
    whole, cut = contents(table_of(rows)), contents(table_of(rows, max_length=most))
    for index, row in enumerate(rows):
        asked = 1 + len(row["prompt"])
        answer = 1 + max(len(row[side]) for side in SIDES)
        kept = min(asked, max(most - answer, most // 2))
        for name in COLUMNS:
            full = whole[name][index]
            assert cut[name][index] == (full[:1] + full[asked - kept + 1 :])[:most]


@pytest.fixture(scope="module")
def server(tmp_path_factory, model):
    folder, chance = tmp_path_factory.mktemp("pairs"), random.Random(0)
    for part in range(4):
        rows = [random_pair(chance) | {"id": 150 * part + i} for i in range(150)]
        for row in rows:
            row["longer"] = row["prompt"] + max(row["chosen"], row["rejected"], key=len)
        (folder / "pairs").mkdir(exist_ok=True)
        chat.save_rows(folder / f"pairs/{part}.jsonl", rows)
    chats = [{"messages": turns("hi", "y" * size), "tags": ["a"] * size} for size in range(1, 30)]
    tokenize = {"tokenizer": str(model), "chat": True}
    paths = {"pairs": folder / "pairs", "chats": chat.save_rows(folder / "chats.jsonl", chats)}
    datasets = {name: {"path": path, "tokenize": tokenize} for name, path in paths.items()}
    with serve_all(folder, datasets) as served:
        yield served


def widths(batch):
    return [batch[f"{side}_input_ids"].shape[1] for side in SIDES]


def test_labels_are_padded_so_that_they_are_not_learned(server):
    batch = Loader(Dataset(server.address, "pairs"), 8).batch_at(0)
    for side in SIDES:
        assert batch[f"{side}_labels"][~batch[f"{side}_input_ids_mask"]].unique().tolist() == [-100]


@pytest.mark.parametrize("column", [True, "rejected_input_ids", "chosen_labels"])
def test_grouping_goes_by_the_longer_side(server, column):
    loader = Loader(Dataset(server.address, "pairs"), 20, shuffle=True, group_by_length=column)
    batches = list(loader)
    by_twin = Loader(loader.dataset, 20, shuffle=True, group_by_length="longer")
    assert [b["id"].tolist() for b in batches] == [b["id"].tolist() for b in by_twin]
    query = {"batch_size": 20, "shuffle": "true", "group_by_length": str(column)}
    shown = get(server, "/datasets/pairs/batch", params=query).json()
    assert shown["row_ids"] == batches[0]["id"].tolist()


@pytest.mark.parametrize("options", [{}, {"pad_to_multiple": 16}, {"max_length": 30}])
@pytest.mark.parametrize("is_mixed", [False, True])
def test_a_budget_holds_both_sides_padded_to_one_width(server, options, is_mixed):
    source = Dataset(server.address, "pairs")
    if is_mixed:
        halves = (Dataset(server.address, "pairs", split=each) for each in [(0, 0.5), (0.5, 1)])
        source = Mixture([(half, 1) for half in halves])
    batches = list(Loader(source, max_tokens=1024, shuffle=True, collate_fn=Tensors(**options)))
    sizes = [2 * len(batch["id"]) * max(widths(batch)) for batch in batches]
    assert max(sizes) <= 1024
    assert sum(sizes) > 0.85 * 1024 * len(sizes)
    assert is_mixed or sorted(i for batch in batches for i in batch["id"]) == list(range(600))


def test_a_pair_over_the_budget_is_named(server):
    with pytest.raises(BatchwireError, match=r"jsonl, row \d+.* twice its longer side, .* not fit"):
        Loader(Dataset(server.address, "pairs"), max_tokens=150)


def test_conversations_need_no_column_named_either(server):
    batches = list(Loader(Dataset(server.address, "chats"), max_tokens=200))
    assert max(batch["input_ids"].numel() for batch in batches) <= 200
    assert sum(len(batch["labels"]) for batch in batches) == 29
