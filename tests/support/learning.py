"""A run that is long enough to learn, and the check that it did."""

from statistics import fmean


def assert_learns_to_be_brief(run):
    lengths = [line["completion_tokens"] for line in run.metrics]
    assert fmean(lengths[-3:]) < 0.6 * fmean(lengths[:3])


def learning_run(new_run, **keys):
    return new_run(batch_size=16, max_steps=30, epochs=20, **keys).set("optimizer.lr=1e-2")
