"""From a conversation to its text and learned spans, with the template that suits it."""

import contextlib
import json
from collections import Counter
from functools import cached_property

from batchwire_service.config.tokenizing import TokenizeSettings
from batchwire_service.core.errors import DataError
from batchwire_service.ingest.chat import messages
from batchwire_service.ingest.chat.messages import ChatError, Conversation, Message, Span
from batchwire_service.ingest.chat.template import Rendered, Template
from batchwire_service.ingest.chat.turns import Turns
from batchwire_service.ingest.tokenizer import DEFAULT, TOOL_USE, Tokenizer

_OTHER_TEMPLATE = "Give another template with `tokenize.chat_template`."
_UNENDED = (
    "have a learned turn that ends with no special token, so a model may not learn to stop. "
    "The chat template should end each turn with one, within any {% generation %} block."
)
_NO_TOOLS = f"have `tools`, which the chat template leaves out. {_OTHER_TEMPLATE}"
_NO_CALLS = f"have `tool_calls`, which the chat template leaves out. {_OTHER_TEMPLATE}"
_QUOTED = (
    "have tool calls whose `arguments` are JSON text, which the chat template puts in quotes. "
    "Save the arguments as objects."
)
# For each role, the shortest conversation that has it.
_ORDERS = {
    "system": ["system", "user"],
    "user": ["user"],
    "assistant": ["user", "assistant"],
    "tool": ["user", "assistant", "tool"],
}


class Formatter:
    """Renders conversations, and counts those whose text may not be what their owner wants."""

    def __init__(self, tokenizer: Tokenizer, settings: TokenizeSettings) -> None:
        if DEFAULT not in tokenizer.templates:
            raise DataError(
                f"The tokenizer {settings.tokenizer!r} has no default chat template. Name that of "
                "an instruction-tuned model, or give a Jinja file with `tokenize.chat_template`."
            )
        self._doubts = Counter[str]()
        name = settings.chat_template or f"the chat template of {settings.tokenizer!r}"
        self._formats = {
            kind: _Format(tokenizer.templates[kind], name, tokenizer)
            for kind in (DEFAULT, TOOL_USE)
            if kind in tokenizer.templates
        }

    def __call__(self, conversation: Conversation) -> tuple[str, list[Span]]:
        for_tools = conversation.tools is not None and TOOL_USE in self._formats
        chosen = self._formats[TOOL_USE if for_tools else DEFAULT]
        conversation, rendered = chosen.render(conversation)
        spans = chosen.turns.learned(conversation, rendered)
        if not spans:
            roles = ", ".join(dict.fromkeys(each["role"] for each in conversation.messages))
            raise ChatError(
                "there is nothing to learn, since no turn is the assistant's, outside the prompt "
                f"and without the weight 0 (the roles are {roles})"
            )
        for doubt in chosen.doubts(conversation, rendered.text, spans):
            self._doubts[doubt] += 1
        return rendered.text, spans

    def warnings(self) -> list[str]:
        return [f"{count:,} of the conversations {doubt}" for doubt, count in self._doubts.items()]


class _Format:
    """One template, and the forms of messages that it takes."""

    def __init__(self, source: str, name: str, tokenizer: Tokenizer) -> None:
        self._template = Template(source, tokenizer.special_tokens, name)
        added = [token.content for token in tokenizer.backend.get_added_tokens_decoder().values()]
        self.turns = Turns(self._template, added, tokenizer.end_token)
        self._takes_calls, self._takes_tools = "tool_calls" in source, "tools" in source

    def render(self, conversation: Conversation) -> tuple[Conversation, Rendered]:
        """The messages are changed only where the template cannot take them as they are."""
        given = conversation.messages
        if not self._takes_calls and any(
            m.get("tool_calls") and not m.get("content") for m in given
        ):
            raise ChatError(
                "a message has only tool calls, which the chat template leaves out. "
                + _OTHER_TEMPLATE.rstrip(".")
            )
        if any(isinstance(each.get("content"), list) for each in given):
            given = list(map(self._with_content_it_takes, given))
            conversation = conversation._replace(messages=given)
        try:
            return conversation, self._template.render(conversation)
        except ChatError:
            plain = conversation._replace(messages=list(map(messages.with_plain_calls, given)))
            if plain.messages == given:
                raise
        return plain, self._template.render(plain)

    def doubts(self, conversation: Conversation, text: str, spans: list[Span]) -> list[str]:
        calling = [each for each in conversation.messages if each.get("tool_calls")]
        arguments = [each for message in calling for each in messages.text_arguments(message)]
        found = {
            _UNENDED: not self.turns.is_ended(text, spans[-1]),
            _NO_TOOLS: conversation.tools and not self._takes_tools,
            _NO_CALLS: calling and not self._takes_calls,
            _QUOTED: any(json.dumps(each, ensure_ascii=False) in text for each in arguments),
        }
        return [doubt for doubt, holds in found.items() if holds]

    def _with_content_it_takes(self, message: Message) -> Message:
        takes_parts = message["role"] in self._roles_with_parts
        return message if takes_parts else messages.with_parts_joined(message)

    @cached_property
    def _roles_with_parts(self) -> set[str]:
        """Other templates fail on a list of parts, print it as Python does, or leave it out."""
        words, found = "One part\nof text", set[str]()
        for role, order in _ORDERS.items():
            parts = [{"type": "text", "text": words}]
            sample = [{"role": r, "content": parts if r == role else "Hello"} for r in order]
            with contextlib.suppress(ChatError):
                if words in self._template.render(Conversation(sample)).text:
                    found.add(role)
        return found
