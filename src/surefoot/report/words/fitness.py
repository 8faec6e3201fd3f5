"""Whether the model is fit for use, in words."""

from surefoot.core.errors import some
from surefoot.engine.findings import Findings
from surefoot.report.assessment.action import Action
from surefoot.report.assessment.classes import ALMOST_NEVER, ClassResult, member_units
from surefoot.report.assessment.commands import takes_images
from surefoot.report.assessment.fitness import Fitness, is_near_chance
from surefoot.report.assessment.screening import screening_result
from surefoot.report.glossary import NUMBER, SHARE
from surefoot.report.words.screening import finds_and_clears, model_figures
from surefoot.report.words.wording import Point, Tone, listed, plain, quoted, sentences

_NO_BETTER = "is no better than always giving the commonest answer"
_ABOUT_EVEN = 1.2  # The largest class is at most this many times the average one.
_RARE = 0.2  # Below this prevalence, accuracy is mostly about the images that are not looked for.


def fault_clause(findings: Findings, fitness: Fitness) -> str:
    """Say what is wrong with the answers, to follow "Your model" in the headline. It is empty if nothing is."""
    if fitness.state == "wrong_preprocessing":
        better = "does much better when its images are prepared differently"
        return f"{_guesses(findings)}, but {better}" if is_near_chance(findings) else better
    if fitness.state == "wrong_class_order":
        return "seems to have its classes in another order than the labels"
    clauses = [_never_finds(fitness.never_found)] if fitness.never_found else []
    if fitness.state == "guessing":
        clauses.insert(0, _guesses(findings))
    elif fitness.state == "weak_class" and fitness.weakest:
        result = fitness.weakest.result
        clauses.append(f"misses {result.missed:.0%} of the “{result.name}” {member_units(findings)}")
    if fitness.state == "no_better_than_commonest":
        clauses.append(_NO_BETTER)
    return ", and ".join(clauses)


def _never_finds(results: list[ClassResult]) -> str:
    never = [result.name for result in results if result.recall.value == 0]
    hardly = [result.name for result in results if result.recall.value > 0]
    parts = (
        never and f"never finds {quoted(never, 8, 'or')}",
        hardly and f"almost never finds {quoted(hardly, 8, 'or')}",
    )
    return ", and ".join(part for part in parts if part)


def _guesses(findings: Findings) -> str:
    chance, row = findings.profile.chance or 0, plain(findings.profile.telltale or findings.profile.quality)
    return f"does {'no' if findings.estimate(row.name).value <= chance else 'little'} better than guessing"


def quality_clause(findings: Findings) -> str:
    """Say how good the answers are, to follow "Your model" in the headline."""
    dice, recall, accuracy = (findings.estimate(name) for name in ("dice", "recall", "accuracy"))
    if dice.defined:
        return f"draws masks that overlap the true ones with a Dice of {dice.value:.2f} out of 1"
    if (result := screening_result(findings)) and result.prevalence < _RARE and (found := finds_and_clears(result)):
        return found
    if findings.profile.selective and recall.defined:
        return f"finds {SHARE.show(recall.value)} of the {findings.profile.truths or member_units(findings)}"
    return (
        f"is right on {SHARE.show(accuracy.value)} of {findings.profile.units}"
        if accuracy.defined
        else "gave no answers"
    )


def fitness_point(findings: Findings, fitness: Fitness, action: Action | None) -> Point:
    # Masks are judged by their overlap, which the commonest answer cannot reach.
    is_proven = fitness.commonest is None or fitness.commonest.beaten or findings.estimate("dice").defined
    tone: Tone = "bad"
    if fitness.seems_misloaded:
        lead = "Not as it was loaded."
    elif fitness.state == "no_better_than_commonest":
        lead = "No."
    elif fitness.never_found:
        lead = f"Not for {quoted([result.name for result in fitness.never_found], 3, 'or')}."
        lead = lead if len(fitness.never_found) <= 3 else f"Not for {len(fitness.never_found)} of its classes."
    elif fitness.state == "weak_class" and fitness.weakest:
        lead = f"Not for “{fitness.weakest.result.name}”."
    elif action and action.kind != "use_guard":
        lead = "Not yet, for the reason given under “What to do”."
    elif is_proven and findings.estimate(findings.profile.quality).defined:
        lead, tone = "Yes, if these figures are good enough for your task.", "good"
    else:
        lead, tone = "Judge it class by class.", "plain"
    parts = _quality(findings, fitness), _by_class(findings, fitness)
    text = sentences(*(reversed(parts) if fitness.never_found else parts))
    if not fitness.never_found and (result := screening_result(findings)) and (figures := model_figures(result)):
        text = sentences(parts[0], figures, parts[1] if len(fitness.classes) > 2 else "")  # they give both recalls
    return Point("Is it fit for use?", text, tone=tone, lead=lead)


