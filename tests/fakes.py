"""Judges that test configs name."""

from torchtune_judges import Verdict


class ByColumn:
    """Gives the outcome in the row's `verdict` column. The smaller list of ids wins a pair."""

    def compare(self, rollouts):
        return [self.verdict(rollout) for rollout in rollouts]

    def verdict(self, rollout):
        outcome, (first, second) = rollout.prompt.columns.get("verdict", "pair"), rollout.completions
        return Verdict(outcome, int(second.token_ids < first.token_ids) if outcome == "pair" else None)
