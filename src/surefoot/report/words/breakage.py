"""Where the model breaks, in words: under shifts, and on inputs that it never learned."""

from surefoot.engine.findings import Findings
from surefoot.report.assessment.commands import takes_images
from surefoot.report.words.shifts import break_sentence, break_summary, under_shift
from surefoot.report.words.unknowns import on_unknowns
from surefoot.report.words.wording import Point, Tone, listed, sentences

_LABEL = "Where does it break?"


def breakage_point(findings: Findings) -> Point:
    breaks, holds = under_shift(findings)
    unknowns = on_unknowns(findings)
    if not findings.sweeps and not unknowns:
        how = "--shifts tries noise and blur" if takes_images(findings) else "surefoot audit tries noise and blur"
        text = f"Only clean images of its own classes were tried. The option --ood adds other classes, and {how}."
        return Point(_LABEL, text, lead="That was not tested.")
    places = [f"under {listed([found.sweep.shift for found in breaks])}"] if breaks else []
    if any(point.tone == "bad" for point in unknowns):
        places.append("on classes that it never learned")
    tone: Tone = "bad" if places else "plain"
    lead = f"It breaks {', and '.join(places)}." if places else "Nothing that was tried clearly breaks it."
    text = sentences(break_summary(breaks), holds, *(point.text for point in unknowns))
    evidence = [break_sentence(found) for found in breaks if len(found.harmed) > 1]
    evidence += [line for point in unknowns for line in point.evidence]
    return Point(_LABEL, text, tone=tone, lead=lead, evidence=tuple(evidence))
