"""`tokenize.chat`: the forms of rows, what is learned, and what is refused."""

import json

import pyarrow as pa
import pytest

from batchwire import BatchwireError, Dataset, Loader, Tensors
from batchwire_service.config import loading
from batchwire_service.ingest.steps import labelled
from support import chat
from support.chat import CHATML, GEMMA, LLAMA, QWEN, STYLES, call, marked, turns, unmarked
from support.rows import contents, released_fingerprint, save
from support.servers import serve_all

HELLO = turns("hi", "yes")
SHOWN = "<|im_start|>user\nhi<|im_end|>\n<|im_start|>assistant\n«yes<|im_end|>»\n"
PLAIN = unmarked(CHATML)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return chat.save_tokenizer(tmp_path_factory.mktemp("model"))


@pytest.fixture
def table_of(tmp_path, prepared, model):
    """Prepares rows as JSON Lines, or an Arrow table as Parquet."""

    def table_of(rows, template=PLAIN, tokenize=(), **settings):
        if isinstance(rows, pa.Table):
            path = save(tmp_path / "t.parquet", rows)
        else:
            path = chat.save_rows(tmp_path / "t.jsonl", rows)
        given = {"tokenizer": str(model), "chat": True, **dict(tokenize)}
        if template:
            (tmp_path / "t.jinja").write_text(template)
            given["chat_template"] = str(tmp_path / "t.jinja")
        return prepared(path, tokenize=given, **settings)

    return table_of


@pytest.fixture
def shown(table_of, model):
    return lambda *given, **settings: chat.shown(table_of(*given, **settings), model)


def learned(text):
    return [part.partition("»")[0] for part in text.split("«")[1:]]


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


@pytest.mark.parametrize("as_parquet", [False, True])
@pytest.mark.parametrize(
    "row",
    [
        {"messages": HELLO},
        {"messages": json.dumps(HELLO), "tools": "", "system": ""},
        {"messages": list(map(json.dumps, HELLO))},
        {"messages": turns(parts("h", "i"), parts("yes"))},
        {"messages": HELLO, "prompt": "hi", "completion": "no"},
        {"conversations": [{"from": "human", "value": "hi"}, {"from": "gpt", "value": "yes"}]},
        {"prompt": HELLO[:1], "completion": HELLO[1:]},
        {"prompt": HELLO[0], "completion": HELLO[1]},
    ],
)
def test_forms_of_one_conversation(shown, row, as_parquet):
    assert shown(pa.Table.from_pylist([row]) if as_parquet else [row]) == [SHOWN]


def test_columns_of_other_names(shown):
    mixed = [{"talk": HELLO}, {"talk": turns(parts("hi"), "yes")}, {"talk": json.dumps(HELLO)}]
    assert shown(mixed, tokenize={"column": "talk"}) == [SHOWN] * 3
    assert shown(mixed, rename={"talk": "messages"}) == [SHOWN] * 3
    assert shown([{"messages": HELLO}], rename={"messages": "talk"}) == [SHOWN]
    pair = [{"q": HELLO[:1], "a": HELLO[1:]}]
    assert shown(pair, rename={"q": "prompt", "a": "completion"}) == [SHOWN]


def test_sharegpt_with_tools(shown):
    spoken = [
        ("human", "hi"),
        ("function_call", '{"name": "find", "arguments": {"z": 1, "a": 2.0}}'),
        ("observation", "found"),
        ("gpt", "yes"),
    ]
    row = {"conversations": [{"from": who, "value": what} for who, what in spoken]}
    [text] = shown([row | {"system": "Be kind", "tools": '[{"name": "find"}]'}], unmarked(LLAMA))
    assert text.startswith("<bos><|start_header_id|>system<|end_header_id|>\n\nBe kind\n{\n    ")
    assert "ipython<|end_header_id|>\n\nfound<|eot_id|>" in text
    assert learned(text) == [
        '{"name": "find", "parameters": {"z": 1, "a": 2.0}}<|eom_id|>',
        "yes<|eot_id|>",
    ]