def _quality(findings: Findings, fitness: Fitness) -> str:
    dice, recall, accuracy = (findings.estimate(name) for name in ("dice", "recall", "accuracy"))
    units, said = findings.profile.units, []
    if dice.defined:
        said.append(
            f"For the average class, its masks and the true ones share {dice.value:.0%} of their area: "
            f"a Dice score of {NUMBER.quote(dice)}."
        )
    if findings.profile.selective and recall.defined:
        right = f", and {SHARE.quote(accuracy)} of its {units} are right" if accuracy.defined else ""
        said.append(
            f"It finds {SHARE.quote(recall)} of all {findings.profile.truths or member_units(findings)}{right}."
        )
    elif accuracy.defined:
        said.append(f"It is right on {SHARE.quote(accuracy)} of {units}.")
    if commonest := fitness.commonest:
        is_weakest = fitness.weakest is not None and fitness.weakest.result.name == commonest.name
        # Among classes of much the same size, or beside the weakest class, the name would only suggest a connection.
        if commonest.accuracy * len(fitness.classes) < _ABOUT_EVEN or (is_weakest and commonest.beaten):
            always = "Always giving the commonest answer"
        else:
            always = f"Always giving the commonest answer, “{commonest.name}”,"
        said.append(f"{always} would be right on {SHARE.show(commonest.accuracy)}" + ("." if commonest.beaten else ","))
        if not commonest.beaten:
            said.append("so its accuracy says little.")
    return sentences(*said)


def _by_class(findings: Findings, fitness: Fitness) -> str:
    units, unfound = member_units(findings), fitness.never_found
    if len(unfound) > 3:
        how_many = "none" if unfound[-1].recall.value == 0 else f"under {ALMOST_NEVER:.0%}"
        return f"It finds {how_many} of the {units} of each of {quoted([result.name for result in unfound], 12)}."
    if unfound:
        return f"It finds {listed([_found_of(result, units) for result in unfound])}."
    if len(fitness.classes) < 2:
        return ""
    if fitness.weakest is None:
        return "There are too few images of each class to name the weakest."
    result = fitness.weakest.result
    if result.recall.value == 1:
        return ""
    share = f"{SHARE.quote(result.recall)} of its {result.support:,} {units}"
    if fitness.weakest.stands_out:
        return f"Its weakest class is “{result.name}”: it finds {share}."
    return f"It does worst on “{result.name}”, though that may be chance: it finds {share}."


def _found_of(result: ClassResult, units: str) -> str:
    """Give a phrase such as: 0 of the 69 “platelet” objects."""
    return f"{round(result.recall.value * result.support):,} of the {result.support:,} “{result.name}” {units}"


def loading_checks(findings: Findings, fitness: Fitness) -> tuple[str, tuple[str, ...]]:
    """Say why the model seems to have been loaded wrongly, and list what to check."""
    if fitness.state == "wrong_preprocessing":
        return "The warning above names the preprocessing that works better, and the option that gives it.", ()
    if fitness.swaps:
        swaps = some([f"“{truth}” as “{answer}”" for truth, answer in fitness.swaps], 3)
        mend = "Put the model's class names in the order of its training (an audit's --classes), or correct the labels."
        if not takes_images(findings):
            mend = "Name each column of outputs after its class, as in prob_cat, or correct the labels."
        return f"It mostly answers {swaps}. {mend}", ()
    chance, row = findings.profile.chance, plain(findings.profile.telltale or findings.profile.quality)
    figure = row.show(findings.estimate(row.name).value) + (
        f", and guessing gives {row.show(chance)}" if chance else ""
    )
    causes = (
        "The classes are in another order, or have other names, than in training.",
        "The images are normalised differently than in training.",
        "The weights are the wrong ones, or untrained.",
        "The resize or crop cuts off what matters.",
        *findings.profile.pitfalls,
    )
    return f"Its {row.phrase} is {figure}. Until that is explained, the rest says little. The usual causes are:", causes
