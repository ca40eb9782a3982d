"""Judges that test configs name."""

from torchtune_judges import Verdict


class ByColumn:
    """Gives the outcome in the row's `verdict` column. The smaller list of ids wins a pair."""

    def compare(self, rollouts):
        return [self.verdict(rollout) for rollout in rollouts]

    def verdict(self, rollout):
        outcome, (first, second) = rollout.prompt.columns.get("verdict", "pair"), rollout.completions
        return Verdict(outcome, int(second.token_ids < first.token_ids) if outcome == "pair" else None)


def checked_length(prompts, rendered_prompts, completions, completion_ids, number, log_extra, **kwargs):
    """A reward that checks that each completion comes clean, beside its own prompt and row."""
    for prompt, rendered, [message], ids, n in zip(
        prompts, rendered_prompts, completions, completion_ids, number, strict=True
    ):
        assert prompt == f"Q{n}" and f"user\n{prompt}<|im_end|>" in rendered
        assert message["role"] == "assistant" and "<|" not in message["content"]
        assert 2 not in ids[:-1]
    lengths = [len(ids) for ids in completion_ids]
    log_extra("odd", [length % 2 == 1 for length in lengths])
    completion_ids[0].clear()  # training must not notice
    return lengths