def test_openais_older_function_calls(shown):
    function, called = {"name": "f"}, {"name": "f", "arguments": {"a": 1}}

    def row(call, role):
        answer = {"role": role, "content": "2"}
        return {"messages": [HELLO[0], {"role": "assistant", **call}, answer, HELLO[1]]}

    old = row({"function_call": called}, "function") | {"functions": [function]}
    new = row({"tool_calls": [{"type": "function", "function": called}]}, "tool")
    new["tools"] = [{"type": "function", "function": function}]
    first, second = shown([old, new], unmarked(QWEN))
    assert first == second


def test_numbers_are_no_completions(table_of):
    with pytest.raises(BatchwireError, match='completion = "string"'):
        table_of(pa.table({"prompt": ["a"], "completion": [1]}), on_error="skip")


def test_parquet_gives_no_nulls_for_the_keys_that_a_row_lacks(shown):
    rows = [{"messages": [HELLO[0], call(given), HELLO[1]]} for given in ({"a": 1}, {"b": "x"})]
    assert shown(pa.Table.from_pylist(rows), unmarked(QWEN)) == shown(rows, unmarked(QWEN))


def test_parquet_with_json_values(shown):
    messages = [HELLO[0], call({"b": None, "a": 1})]
    items = pa.array(map(json.dumps, messages), pa.string()).cast(pa.json_())
    table = pa.table({"messages": pa.ListArray.from_arrays([0, 2], items)})
    assert '{"b": null, "a": 1}' in shown(table, unmarked(QWEN))[0]


def test_parts_are_joined_only_for_a_template_that_does_not_take_them(shown):
    rows = [{"messages": turns("hi", parts("a ", "b"))}]
    assert learned(shown(rows, unmarked(GEMMA))[0]) == ["ab<end_of_turn>"]
    assert learned(shown(rows, unmarked(LLAMA))[0]) == ["a b<|eot_id|>"]


@pytest.mark.parametrize("form", [marked, unmarked])
@pytest.mark.parametrize("style", ["chatml", "indexed"])
def test_turns_that_are_not_learned(shown, style, form):
    messages, template = turns("a", "b", "c", "d", "e", "f"), form(STYLES[style])
    [text] = shown([{"prompt": messages[:3], "completion": messages[3:]}], template)
    assert learned(text) == ["d<|im_end|>", "f<|im_end|>"]
    messages[3]["weight"], messages[5]["weight"] = 0, 1
    assert learned(shown([{"messages": messages}], template)[0]) == ["b<|im_end|>", "f<|im_end|>"]


def test_what_the_generation_prompt_gives_is_not_learned(shown):
    rows = [{"messages": turns("a", "b", "c", "d")}]
    thinking = unmarked(QWEN.replace("if enable_thinking is false", "if true"))
    assert learned(shown(rows, thinking)[0]) == ["b<|im_end|>", "d<|im_end|>"]
    rows.append(rows[0] | {"chat_template_kwargs": {"enable_thinking": False}})
    last = [learned(text)[-1] for text in shown(rows, unmarked(QWEN))]
    assert last == ["<think>\n\n</think>\n\nd<|im_end|>", "d<|im_end|>"]


