"""`check` on a classifier's labelled outputs: its outcomes, what it counts, and its command."""

import numpy as np
import pytest
from deployments import deploy, outputs, write
from synthetic import logits_and_labels

import surefoot
from surefoot import InputError
from surefoot.cli import main


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return deploy(tmp_path_factory.mktemp("deployed"), max_error=0.05)


@pytest.fixture
def check(run, tmp_path):
    return lambda *data, **options: surefoot.check(run, *data, history=tmp_path / "history.sqlite", **options)


def test_the_three_outcomes_and_their_exit_statuses(run, tmp_path, capsys):
    def command(*data):
        file = write(tmp_path / "new.csv", *data)
        return main(["check", str(run.folder), str(file), "--history", str(tmp_path / "h")]), capsys.readouterr().out

    status, said = command(*outputs(1, 30, signal=3))
    assert status == 0 and "more labels to tell" in said
    status, said = command(*outputs(2, 1000, signal=3))
    assert status == 0 and "The promise holds." in said
    status, said = command(*outputs(3, 500, signal=1.2))
    assert status == 1 and "The promise is broken." in said
    assert command(*outputs(4, 3000, signal=4))[0] == 1  # the alarm stays on
    (tmp_path / "bad.csv").write_text("logit_a,logit_b,label\n1,2,a\n")
    assert main(["check", str(run.folder), str(tmp_path / "bad.csv")]) == 2


def test_the_error_is_that_of_the_guards_own_answers(run, check):
    logits, labels = outputs(1, 700)
    answers = run.guard(logits)
    (status,) = check(logits, labels).promises
    assert status.labels == 700 and status.value < status.high
    assert status.value == pytest.approx((answers.label.numpy() != labels)[answers.accepted].mean())


def test_a_good_spell_does_not_hide_a_change(check):
    assert check(*outputs(1, 20_000, signal=3), date="2027-01-01").outcome == "holds"
    outcomes = [check(*outputs(day, 40, signal=1.5), date=f"2027-02-{day:02}") for day in range(2, 22)]
    (status,) = outcomes[-1].promises
    assert status.outcome == "broken" and status.value < 0.05 < status.recent
    assert "look worse than promised" in "".join(map(repr, outcomes)) and "from 2027-02-0" in repr(outcomes[-1])


def test_nothing_is_counted_twice(run, check):
    logits, labels = outputs(1, 300)
    assert check(logits[:200], labels[:200]).labels == 200
    assert check(logits[::-1].copy(), labels[::-1].copy()).labels == 100
    assert check(np.tile(outputs(2, 5)[0], (4, 1)), np.tile(outputs(2, 5)[1], 4)).labels == 5
    own = check(run.folder.parent / "held-out.csv")
    assert own.labels == 0 and own.promises[0].labels == 305 and "used by the guard's run" in own.notes[0]


def test_rounded_outputs_that_tie_are_different_images(check):
    logits, labels = outputs(1, 600)
    rounded = (logits / 3).round() * 3
    assert len(np.unique(rounded, axis=0)) < 300
    assert [check(rounded[part], labels[part]).labels for part in np.s_[:200, :400, 400:, :400]] == [200, 200, 200, 0]


def test_the_order_of_the_rows_changes_nothing(run, check):
    logits, labels = outputs(1, 2000)
    worst_last = np.argsort(logits.argmax(1) != labels, kind="stable")
    plain, ordered = (check(logits[rows], labels[rows], dry_run=True) for rows in (slice(None), worst_last))
    assert plain.outcome != "broken" and repr(plain.promises) == repr(ordered.promises)
    assert plain.page is None and not plain.history.exists()


def test_one_class_alone_is_no_test_of_the_error_unless_the_user_says_so(check):
    one_class = outputs(1, 200, signal=1.2, labels=np.zeros(200, int))
    with pytest.raises(InputError, match=r"chosen by class.*--representative"):
        check(*one_class)
    assert check().promises[0].labels == 0
    assert check(*one_class, representative=True).outcome == "broken"


def test_a_few_new_rows_need_not_hold_every_class(check, tmp_path):
    assert check(write(tmp_path / "two.csv", *outputs(1, 2, signal=9, labels=np.array([2, 2])))).promises[0].value == 0


def test_an_answer_to_an_unknown_class_is_wrong(check, tmp_path):
    file = write(tmp_path / "new.csv", *outputs(1, 100, signal=9, labels=np.arange(100) % 4 % 3))
    rows = file.read_text().splitlines()
    file.write_text("\n".join(row.replace("cat", "wolf") if at % 4 == 0 and at else row for at, row in enumerate(rows)))
    with pytest.raises(InputError, match=r"wolf.*--unknown"):
        check(file)
    assert check(file, unknown="wolf").promises[0].value == 0.25


