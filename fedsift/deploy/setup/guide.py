"""The one-page guide in a site's folder, for someone who is no programmer.

It is plain text, which opens with a double click everywhere. Each command has a line of its own.
"""

import textwrap
from pathlib import Path

from fedsift.config.sources import gather
from fedsift.deploy.folder.manifest import Manifest, SiteEntry

GUIDE_FILE = "README.txt"

_WIDTH = 88
_COMMAND_INDENT = "    "

_TEXT = """\
FEDSIFT AT THE SITE {name}

Several sites train one model together, through the server at {address}. Each gets the model, \
and a list of its own labels that may be wrong. Your rows, and that list, stay here. What leaves \
is the names of columns, labels and common categories, counts, scores, and sums over many rows. \
{masks} Never send anyone your data, or the folders keys and runs.

Type the commands in a terminal, in this folder.
With Docker, type "docker compose run --rm" before each, unless it has a Docker form.
Without Docker, you need Python 3.11 or later. Install fedsift once:
    pip install ./image

1. YOUR FILES. {data} Then check them. This sends none of your data.
    fedsift deploy check .

2. START, and leave the computer on. The server's operator starts the runs.
    fedsift deploy up .                    # Ctrl-C stops it
    docker compose up --build --detach     # with Docker
    docker compose down                    # stops it, with Docker
See who is connected, and how far the run is (in a second terminal):
    fedsift deploy status .

3. THE RESULTS are in runs/main, or under the run's name that status shows. Open audit.html there \
first. To decide on the doubtful labels in your browser:
    fedsift review runs/main
    docker compose run --rm --service-ports review runs/main     # with Docker
To use the model on new rows, put them in this folder, but not with your training data:
    fedsift predict runs/main new.csv --out predictions.csv

4. KEYS. To have a key that only you know, make one. Send the operator the new file that \
ends in .pub. You will get roster.txt back.
    fedsift deploy key .
Whenever you get roster.txt, the list of all sites, save it here and take it up. First \
compare the fingerprint that this shows with the other sites', by telephone.
    fedsift deploy accept . roster.txt

5. IF SOMETHING FAILS, run check and status, and do what they say. If the server cannot be \
reached, ask its operator whether it runs, and your IT staff to allow outgoing connections to \
{address}. For anything else, tell the operator your site's name, the time and the message. The \
check and the log may quote your data, so read them before you pass them on. The log is in the \
site's terminal. With Docker:
    docker compose logs
"""


def write_guide(folder: Path, manifest: Manifest) -> None:
    """Write the guide into a site's folder. The server's folder gets none."""
    if manifest.server:
        return
    # Older versions of Windows' Notepad need the byte order mark.
    (folder / GUIDE_FILE).write_text(guide_text(manifest), "utf-8-sig")


def guide_text(manifest: Manifest) -> str:
    """Return the guide for the site of a site's own manifest."""
    site = manifest.sites[0]
    required = gather(site.require)
    text = _TEXT.format(
        name=f'"{site.name}"',
        address=f"{manifest.host}:{manifest.port}",
        masks=_masks_sentence(required.get("privacy.level")),
        data=_data_sentences(site, str(required.get("data.label", ""))),
    )
    return "".join(f"{_wrapped(line)}\n" for line in text.splitlines())


def _wrapped(line: str) -> str:
    if line.startswith(_COMMAND_INDENT):
        return line
    return textwrap.fill(line, _WIDTH, break_long_words=False, break_on_hyphens=False)


def _masks_sentence(level: object) -> str:
    if level == "masked":
        return "The sums are masked: the server sees only their total over the sites."
    if level == "auto":
        return (
            "The server sees only the sums' total over the sites, unless it picks a method that "
            "needs yours. The results say which."
        )
    return "The server may see this site's own sums, which can give rows away."


def _data_sentences(site: SiteEntry, label: str) -> str:
    """Say where the files go. The label's setting is all that a site knows of their kind."""
    if label in ("", "top"):
        content = "a folder of images for each class"
        labels = ""
    else:
        content = "your table (CSV, Excel or the like) with the other sites' columns"
        labels = f" The labels are in {_label_place(label)}."
    if Path(site.data).is_absolute():
        return f"This site reads {site.data}.{labels}"
    arrays = "the .mat or .npz file that was agreed"
    return f'Into the folder "{site.data}", put {content}, or {arrays}.{labels}'


def _label_place(label: str) -> str:
    if label.isdecimal():
        return f"column number {label}"
    return f'the column or array "{label}"'