@pytest.mark.parametrize(
    ("template", "text"),
    [
        (
            "{% for m in messages %}{{ m.role }}:{{ m.content }}{% endfor %}{{ eos_token }}",
            "user:hiassistant:«yes<eos>»",
        ),
        (
            "{% for m in messages %}{{ m.content }}<eos><bos>{% endfor %}",
            "hi<eos><bos>«yes<eos>»<bos>",
        ),
        (
            "{% for m in messages %}{{ m.content }}<end_of_turn><start_of_turn>next:{% endfor %}",
            "hi<end_of_turn><start_of_turn>next:«yes<end_of_turn>»<start_of_turn>next:",
        ),
        (
            "{% macro turn(m) %}:{% generation %}{{ m.content }}<eos>{% endgeneration %}"
            "{% endmacro %}{{ messages[0].content }}{{ turn(messages[1]) }}",
            "hi:«yes<eos>»",
        ),
        (
            "{{ strftime_now('%d %b %Y') }}{% for m in messages %}{{ m.content }}<eos>{% endfor %}",
            "26 Jul 2024hi<eos>«yes<eos>»",
        ),
        (
            "{% for m in messages %}<{{ 'bos' if m.role == 'user' else 'start_of_turn' }}>"
            "{{ m.content }}{% endfor %}",
            "<bos>hi<start_of_turn>«yes<bos>»",
        ),
    ],
)
def test_unusual_templates(shown, template, text):
    assert shown([{"messages": HELLO}], template) == [text]


def test_a_tools_answer_in_the_assistants_pass_is_not_learned(shown):
    template = (
        "{% for m in messages %}{% if m.role != 'tool' %}{{ m.content }}<eos>{% endif %}"
        "{% if loop.nextitem and loop.nextitem.role == 'tool' %}"
        "[{{ loop.nextitem.content }}]<eos>{% endif %}{% endfor %}"
    )
    rows = [{"messages": [*HELLO, {"role": "tool", "content": "found"}]}]
    assert shown(rows, template) == ["hi<eos>«yes<eos>»[found]<eos>"]


def test_plain_completions(shown):
    pairs = [("say ", "yes"), ("<bos>a:", "b<eos>"), ("a:", ""), ("a:", 42), ("a:", "[1]")]
    rows = [{"prompt": prompt, "completion": completion} for prompt, completion in pairs]
    assert shown(rows, None) == [
        "<bos>say« yes<eos>»",
        "<bos>a:«b<eos>»",
        "<bos>a:«<eos>»",
        "<bos>a:«42<eos>»",
        "<bos>a:«[1]<eos>»",
    ]
    assert shown(rows[:1], None, {"add_special_tokens": False}) == ["say« yes<eos>»"]


def test_max_length_cuts_the_end(table_of):
    rows = [{"messages": turns("hi", "the cat " * 20)}]
    whole, cut = (contents(table_of(rows, tokenize={"max_length": n})) for n in (999, 20))
    assert len(whole["labels"][0]) > 20
    assert cut == {name: [values[0][:20]] for name, values in whole.items()}


@pytest.mark.parametrize(
    ("row", "template", "message"),
    [
        ({"messages": None}, PLAIN, "'messages' has no messages"),
        ({"messages": "hello"}, PLAIN, "not valid JSON"),
        ({"messages": {"role": "user"}}, PLAIN, "not a list of messages"),
        ({"messages": [1]}, PLAIN, "message 0 of 'messages' is not an object"),
        ({"messages": [{"content": "a"}]}, PLAIN, "no `role`"),
        ({"messages": turns("a", None)}, PLAIN, "message 1 of 'messages' has no `content`"),
        ({"messages": [{"from": "robot", "value": "a"}]}, PLAIN, "from 'robot'"),
        ({"messages": turns([{"type": "image"}], "a")}, PLAIN, "not text"),
        ({"messages": json.dumps(turns("\ud800", "a"))}, PLAIN, "surrogate"),
        ({"messages": HELLO[:1]}, PLAIN, "nothing to learn.*the roles are user"),
        ({"messages": [HELLO[0], HELLO[1] | {"weight": 0}]}, marked(CHATML), "nothing to learn"),
        ({"messages": [HELLO[0], HELLO[1] | {"weight": 0.5}]}, PLAIN, "weight 0.5"),
        ({"messages": [HELLO[0], HELLO[1] | {"mask": True}]}, PLAIN, "has `mask`"),
        ({"messages": [HELLO[0] | {"images": ["a.png"]}, HELLO[1]]}, PLAIN, "not text"),
        ({"messages": turns("x" * 99, "a")}, PLAIN, "first 60 of .* Raise `tokenize.max_length`"),
        ({"messages": [HELLO[0], call({})]}, PLAIN, "leaves out a tool call of message 1"),
        ({"messages": HELLO, "tools": [1]}, PLAIN, "not a list of JSON schemas"),
        ({"messages": [{"role": "system", "content": "a"}], "system": "b"}, PLAIN, "different"),
        ({"messages": HELLO[::-1]}, unmarked(GEMMA), "failed: Users and the model must take turns"),
        (
            {"messages": turns("a", "b", "c", "d")},
            unmarked(STYLES["indexed"].replace("«{{ m.content", "«{{ m.content * loop.revindex")),
            "cannot be worked out.*message 1",
        ),
    ],
)
def test_a_malformed_row_is_named_or_skipped(table_of, monkeypatch, row, template, message):
    monkeypatch.setattr(labelled, "TEXT_AT_ONCE", 2)
    rows = [{"id": 0, "messages": HELLO}, {"id": 1, **row}, {"id": 2, "messages": HELLO}]
    with pytest.raises(BatchwireError, match=rf"t\.jsonl, row 1: .*{message}"):
        table_of(rows, template, {"max_length": 60})
    table = table_of(rows, template, {"max_length": 60}, on_error="skip")
    assert (contents(table)["id"], table.skipped) == ([0, 2], 1)


