"""Preference pairs: finding the prompt that two answers share, and fitting both to a length."""

from collections.abc import Sequence
from itertools import takewhile
from typing import Any

import numpy as np

from batchwire_proto.nesting import Array
from batchwire_proto.tokens import IGNORED, SIDES
from batchwire_service.config.tokenizing import PROMPT
from batchwire_service.ingest.chat.messages import ASSISTANT, ChatError, Message, Said

_NO_PROMPT = (
    "'chosen' and 'rejected' begin with no common prompt. If it has a column of its own, "
    f"`rename` that to {PROMPT!r}"
)


def split(prompt: Said | None, chosen: Said, rejected: Said) -> tuple[Said, list[Said]]:
    """A pair's prompt and its two answers. The prompt is given, or both sides begin with it."""
    if isinstance(chosen, str) and isinstance(rejected, str):
        if prompt:
            return prompt, [chosen, rejected]
        # Most tokenizers join a space to the word after it.
        if not (prompt := chosen[: _shared(chosen, rejected)].removesuffix(" ")):
            raise ChatError(_NO_PROMPT)
        return prompt, [chosen[len(prompt) :], rejected[len(prompt) :]]
    if isinstance(chosen, str) or isinstance(rejected, str):
        raise ChatError("one of 'chosen' and 'rejected' is messages, and the other text")
    common = chosen[: _shared(chosen[:-1], rejected[:-1])]
    if not prompt or _repeats(common, prompt):
        prompt, chosen, rejected = common, chosen[len(common) :], rejected[len(common) :]
    for name, answer in zip(SIDES, (chosen, rejected), strict=True):
        if answer[0]["role"] != ASSISTANT or answer[0].get("weight") == 0:
            raise ChatError(
                f"{name!r} has an unlearned {answer[0]['role']} message before its answer. Both "
                f"sides must answer one prompt: the column {PROMPT!r}, or the messages that both "
                "begin with"
            )
    if not prompt:
        raise ChatError(_NO_PROMPT)
    return prompt, [chosen, rejected]


def fitted(
    sides: Sequence[tuple[Array, Array]], most: int | None, start: Sequence[int]
) -> list[tuple[Array, Array]]:
    """Both sides' tokens and labels, without the prompt's oldest tokens if that makes room.

    The prompt ends where the sides' tokens first differ, or where either is first learned. Both
    are learned from there, so that their likelihoods follow the same tokens. The prompt keeps at
    least half of `most` tokens, among them any `start` tokens that it begins with, so the ends of
    long answers may still have to go.
    """
    firsts = [int(np.argmax(labels != IGNORED)) for _, labels in sides]
    chosen, rejected = (tokens[: min(firsts)].tolist() for tokens, _ in sides)
    prompt = _shared(chosen, rejected)
    for (tokens, labels), first in zip(sides, firsts, strict=True):
        labels[prompt:first] = tokens[prompt:first]
    if most is None:
        return list(sides)
    kept = _shared(chosen, start)
    excess = min(max(len(tokens) for tokens, _ in sides) - most, prompt - max(kept, most // 2))
    dropped = slice(kept, kept + max(0, excess))
    return [(np.delete(tokens, dropped), np.delete(labels, dropped)) for tokens, labels in sides]


def _shared(one: Sequence[Any], other: Sequence[Any]) -> int:
    """How many items both begin with."""
    return sum(takewhile(bool, (a == b for a, b in zip(one, other, strict=False))))


def _repeats(messages: list[Message], prompt: Said) -> bool:
    """Whether these messages hold all of a prompt."""
    if isinstance(prompt, str):
        texts = (each.get("content") for each in messages)
        return any(isinstance(text, str) and prompt.strip() in text for text in texts)
    return all(each in messages for each in prompt)
