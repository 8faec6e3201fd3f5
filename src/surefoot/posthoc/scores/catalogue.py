"""The scores by name."""

from surefoot.posthoc.scores.score import Score

SCORES: dict[str, type[Score]] = {}