@pytest.mark.parametrize(
    ("row", "template", "tokenize", "message"),
    [
        ({"messages": HELLO}, None, {}, "no default chat template"),
        ({"messages": HELLO}, "\n{% if %}", {}, r"Line 2 of .*t\.jinja is not valid Jinja"),
        ({"messages": HELLO}, "{{ messages.pop() }}", {}, "unsafe"),
        ({"messages": HELLO}, "{{ messages.__class__.__mro__ }}", {}, "unsafe"),
        ({"messages": HELLO}, None, {"chat_template": "absent"}, "Cannot read the chat template"),
        ({"messages": HELLO}, None, {"chat_template": "{{ a }}"}, "name of a file"),
        ({"messages": HELLO}, PLAIN, {"chat": False}, "no effect without `chat = true`"),
        ({"messages": HELLO}, None, {"chat": False}, "set `tokenize.chat = true`"),
        ({"messages": HELLO, "labels": 1}, PLAIN, {}, "replace the column 'labels'"),
        (
            {"messages": [HELLO[0], HELLO[1] | {"content": {}}]},
            PLAIN,
            {},
            "an object as its `content`",
        ),
        ({"text": "a"}, PLAIN, {}, "finds no column 'messages'"),
        ({"prompt": "a", "completion": None}, None, {}, "'completion' is missing"),
        ({"prompt": "a", "completion": HELLO[1:]}, PLAIN, {}, "the other text"),
        ({"prompt": "a", "completion": "b", "system": "c"}, None, {}, "no place for 'system'"),
    ],
)
def test_a_bad_setting_is_named(table_of, row, template, tokenize, message):
    with pytest.raises(BatchwireError, match=message):
        table_of([row], template, tokenize)


def test_a_turn_with_no_stop_token_is_warned_of(table_of):
    rows = [{"messages": HELLO}] * 2
    [found] = table_of(rows, PLAIN.replace("<|im_end|>", "END")).notes["warnings"]
    assert found.startswith("2 of the conversations have a learned turn that ends with no special")
    assert table_of(rows).notes["warnings"] == []


def changed(expression):
    """ChatML that writes `expression` in place of each message's text."""
    return PLAIN.replace("m.content", f"({expression})")


def said(role, text="words", **keys):
    return {"role": role, "content": text, **keys}


NO_SYSTEM = PLAIN.replace("in messages", "in messages if m.role != 'system'")
NO_REPEATS = changed("'' if loop.previtem and loop.previtem.content == m.content else m.content")
CALLING = call({"a": 4})


