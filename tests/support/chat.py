"""A small tokenizer, chat templates in well-known styles, and conversations for them."""

import json
import re

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from support.rows import contents

SPECIAL = """
    <bos> <eos> <|im_start|> <|im_end|> <|start_header_id|> <|end_header_id|> <|eot_id|> <|eom_id|>
    <start_of_turn> <end_of_turn>
""".split()  # noqa: SIM905
WORDS = ["the", "cat", "naïve", "日本語", "🙂", "12", "<b>", '"so"', "\n", "\n\n", " ", "assistant"]

# In each of these, « and » stand where generation markers would.
CHATML = r"""
{%- for m in messages %}
{{- '<|im_start|>' + m.role + '\n' }}
{%- if m.role == 'assistant' %}«{{ m.content + '<|im_end|>' }}»
{%- else %}{{ m.content + '<|im_end|>' }}{% endif %}{{ '\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}
"""

LLAMA = r"""
{%- macro header(role) %}{{ '<|start_header_id|>' + role + '<|end_header_id|>\n\n' }}{% endmacro %}
{{- bos_token + header('system') }}
{%- if messages[0].role == 'system' %}
    {{- messages[0].content | trim }}
    {%- set messages = messages[1:] %}
{%- endif %}
{%- if tools is not none %}
    {%- for tool in tools %}{{ '\n' + tool | tojson(indent=4) }}{% endfor %}
{%- endif %}
{{- '<|eot_id|>' }}
{%- for m in messages %}
    {{- header('ipython' if m.role == 'tool' else m.role) }}
    {%- if m.role != 'assistant' %}
        {{- m.content | trim + '<|eot_id|>' }}
        {%- continue %}
    {%- endif %}«
    {%- if m.tool_calls %}
        {%- for call in m.tool_calls %}
            {{- {'name': call.function.name, 'parameters': call.function.arguments} | tojson }}
        {%- endfor %}{{ '<|eom_id|>' }}
    {%- else %}{{ m.content | trim + '<|eot_id|>' }}{% endif %}»
{%- endfor %}
{%- if add_generation_prompt %}{{ header('assistant') }}{% endif %}
"""

GEMMA = r"""
{%- macro words(content) %}
    {%- if content is string %}{{ content | trim }}
    {%- else %}{% for part in content %}{{ part.text | trim }}{% endfor %}{% endif %}
{%- endmacro %}
{%- set has_system = messages[0].role == 'system' %}
{{- bos_token }}
{%- for m in (messages[1:] if has_system else messages) %}
    {%- if (m.role == 'user') != (loop.index is odd) %}
        {{- raise_exception('Users and the model must take turns.') }}
    {%- endif %}
    {%- if m.role == 'user' %}
        {{- '<start_of_turn>user\n' }}
        {%- if loop.first and has_system %}{{ words(messages[0].content) + '\n\n' }}{% endif %}
        {{- words(m.content) + '<end_of_turn>' }}
    {%- else %}{{ '<start_of_turn>model\n' }}«{{ words(m.content) + '<end_of_turn>' }}»{% endif %}
    {{- '\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<start_of_turn>model\n' }}{% endif %}
"""

# It drops the reasoning of the turns before the last question.
QWEN = r"""
{%- set last = namespace(question=-1) %}
{%- for m in messages | reverse %}
    {%- if m.role == 'user' %}{% set last.question = loop.revindex0 %}{% break %}{% endif %}
{%- endfor %}
{%- if tools %}
    {{- '<|im_start|>system\n<tools>' }}
    {%- for tool in tools %}{{ '\n' + tool | tojson }}{% endfor %}{{ '\n</tools><|im_end|>\n' }}
{%- endif %}
{%- for m in messages %}
    {%- set said = m.content if m.content is string else '' %}
    {%- if m.role == 'assistant' %}
        {{- '<|im_start|>assistant\n' }}«
        {%- set thought = m.reasoning_content or said.rpartition('</think>')[0] %}
        {%- if loop.index0 > last.question and (loop.last or thought) %}
            {{- '<think>\n' + thought.replace('<think>', '').strip() + '\n</think>\n\n' }}
        {%- endif %}
        {{- said.split('</think>')[-1].lstrip('\n') }}
        {%- for call in m.tool_calls or [] %}
            {%- set given = call.function.arguments %}
            {{- '<tool_call>' + call.function.name + ' ' }}
            {{- (given if given is string else given | tojson) + '</tool_call>' }}
        {%- endfor %}{{ '<|im_end|>' }}»{{ '\n' }}
    {%- elif m.role == 'tool' %}
        {%- if loop.previtem.role != 'tool' %}{{ '<|im_start|>user' }}{% endif %}
        {{- '\n<tool_response>' + said + '</tool_response>' }}
        {%- if loop.last or loop.nextitem.role != 'tool' %}{{ '<|im_end|>\n' }}{% endif %}
    {%- else %}{{ '<|im_start|>' + m.role + '\n' + said + '<|im_end|>\n' }}{% endif %}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\n' }}
    {%- if enable_thinking is false %}{{ '<think>\n\n</think>\n\n' }}{% endif %}
{%- endif %}
"""

