"""Build the Dockerfile, and run the compose files with Docker Compose on podman.

It needs root, docker-compose 2 or later, and Debian's podman, runc, netavark, aardvark-dns and
mmdebstrap. Only ``fetch`` uses the network: it makes a base image, and downloads the wheels.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from deployed import FEDSIFT, free_port
from harness import print_row
from packaging.utils import parse_wheel_filename

ROOT = Path(__file__).resolve().parents[1]
KEPT = (ROOT / "build/containers").resolve()
BASE = "localhost/fedsift-base"


def fetch() -> None:
    """The base is Debian 12 with Python 3.11, so run this on that Python."""
    shutil.rmtree(KEPT, ignore_errors=True)
    KEPT.mkdir(parents=True)
    python = '--customize-hook=chroot "$1" python3 -m venv /usr/local'
    base = ["--variant=apt", "--include=python3-venv", python, "bookworm", KEPT / "base.tar"]
    subprocess.run(["mmdebstrap", "--quiet", *base], check=True)
    download = ["download", "--quiet", "--only-binary=:all:", f"--dest={KEPT}", "hatchling", ROOT]
    subprocess.run([sys.executable, "-m", "pip", *download], check=True)
    for wheel in KEPT.glob("*.whl"):  # a listing of such folders is an index
        (project := KEPT / "index" / parse_wheel_filename(wheel.name)[0]).mkdir(parents=True)
        wheel.rename(project / wheel.name)


class Engine:
    def __init__(self, scratch: Path, index: str) -> None:
        self.socket = f"unix://{scratch}/podman.sock"
        self.podman = ["podman", "--runtime=runc", "--cgroup-manager=cgroupfs"]
        self.podman += [f"--root={KEPT}/images", f"--runroot={KEPT}/run", f"--tmpdir={KEPT}/tmp"]
        self.podman += ["--events-backend=file", "--log-level=error"]
        built_with = {"BASE_IMAGE": BASE, "TORCH_INDEX": index, "PIP_INDEX_URL": index}
        self._arguments = [f"--build-arg={name}={value}" for name, value in built_with.items()]
        self.environment = os.environ | {"DOCKER_HOST": self.socket, "DOCKER_BUILDKIT": "0"}

    def __call__(self, *words: object) -> str:
        return subprocess.check_output([*self.podman, *map(str, words)], text=True)

    def check_health(self, ended: threading.Event) -> None:
        """Podman leaves this to systemd's timers."""
        while not ended.wait(2):
            for container in self("ps", "--quiet", "--filter=health=starting").split():
                subprocess.run([*self.podman, "healthcheck", "run", container], capture_output=True)

    def compose(self, folder: Path, *words: str) -> subprocess.Popen:
        command = ["docker-compose", f"--project-name=trial-{folder.name.lower()}", *words]
        streams = {"stdin": subprocess.DEVNULL, "stdout": sys.stderr}
        return subprocess.Popen(command, cwd=folder, env=self.environment, **streams)

    def must(self, folder: Path, *words: str) -> None:
        if status := self.compose(folder, *words).wait():
            raise SystemExit(f"docker-compose {' '.join(words)} ended with status {status}.")

    @contextmanager
    def project(self, folder: Path) -> Iterator[None]:
        """Services are built in turn, as podman would build the same layers for each at once."""
        listed = subprocess.check_output(["docker-compose", "config", "--services"], cwd=folder)
        for service in listed.decode().split():
            self.must(folder, "build", *self._arguments, service)
        try:
            yield
        finally:
            self.must(folder, "down", "--volumes", "--remove-orphans")

    def container(self, folder: Path, service: str) -> str:
        name = f"--filter=name=trial-{folder.name.lower()}-{service}"
        return self("ps", "--all", "--quiet", name).strip()