@pytest.mark.parametrize(
    ("messages", "template", "lost"),
    [
        # Each of these texts is elsewhere in what the template writes.
        ([said("system", "user"), *HELLO], NO_SYSTEM, r"text of message 0 \(system\)"),
        ([*HELLO, said("system", "hi"), *HELLO], NO_SYSTEM, "text of message 2"),
        ([said("user", "user"), *turns("user", "a")], NO_REPEATS, "text of message 1"),
        (turns("s", "yes"), changed("m.content if m.content[1:] else ''"), "text of message 0"),
        (turns("4 and 5 and 6", "6"), changed("m.content | truncate(9, 1, '', 0)"), "message 0"),
        (
            turns("a", "Say <think>b</think> c", "d", "e"),
            unmarked(QWEN.replace("thought.", "''.")),
            "text of message 1",
        ),
        (turns("a", "<think>b</think>c"), changed("m.content.split('</think>')[-1]"), "reasoning"),
        ([HELLO[0], HELLO[1] | {"thinking": "yes"}], PLAIN, "reasoning of message 1"),
        ([HELLO[0], HELLO[1] | {"refusal": "yes"}], PLAIN, "one of refusal"),
        ([HELLO[0], HELLO[1] | {"tool_responses": [{"response": True}]}], PLAIN, "tool_responses"),
        ([HELLO[0], CALLING | HELLO[1]], unmarked(LLAMA), "text beside the tool calls"),
        ([HELLO[0], call("{no JSON")], unmarked(LLAMA), "`arguments` of a call"),
        (
            [said("user", "4"), CALLING],
            unmarked(LLAMA.replace("call.function.arguments", "{}")),
            "a tool call of message 1",
        ),
        (
            [HELLO[0], CALLING | {"tool_calls": CALLING["tool_calls"] * 2}],
            unmarked(LLAMA.replace("in m.tool_calls", "in m.tool_calls[:1]")),
            "a tool call of message 1",
        ),
    ],
)
def test_what_a_template_loses_is_refused(table_of, messages, template, lost):
    with pytest.raises(BatchwireError, match=f"leaves out .*{lost}.*`tokenize.chat_template`, or"):
        table_of([{"messages": messages}], template)


def test_tools_that_are_lost_can_be_left_out(shown):
    rows = [{"messages": HELLO, "tools": [{"name": "user"}]}]
    with pytest.raises(BatchwireError, match=r"leaves out the tools.*`columns`"):
        shown(rows)
    assert shown(rows, columns=["messages"]) == [SHOWN]


@pytest.mark.parametrize(
    "expression",
    [
        "m.content | trim",
        "m.content | tojson",
        "m.content | tojson(ensure_ascii=true)",
        "m.content | escape | string ~ ''",
        "m.content | indent(8)",
        "m.content | upper",
        "[m.content] | string",
        r"m.content.replace('\n\n', '\n').replace('/off', '').replace('the cat', 'a dog')",
    ],
)
def test_text_that_is_only_respelled_is_served(table_of, expression):
    texts = [' "naïve"\n\n<b> & it\'s 日本語 🙂\n', "4", "user /off", "?", "the cat\\", "assistant"]
    rows = [{"messages": turns(*texts[i:], *texts[:i])} for i in range(len(texts))]
    template = changed(expression).replace(") + '<|im_end|>'", ") ~ '<|im_end|>'")
    assert table_of(rows, template).rows == len(rows)


THINKING = HELLO[1] | {"reasoning_content": "so"}


@pytest.mark.parametrize(
    ("stored", "usual"),
    [
        ({"role": "assistant", "content": None, "refusal": "yes"}, HELLO[1]),
        (said("assistant", [{"type": "refusal", "refusal": "yes"}]), HELLO[1]),
        (said("assistant", [{"type": "thinking", "thinking": "so"}, *parts("yes")]), THINKING),
        (HELLO[1] | {"reasoning_details": [{"type": "reasoning.text", "text": "so"}]}, THINKING),
        ({"role": "assistant", "tool_calls": [{"name": "find", "args": {"a": 4}}]}, CALLING),
        (said("tool", {"a": [1]}), said("tool", '{"a": [1]}')),
    ],
)
def test_other_ways_to_save_a_message(shown, stored, usual):
    rows = [{"messages": [*HELLO, HELLO[0], message]} for message in (stored, usual)]
    first, second = shown(rows, unmarked(QWEN))
    assert first == second


