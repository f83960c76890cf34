"""Runs the commands and the Python in the manual, each page from the top in a folder that has only the samples."""

import os
import re
import shutil
import subprocess
import sys

import pytest
from harness import BINARY, ROOT

MANUAL = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PAGES = [*MANUAL, ROOT / "CONTRIBUTING.md"]
# Building, installing, testing and timing the project itself is left to the scripts that do it.
SET_UP = re.compile(r"^(\w+=\S+ )*(cargo|pip|converter-tests/).*\n", re.MULTILINE)
# A line that ends so shows a check that fails.
FAILING = re.compile(r"^(.*?) +# exits with (\d)$", re.MULTILINE)


def blocks(page):
    return re.findall(r"^```(sh|python)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def script(code):
    code = SET_UP.sub("", code.replace("cargo run --release --", "tf2lite"))
    return FAILING.sub(r"{ \1 && exit 99; } || test $? = \2", code)


@pytest.mark.parametrize("page", [page for page in MANUAL if blocks(page)], ids=lambda page: page.name)
def test_examples_run(page, tmp_path):
    shutil.copytree(ROOT / "models", tmp_path / "models")
    subprocess.run(["git", "init", "--quiet"], cwd=tmp_path, check=True)
    environment = os.environ | {"PATH": f"{BINARY.parent}{os.pathsep}{os.environ['PATH']}"}
    for language, code in blocks(page):
        command = ["bash", "-euc", script(code)] if language == "sh" else [sys.executable, "-c", code]
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=120)
        assert done.returncode == 0, f"{code}\n{done.stdout}{done.stderr}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists(), file
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings], anchor


def test_every_flag_in_the_manual_exists():
    helps = [
        subprocess.check_output([BINARY, command, "--help"], text=True) for command in ("convert", "diff", "inspect")
    ]
    known = set(re.findall(r"--[a-z-]+", " ".join(helps)))
    for page in set(MANUAL) - {ROOT / "docs/migrating.md"}:
        assert set(re.findall(r"`(--[a-z-]+)[ `]", page.read_text())) <= known, page.name


def test_the_common_flags_fit_on_a_screen():
    narrow = os.environ | {"COLUMNS": "80"}
    lines = subprocess.check_output([BINARY, "convert", "-h"], text=True, env=narrow).splitlines()
    assert len(lines) <= 24 and max(map(len, lines)) <= 80
    assert any("--quantize" in line for line in lines)