@contextmanager
def open_engine(scratch: Path) -> Iterator[Engine]:
    with ExitStack() as stack:
        handler = partial(SimpleHTTPRequestHandler, directory=KEPT / "index")
        index = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 8765), handler))
        threading.Thread(target=index.serve_forever, daemon=True).start()
        engine = Engine(scratch, f"http://127.0.0.1:{index.server_port}")
        if not engine("images", "--quiet", BASE):
            engine("import", "--quiet", KEPT / "base.tar", BASE)
        serve = [*engine.podman, "system", "service", "--time=0", engine.socket]
        service = subprocess.Popen(serve, env=os.environ | {"BUILDAH_ISOLATION": "chroot"})
        stack.callback(service.terminate)
        threading.Thread(target=engine.check_health, args=[ended := threading.Event()]).start()
        stack.callback(ended.set)
        while not (scratch / "podman.sock").exists():
            time.sleep(0.1)
        yield engine


def show(title: str, result: dict, simulated: dict | None, started: float) -> None:
    same = simulated and ("yes" if result["model_sha256"] == simulated["model_sha256"] else "no")
    counts = result["rounds"], sum("left out" in note for note in result["notes"])
    cells = f"{result['accuracy']:.3f}", same or "", *map(str, counts)
    print_row(title, *cells, f"{time.monotonic() - started:.0f}")


def demo(engine: Engine, scratch: Path, data: Path) -> None:
    with engine.project(ROOT):
        started = time.monotonic()
        engine.must(ROOT, "run", "--rm", "submit")
        engine.must(ROOT, "cp", "superlink:/server/runs/main/result.json", str(scratch))
        engine.must(ROOT, "cp", "site-0:/site/runs/main/audit.csv", str(scratch))
        show("the demo", json.loads((scratch / "result.json").read_text()), None, started)


def heart(engine: Engine, scratch: Path, data: Path) -> None:
    """An audit under TLS and masks. Then another, in which a site crashes."""
    files, out = sorted(data.glob("tables/heart/*.data")), scratch / "heart"
    words = [*map(str, files), "--label=14"]
    init = ["deploy", "init", *words, f"--address=127.0.0.1:{free_port()}", f"--out={out}"]
    subprocess.run([*FEDSIFT, *init], check=True, stdout=sys.stderr)
    with engine.project(out):
        mounts = f"--volume={data}:{data}:ro", f"--volume={scratch}:{scratch}", "--user=0"
        audit = "fedsift", "audit", *words, f"--out={scratch / 'simulated'}"
        engine("run", "--rm", "--network=none", *mounts, "trial-heart-submit", *audit)
        simulated = json.loads((scratch / "simulated/result.json").read_text())
        for name in ("main", "crash"):
            engine.environment["FEDSIFT_RUN"] = name
            started, run = time.monotonic(), out / "server/runs" / name
            submit = engine.compose(out, "run", "--rm", "submit")
            if name == "crash":
                while not (run / "metrics.jsonl").exists() and submit.poll() is None:
                    time.sleep(0.5)
                site = engine.container(out, "site-1")
                os.kill(int(engine("inspect", "--format={{.State.Pid}}", site)), 9)
            if submit.wait() or len(list(out.glob(f"sites/*/runs/{name}/audit.csv"))) < len(files):
                raise SystemExit(f"The run {name!r} failed, or left a site without its audit.")
            title = "heart, a site killed" if name == "crash" else "heart"
            show(title, json.loads((run / "result.json").read_text()), simulated, started)


def main() -> None:
    suites = {"demo": demo, "heart": heart}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", nargs="+", choices=["fetch", *suites])
    parser.add_argument("--data", type=Path, default=Path(), help="the folder of the data sets")
    given = parser.parse_args()
    if "fetch" in given.steps:
        fetch()
    if not (chosen := [suites[step] for step in given.steps if step in suites]):
        return
    print_row("", "accuracy", "simulation's model", "rounds", "sites left out", "s", header=True)
    with tempfile.TemporaryDirectory() as scratch, open_engine(Path(scratch)) as engine:
        for suite in chosen:
            suite(engine, Path(scratch), given.data.resolve())


if __name__ == "__main__":
    main()
