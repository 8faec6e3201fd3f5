"""report.html, verdict.json and comparisons can be sent on: they hold no test image, name of one or absolute path."""

import html
import json
import re
import shutil
import subprocess
from dataclasses import replace

import pytest
from report.runs import calibrated
from synthetic import colour_net, write_folders

import surefoot

PRIVATE = re.compile(r"data:image/(png|jpeg)|Roe|Ward|secret")
MARKUP = "<img src=x onerror=document.body.remove()>"


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    root = tmp_path_factory.mktemp("secret") / "Ward 7 scans"
    test, unknown = write_folders(root / "test", 8), write_folders(root / "odd", 2, seed=5)
    for number, file in enumerate(sorted(test.rglob("*.png"))):
        file.rename(file.with_name(f"Jane Roe {number} {MARKUP}.png"))
    for folder in list(unknown.iterdir()):
        folder.rename(folder.with_name(f"John Roe {folder.name}"))
    model = colour_net()
    model[8].weight.data = model[8].weight.data.flip(0)  # so that there are mistakes to show
    options = {"mean": 0, "std": 1, "methods": "vanilla", "shifts": "noise=0.1", "progress": False}
    return surefoot.audit(model, test, ood=unknown, out=root / "run", **options)


def read(path):
    return path.read_text(encoding="utf-8")


def test_the_files_that_are_sent_on_hold_nothing_private(results, tmp_path):
    comparison = surefoot.compare([results, results], tmp_path / "both.html")
    for file in (results.folder / "report.html", results.folder / "verdict.json", comparison):
        assert not PRIVATE.search(read(file)), file.name
    assert {found[0] for found in PRIVATE.finditer(read(results.folder / "report-examples.js"))} >= {"Roe", "secret"}


def test_embedding_is_a_choice_and_a_notebook_shows_the_examples(results, tmp_path):
    results.save(tmp_path)
    results.save(tmp_path, embed_examples=True)
    assert not (tmp_path / "report-examples.js").exists()
    for page in (read(tmp_path / "report.html"), html.unescape(results._repr_html_())):
        assert "data:image/png" in page and "Jane Roe" in page and "<script" not in page
    assert not PRIVATE.search(read(tmp_path / "verdict.json"))


def test_the_setting_embeds_too(tmp_path):
    surefoot.score(*calibrated(50), kind="logits", methods="vanilla", settings={"embed_examples": True}, out=tmp_path)
    assert "mistakes of your model" in read(tmp_path / "report.html")


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("Two are unreadable, such as Jane Roe.PNG, and were left out.", "such as [name withheld], and were left out."),
        ("cats/Roe_1.jpg and Roe.nii.gz have no label.", "[name withheld] and [name withheld] have no label."),
        ("The truth is /secret/place/1st_manual.", "The truth is .../1st_manual."),
        (r"It read C:\secret\labels.csv (twice).", "It read .../labels.csv (twice)."),
        ("It read /secret/Ward 7/masks/new as 0/1 masks.", "It read .../new as 0/1 masks."),
        ("The masks are the .png files in labels/val.", "The masks are the .png files in labels/val."),
    ],
)
def test_warnings_and_notes_lose_their_names_and_paths(results, tmp_path, text, shown):
    command = (
        "surefoot audit /secret/net.py:build '/secret/Ward 7/images' --weights=/secret/a.pt --set task.masks=/secret/m"
    )
    findings = replace(results.findings, warnings=(text,), notes=(text,), input_notes=(text,), command=command)
    replace(results, findings=findings).save(tmp_path)
    page = html.unescape(read(tmp_path / "report.html"))
    assert shown in page and shown in json.loads(read(tmp_path / "verdict.json"))["warnings"][0]
    assert "surefoot audit .../net.py:build .../images --weights=.../a.pt --set task.masks=.../m" in page
    assert not PRIVATE.search(page)


def test_an_image_that_a_warning_names_without_its_extension_is_withheld(tmp_path):
    for folder in ("images", "labels", "found"):
        (tmp_path / folder).mkdir()
    for number, image in enumerate(sorted(write_folders(tmp_path / "photos", 4).rglob("*.png"))):
        image.rename(tmp_path / f"images/Roe {number}.png")
        (tmp_path / f"labels/Roe {number}.txt").write_text("0 0.5 0.5 0.4 0.4\n")
        if number % 2:
            (tmp_path / f"found/Roe {number}.txt").write_text("0 0.5 0.5 0.4 0.4 0.9\n")
    (tmp_path / "data.yaml").write_text("val: images\nnames: [cell]\n")
    results = surefoot.score(tmp_path / "found", tmp_path / "data.yaml", methods="vanilla", out=tmp_path / "run")
    assert "such as Roe" in results.verdict
    for name in ("report.html", "verdict.json"):
        assert "such as [name withheld]" in read(results.folder / name) and "Roe" not in read(results.folder / name)


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs a browser")
def test_a_browser_shows_the_examples_in_the_runs_folder_only(results, tmp_path):
    def shown(page):
        offline = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
        options = [
            "--headless",
            "--no-sandbox",
            "--disable-gpu",
            "--no-first-run",
            f"--user-data-dir={tmp_path / 'user'}",
        ]
        command = ["chromium", *offline, *options, "--dump-dom", page.as_uri()]
        return subprocess.run(command, capture_output=True, encoding="utf-8", check=True, timeout=120).stdout

    at_home = shown(results.folder / "report.html")
    assert '<img src="data:image/png' in at_home
    assert html.escape(MARKUP) in at_home and MARKUP not in at_home

    other = surefoot.score(*calibrated(50), kind="logits", methods="vanilla", out=tmp_path / "other")
    sent = shown(shutil.copy(results.folder / "report.html", other.folder / "sent.html"))
    assert results.verdict.splitlines()[0] in sent and not PRIVATE.search(sent)
