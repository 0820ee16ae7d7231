"""From a conversation to its text and learned spans, with the template that suits it."""

from batchwire_service.config.tokenizing import TokenizeSettings
from batchwire_service.core.errors import DataError
from batchwire_service.ingest.chat.accounting import Accountant, LossError
from batchwire_service.ingest.chat.control import Marker
from batchwire_service.ingest.chat.forms import Forms
from batchwire_service.ingest.chat.messages import ChatError, Conversation, Span
from batchwire_service.ingest.chat.template import OTHER_TEMPLATE, RejectionError, Template
from batchwire_service.ingest.chat.turns import Turns
from batchwire_service.ingest.tokenizer import DEFAULT, TOOL_USE, Tokenizer


class Formatter:
    """Renders conversations, and counts those that teach a model no way to stop."""

    def __init__(self, tokenizer: Tokenizer, settings: TokenizeSettings) -> None:
        if DEFAULT not in tokenizer.templates:
            raise DataError(
                f"The tokenizer {settings.tokenizer!r} has no default chat template. Name that of "
                "an instruction-tuned model, or give a Jinja file with `tokenize.chat_template`."
            )
        self._unended = 0
        name = settings.chat_template or f"the chat template of {settings.tokenizer!r}"
        self._formats = {
            kind: _Format(tokenizer.templates[kind], name, tokenizer)
            for kind in (DEFAULT, TOOL_USE)
            if kind in tokenizer.templates
        }

    def __call__(self, conversation: Conversation) -> tuple[str, list[Span]]:
        for_tools = conversation.tools is not None and TOOL_USE in self._formats
        chosen = self._formats[TOOL_USE if for_tools else DEFAULT]
        text, spans = chosen.render(conversation)
        if not spans:
            roles = ", ".join(dict.fromkeys(each["role"] for each in conversation.messages))
            raise ChatError(
                "there is nothing to learn, since no turn is the assistant's, outside the prompt "
                f"and not marked as unlearned (the roles are {roles})"
            )
        self._unended += not chosen.turns.is_ended(text, spans[-1])
        return text, spans

    def warnings(self) -> dict[str, int]:
        warning = (
            "of the conversations have a learned turn that ends with no special token, so a model "
            "may not learn to stop. The chat template should end each turn with one, within any "
            "{% generation %} block."
        )
        return {warning: self._unended}


class _Format:
    """One template, with the parts that render a conversation by it and label the result."""

    def __init__(self, source: str, name: str, tokenizer: Tokenizer) -> None:
        template = Template(source, tokenizer.special_tokens, name)
        self._forms, self._accountant = Forms(template), Accountant(template)
        added = [token.content for token in tokenizer.backend.get_added_tokens_decoder().values()]
        self.turns = Turns(template, added, tokenizer.end_token)
        self._mark = None
        if tokenizer.sanitizes:
            self._mark = Marker(tokenizer.control_tokens(template.literals))

    def render(self, stored: Conversation) -> tuple[str, list[Span]]:
        """The text and learned spans of the first form of which the template loses nothing."""
        if self._mark:
            stored = Conversation(*map(self._mark, stored))
        errors = []
        for form in self._forms(stored):
            try:
                rendered, places = self._accountant.render(form)
            except ChatError as error:
                errors.append(error)
            else:
                return self.turns.learned(form, rendered, places)
        if losses := [error for error in errors if isinstance(error, LossError)]:
            raise min(losses, key=lambda loss: loss.count)
        reason = next((e for e in reversed(errors) if isinstance(e, RejectionError)), errors[0])
        raise ChatError(f"{reason}. {OTHER_TEMPLATE}, or change the messages to suit this one")
