"""The scores by name."""

from surefoot.posthoc.scores.gate import Gate
from surefoot.posthoc.scores.score import Score

SCORES: dict[str, type[Score]] = {score.name: score for score in (Gate,)}