# It has no header for the assistant, and no generation prompt.
MISTRAL = r"""
{{- bos_token }}
{%- for m in messages %}
    {%- if m.role == 'assistant' %}«{{ ' ' + m.content + eos_token }}»
    {%- else %}{{ '[INST] ' + m.content + ' [/INST]' }}{% endif %}
{%- endfor %}
"""

STYLES = {
    "chatml": CHATML,
    "llama": LLAMA,
    "gemma": GEMMA,
    "qwen": QWEN,
    "mistral": MISTRAL,
    # Its loop is over numbers, so it does not show which message wrote what.
    "indexed": CHATML.replace(
        "for m in messages %}", "for i in range(messages | length) %}{% set m = messages[i] %}"
    ),
}


def marked(template):
    return template.replace("«", "{% generation %}").replace("»", "{% endgeneration %}").strip()


def unmarked(template):
    return re.sub("[«»]", "{# #}", template).strip()


def save_tokenizer(folder, **config):
    """Byte-level BPE that puts <bos> before a text."""
    made = Tokenizer(models.BPE())
    made.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    made.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    made.train_from_iterator([" ".join(WORDS), "yes\n\n", "say yes"], trainer)
    made.post_processor = processors.TemplateProcessing("<bos> $A", special_tokens=[("<bos>", 0)])
    folder.mkdir(exist_ok=True)
    made.save(str(folder / "tokenizer.json"))
    usual = {"bos_token": "<bos>", "eos_token": "<eos>"}
    config = {"tokenizer_class": "PreTrainedTokenizerFast", **usual, **config}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def save_model(folder):
    """A tiny Llama. Its template has markers, from which stock TRL takes the assistant's mask."""
    import torch
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=320, num_hidden_layers=1, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return save_tokenizer(folder, chat_template=marked(CHATML))


def save_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def turns(*texts):
    """The user and the assistant by turns."""
    return [{"role": ("user", "assistant")[i % 2], "content": t} for i, t in enumerate(texts)]


def call(arguments, name="find"):
    function = {"name": name, "arguments": arguments}
    return {"role": "assistant", "tool_calls": [{"type": "function", "function": function}]}


def random_row(generator, *, style=None):
    """A conversation of which a template of that style loses nothing."""
    with_tools, with_reasoning_key = style in ("llama", "qwen"), style == "qwen"

    def text():
        return " ".join(generator.choices(WORDS, k=generator.randint(0, 6)))

    def record():
        values = [1, 1.0, 2**70, 1e-7, None, True, text(), [1, "a"], {"b": 1, "a": {}}]
        keys = generator.sample("abcd", generator.randint(0, 3))
        return {key: generator.choice(values) for key in keys}

    messages = [{"role": "system", "content": text()}] * generator.randint(0, 1)
    for _ in range(generator.randint(1, 4)):
        question, answer = turns(text(), text())
        messages.append(question)
        if with_tools and generator.random() < 0.5:
            arguments = generator.choice([record(), json.dumps(record())][: 1 + (style == "qwen")])
            messages.append(call(arguments) | {"content": None})
            messages += [
                {"role": "tool", "content": text()} for _ in range(generator.randint(1, 2))
            ]
        thought = {"content": f"<think>{text()}</think>\n{text()}"}
        apart = {"reasoning_content": text()} if with_reasoning_key else {}
        messages.append(answer | generator.choice([{}, apart, thought]))
    tools = [{"type": "function", "function": {"name": "find", "parameters": record()}}]
    return {"messages": messages} | ({"tools": tools} if with_tools and len(messages) % 3 else {})


def shown(table, folder, prefix=""):
    """Each row's text, with « and » around what is learned."""
    tokenizer, rows, texts = (
        Tokenizer.from_file(str(folder / "tokenizer.json")),
        contents(table),
        [],
    )
    for tokens, labels in zip(rows[f"{prefix}input_ids"], rows[f"{prefix}labels"], strict=True):
        assert all(label in (token, -100) for token, label in zip(tokens, labels, strict=True))
        words = (tokenizer.decode([token], skip_special_tokens=False) for token in tokens)
        pairs = zip(words, labels, strict=True)
        texts.append("".join(w if label < 0 else f"«{w}»" for w, label in pairs).replace("»«", ""))
    return texts
