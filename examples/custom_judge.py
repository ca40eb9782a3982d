"""A complete judge: one class with one method. The other keys of its YAML block reach the constructor."""


class PlainWords:
    """Prefers the completion with the smaller share of long words."""

    def __init__(self, long_word: int = 8) -> None:
        self.long_word = long_word

    def judge(self, prompt: str, candidates: list[str]) -> int:
        shares = [self.share_of_long_words(text) for text in candidates]
        return shares.index(min(shares))

    def share_of_long_words(self, text: str) -> float:
        words = text.split()
        # An empty answer must not win, or the policy will find that out.
        return sum(len(word) >= self.long_word for word in words) / len(words) if words else 1.0