@pytest.mark.parametrize(
    "mark",
    [
        {"loss": False},
        {"loss_mask": 0},
        {"train": False},
        {"masked": True},
        {"content": [{"type": "text", "text": "b", "train": False}]},
    ],
)
def test_other_marks_of_a_turn_that_is_not_learned(shown, mark):
    messages = turns("a", "b", "c", "d")
    messages[1] |= mark
    messages[3] |= {"loss": True, "masked": False}
    assert learned(shown([{"messages": messages}])[0]) == ["d<|im_end|>"]


def test_an_empty_list_of_calls_does_not_hide_the_text(shown):
    template = changed("'' if m.tool_calls is defined else m.content")
    assert shown([{"messages": [HELLO[0], HELLO[1] | {"tool_calls": []}]}], template) == [SHOWN]


def test_a_template_that_needs_tools_and_closes_results_late(shown):
    """The tool template of Hermes does both."""
    template = (
        "{% for tool in tools %}{{ tool.name }}{% endfor %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}:{{ m.content }}"
        "{{ ' ' if m.role == 'tool' and not loop.last }}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant:{% endif %}"
    )
    rows = [{"messages": [*HELLO, said("tool"), HELLO[1]], "tools": [{"name": "f"}]}]
    assert learned(shown(rows, template)[0]) == ["yes<|im_end|>"] * 2


def test_the_template_lies_beside_the_config_and_stamps_the_cache(tmp_path, prepared, model):
    (tmp_path / "batchwire.toml").write_text(
        f'[datasets.t]\npath = "t.jsonl"\n'
        f'tokenize = {{ tokenizer = "{model}", chat = true, chat_template = "t.jinja" }}'
    )
    tokenize = loading.load([], tmp_path / "batchwire.toml", {})[1]["t"].tokenize
    path = chat.save_rows(tmp_path / "t.jsonl", [{"messages": HELLO}])
    tables = []
    for template in (CHATML, CHATML, GEMMA):
        (tmp_path / "t.jinja").write_text(unmarked(template))
        tables.append(prepared(path, tokenize=tokenize))
    assert [table.reused for table in tables] == [False, True, False]
    assert released_fingerprint(tables[0]) != released_fingerprint(tables[2])


def test_served_padded_and_packed(tmp_path, table_of):
    rows = [{"id": i, "messages": turns("hi", "yes " * i)} for i in range(3)]
    stored = contents(table_of(rows))
    folder = chat.save_tokenizer(tmp_path / "model", chat_template=PLAIN)
    plain = {"path": "t.jsonl", "tokenize": {"tokenizer": str(folder), "chat": True}}
    packing = plain | {"pack": {"length": 200}, "map": "copy:copy"}
    datasets = {"plain": plain, "mapped": plain | {"map": "copy:copy"}, "packed": packing}
    with serve_all(tmp_path, datasets) as server:
        batch, mapped = (
            Loader(Dataset(server.address, name, filters=[("id", ">", 0)]), 2).batch_at(0)
            for name in ("plain", "mapped")
        )
        packed, flat = (
            Loader(Dataset(server.address, "packed"), 1, collate_fn=collate).batch_at(0)
            for collate in (None, Tensors(flatten=True))
        )
    assert mapped["labels"].equal(batch["labels"])
    assert flat["cu_seq_lens_q"].diff().tolist() == list(map(len, stored["labels"]))
    width = len(stored["labels"][2])
    assert batch["labels"].tolist() == [(row + [-100] * 9)[:width] for row in stored["labels"][1:]]
    joined = [label for row in stored["labels"] for label in row]
    assert packed["labels"].tolist() == [joined + [-100] * (200 - len(joined))]
