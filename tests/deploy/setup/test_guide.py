"""The guide in a site's folder."""

import shlex

import pytest
import typer
import yaml

from fedsift import cli, deploy
from fedsift.deploy.folder.manifest import Manifest, SiteEntry
from fedsift.deploy.setup.guide import GUIDE_FILE, guide_text

MAX_LINES = 60  # of a printed page
MAX_WIDTH = 88


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    out = tmp_path_factory.mktemp("guide") / "mine"
    deploy.init(out=out, label="diagnosis", remote=["St Mary", "b"], address="fl.example.org")
    return out / "sites/St Mary"


def commands_in(home):
    """Return the words of each command, without the remark after it."""
    lines = (home / GUIDE_FILE).read_text("utf-8-sig").splitlines()
    return [shlex.split(line, comments=True) for line in lines if line.startswith("    ")]


def test_each_site_gets_one_page_that_is_filled_in(home):
    text = (home / GUIDE_FILE).read_text("utf-8-sig")
    for words in ('"St Mary"', "fl.example.org:9092", 'array "diagnosis"', "your table", ".npz"):
        assert words in " ".join(text.split())
    assert len(text.splitlines()) <= MAX_LINES
    assert max(map(len, text.splitlines())) <= MAX_WIDTH
    assert not (home.parents[1] / GUIDE_FILE).exists()


def test_every_fedsift_command_exists_with_its_options(home):
    commands = [words[1:] for words in commands_in(home) if words[0] == "fedsift"]
    assert len(commands) == 7
    for words in commands:
        command = typer.main.get_command(cli.app)
        while hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        assert not command.hidden
        command.make_context("fedsift", words)  # which raises at an unknown or a missing option


def test_the_compose_file_has_the_services_that_it_names(home):
    services = yaml.safe_load((home / "docker-compose.yml").read_text())["services"]
    (review,) = [words for words in commands_in(home) if words[:3] == ["docker", "compose", "run"]]
    assert {"fedsift", review[-2]} <= set(services)


def test_it_promises_no_masks_that_the_site_does_not_require():
    site = SiteEntry(name="{a}", folder=".", data="data", require={"privacy.level": "open"})
    text = " ".join(guide_text(Manifest(sites=[site])).split())
    assert "may see this site's own sums" in text
    assert "a folder of images for each class" in text
