"""Between text and tokens: how a prompt begins, and where a completion ends."""

import re
from typing import Protocol

END = re.compile(r"<\|(?:endoftext|eot_id)\|>")  # LLaDA's EOS, and its end of turn


class Tokenizer(Protocol):
    """The part of a transformers tokenizer that we use. One with a template can apply it too."""

    chat_template: str | None

    def encode(self, text: str, add_special_tokens: bool) -> list[int]: ...

    def decode(self, ids: list[int]) -> str: ...


def encode_prompt(tokenizer: Tokenizer, text: str) -> list[int]:
    """Tokenise a message as the user's turn of a chat, if the model has a template for one."""
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": text}]
        apply_template = tokenizer.apply_chat_template  # type: ignore[attr-defined]
        text = apply_template(chat, add_generation_prompt=True, tokenize=False)
    return tokenizer.encode(text, add_special_tokens=False)


def prompt_fits(tokenizer: Tokenizer, text: str, room: int) -> bool:
    """Whether a prompt takes at most `room` tokens."""
    # Tokenising is slow and seldom needed: a token holds at least a byte, and a template adds
    # under 200.
    if len(text.encode(errors="replace")) + 200 <= room:
        return True
    return len(encode_prompt(tokenizer, text)) <= room


def valid_tokens(tokens: list[int], eos_id: int) -> list[int]:
    """The tokens through the first EOS. A diffusion model also fills the positions after it."""
    if eos_id not in tokens:
        return tokens
    return tokens[: tokens.index(eos_id) + 1]


def before_end(text: str) -> str:
    """The part of a model's text that counts: all that comes before it first says it is done."""
    return END.split(text)[0]


def decode_completion(tokenizer: Tokenizer, tokens: list[int], eos_id: int) -> str:
    """The text that a completion's valid tokens spell, without the tokens that end it."""
    return before_end(tokenizer.decode([token for token in tokens if token != eos_id]))