def test_an_ensemble_takes_a_file_for_each_member(tmp_path):
    def members(seed):
        logits, labels = outputs(seed, 300)
        return [write(tmp_path / f"{seed}-{each}.csv", logits + outputs(each, 300, 0)[0], labels) for each in (7, 8)]

    run, new = surefoot.score(members(0), guard="ensemble", out=tmp_path / "run"), members(1)
    answers = run.guard(new)
    wrong = (answers.label.numpy() != outputs(1, 300)[1])[answers.accepted]
    assert surefoot.check(run, new).promises[0].value == pytest.approx(wrong.mean())
    with pytest.raises(InputError, match="one file for each member"):
        surefoot.check(run, new[0])


def test_one_bad_patient_is_one_piece_of_evidence(check, tmp_path):
    logits, labels = outputs(1, 300, signal=4)
    labels[:30] = (labels[:30] + 1) % 3
    patients = [f"p{row // 30}" for row in range(300)]
    assert check(write(tmp_path / "a.csv", logits, labels), dry_run=True).outcome == "broken"
    assert check(write(tmp_path / "a.csv", logits, labels, patient=patients)).outcome == "undecided"
    later = check(write(tmp_path / "b.csv", *outputs(2, 20), patient=["p0"] * 10 + ["new"] * 10))
    assert later.labels == 10 and "share a group" in later.notes[0]


def test_misses_are_tested_on_the_class_alone_but_not_on_accepted_images_alone(tmp_path):
    run = deploy(tmp_path, max_miss={"fox": 0.05})
    logits, labels = outputs(1, 400, signal=1.2, labels=np.full(400, 2))
    answers = run.guard(logits)
    with pytest.raises(InputError, match="accepts all"):
        surefoot.check(run, logits[answers.accepted], labels[answers.accepted], history=tmp_path / "other")
    result = surefoot.check(run, logits, labels)
    assert result.outcome == "broken" and result.history.parent == run.folder / "checks"
    assert result.promises[0].value == pytest.approx((answers.accepted & (answers.label != 2)).float().mean())


def test_the_error_at_a_prevalence_is_weighed_to_it(tmp_path):
    run = deploy(tmp_path, 4000, max_error=0.05, positive="fox", prevalence=0.02)
    logits, labels = outputs(1, 3000)
    answers, weights = run.guard(logits), np.where(labels == 2, 0.02 / (labels == 2).sum(), 0.98 / (labels < 2).sum())
    wrong, accepted = answers.label.numpy() != labels, answers.accepted.numpy()
    result = surefoot.check(run, logits, labels)
    assert wrong[accepted].mean() > 0.07 and result.outcome != "broken"
    assert result.promises[0].value == pytest.approx(np.average(wrong[accepted], weights=weights[accepted]))


def test_a_promise_within_slices_is_tested_in_each(tmp_path):
    run = deploy(tmp_path, 4000, {"site": ["north", "south"] * 2000}, max_error=0.05, by="site", promise_on=["site"])
    good, bad = outputs(1, 3000, signal=4), outputs(2, 300, signal=1)
    both = map(np.concatenate, zip(good, bad, strict=True))
    result = surefoot.check(run, write(tmp_path / "new.csv", *both, site=["north"] * 3000 + ["South"] * 300))
    assert [(each.metric.split()[-1], each.outcome, each.labels) for each in result.promises] == [
        ("answered_error", "holds", 3300),
        ("north", "holds", 3000),
        ("south", "broken", 300),
    ]


def test_a_guard_without_a_promise_is_followed_all_the_same(tmp_path):
    result = surefoot.check(deploy(tmp_path, 300), *outputs(1, 300, signal=1))
    assert result.outcome == "no promise" and result.promises[0].value > 0.1 and "In the run it was" in repr(result)


def test_the_page_keeps_names_as_text_and_holds_no_path(check, tmp_path):
    page = check(write(tmp_path / "<b>new.csv", *outputs(1, 200))).page.read_text()
    assert "&lt;b&gt;new.csv" in page and "<b>new" not in page and str(tmp_path) not in page
    assert all(f"<b>{title}</b>" in page for title in ("Error", "Share answered", "Drift", "Class mix"))


def test_the_share_accepted_is_exact_where_only_a_sample_of_the_answers_is_stored(tmp_path):
    guard = surefoot.score(*logits_and_labels(sharpness=2), out=tmp_path / "run", progress=False).guard
    logits, labels = logits_and_labels(9000, sharpness=2, seed=1)
    (period,) = surefoot.check(tmp_path / "run", logits, truth=labels, progress=False).periods
    assert (period.images, period.answered) == (9000, pytest.approx(guard(logits).accepted.double().mean().item()))
