"""Showing what the model wrote."""

from spg_support.console import say


def excerpt(text: str, most: int = 400) -> str:
    """Model text on one line, with its control characters spelt out and any excess cut mid-way."""
    line = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
    if len(line) <= most:
        return line
    return f"{line[: most // 2]} [...] {line[-most // 2 :]}"


def show_rewards(problem: object, texts: list[str], rewards: list[float]) -> None:
    say(f"\nOne group, for {excerpt(str(problem))}")
    for text, reward in zip(texts, rewards):
        say(f"  reward {reward:5.2f}  {excerpt(text)}")
