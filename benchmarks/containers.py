"""Build the Dockerfile, and run the compose files with Docker Compose on podman.

It needs root, docker-compose 2 or later, and Debian's podman, runc, netavark, aardvark-dns and
mmdebstrap.

fetch  Make a base image, and download the wheels. Only this step uses the network.
demo   Run the checkout's compose file.
heart  Deploy an audit of four hospitals under TLS and masks, and another in which a site is killed.
"""

import json
import os
import shutil
import signal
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

from packaging.utils import parse_wheel_filename

from benchmarks.cases import heart_files
from benchmarks.deployed import free_port
from benchmarks.harness import FEDSIFT, ROOT, Table, argument_parser

KEPT = (ROOT / "build/containers").resolve()  # the base image, the wheels and podman's storage
BASE = "localhost/fedsift-base"


def fetch() -> None:
    """Make the base image and an index of wheels. Run it on Python 3.11, which the base has."""
    shutil.rmtree(KEPT, ignore_errors=True)
    KEPT.mkdir(parents=True)
    python = '--customize-hook=chroot "$1" python3 -m venv /usr/local'
    base = ["--variant=apt", "--include=python3-venv", python, "bookworm", KEPT / "base.tar"]
    subprocess.run(["mmdebstrap", "--quiet", *base], check=True)
    download = ["download", "--quiet", "--only-binary=:all:", f"--dest={KEPT}", "hatchling", ROOT]
    subprocess.run([sys.executable, "-m", "pip", *download], check=True)
    for wheel in KEPT.glob("*.whl"):  # a listing of such folders is an index
        project = KEPT / "index" / parse_wheel_filename(wheel.name)[0]
        project.mkdir(parents=True)
        wheel.rename(project / wheel.name)


class Engine:
    """Podman with storage of its own, and Docker Compose on its socket.

    Args:
        scratch: A folder for the socket.
        index: The address of the package index that builds use.
    """

    def __init__(self, scratch: Path, index: str) -> None:
        self.socket = f"unix://{scratch}/podman.sock"
        self.podman = ["podman", "--runtime=runc", "--cgroup-manager=cgroupfs"]
        self.podman += [f"--root={KEPT}/images", f"--runroot={KEPT}/run", f"--tmpdir={KEPT}/tmp"]
        self.podman += ["--events-backend=file", "--log-level=error"]
        built_with = {"BASE_IMAGE": BASE, "TORCH_INDEX": index, "PIP_INDEX_URL": index}
        self._build_options = [f"--build-arg={name}={value}" for name, value in built_with.items()]
        self.environment = os.environ | {"DOCKER_HOST": self.socket, "DOCKER_BUILDKIT": "0"}

    def __call__(self, *words: object) -> str:
        """Run a command of podman's, and return its output."""
        return subprocess.check_output([*self.podman, *map(str, words)], text=True)

    def check_health(self, ended: threading.Event) -> None:
        """Run health checks until the event is set. Podman leaves them to systemd's timers."""
        while not ended.wait(2):
            for container in self("ps", "--quiet", "--filter=health=starting").split():
                subprocess.run([*self.podman, "healthcheck", "run", container], capture_output=True)

    def compose(self, folder: Path, *words: str) -> subprocess.Popen:
        """Start a command of Docker Compose's on the folder's compose file."""
        command = ["docker-compose", f"--project-name=trial-{folder.name.lower()}", *words]
        streams = {"stdin": subprocess.DEVNULL, "stdout": sys.stderr}
        return subprocess.Popen(command, cwd=folder, env=self.environment, **streams)

    def run_compose(self, folder: Path, *words: str) -> None:
        """Run such a command to its end, and exit if it fails."""
        status = self.compose(folder, *words).wait()
        if status:
            raise SystemExit(f"docker-compose {' '.join(words)} ended with status {status}.")

    @contextmanager
    def project(self, folder: Path) -> Iterator[None]:
        """Build the folder's services, and remove their containers when the block is left.

        They are built in turn, as podman would otherwise build the same layers for each at once.
        """
        listed = subprocess.check_output(["docker-compose", "config", "--services"], cwd=folder)
        for service in listed.decode().split():
            self.run_compose(folder, "build", *self._build_options, service)
        try:
            yield
        finally:
            self.run_compose(folder, "down", "--volumes", "--remove-orphans")

    def container(self, folder: Path, service: str) -> str:
        """Return the id of a service's container."""
        name = f"--filter=name=trial-{folder.name.lower()}-{service}"
        return self("ps", "--all", "--quiet", name).strip()


@contextmanager
def open_engine(scratch: Path) -> Iterator[Engine]:
    """Serve the wheels on loopback, and start podman's service and the health checks."""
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
        ended = threading.Event()
        threading.Thread(target=engine.check_health, args=[ended]).start()
        stack.callback(ended.set)
        while not (scratch / "podman.sock").exists():
            time.sleep(0.1)
        yield engine


def run_demo(engine: Engine, scratch: Path, table: Table) -> None:
    """Run the demo, and check that it leaves a result and an audit."""
    with engine.project(ROOT):
        started = time.monotonic()
        engine.run_compose(ROOT, "run", "--rm", "submit")
        engine.run_compose(ROOT, "cp", "superlink:/server/runs/main/result.json", str(scratch))
        engine.run_compose(ROOT, "cp", "site-0:/site/runs/main/audit.csv", str(scratch))
        table.add("the demo", "", f"{time.monotonic() - started:.0f}")


def run_heart(engine: Engine, scratch: Path, data: Path, table: Table) -> None:
    """Run both audits, and compare their models with that of a simulation in the same image."""
    files = heart_files(data)
    out = scratch / "heart"
    words = [*map(str, files), "--label=14"]
    init = ["deploy", "init", *words, f"--address=127.0.0.1:{free_port()}", f"--out={out}"]
    subprocess.run([*FEDSIFT, *init], check=True, stdout=sys.stderr)
    with engine.project(out):
        mounts = [f"--volume={data}:{data}:ro", f"--volume={scratch}:{scratch}", "--user=0"]
        audit = ["fedsift", "audit", *words, f"--out={scratch / 'simulated'}"]
        engine("run", "--rm", "--network=none", *mounts, "trial-heart-submit", *audit)

        for name, title in {"main": "heart", "crash": "heart, with a site killed"}.items():
            engine.environment["FEDSIFT_RUN"] = name
            run = out / "server/runs" / name
            started = time.monotonic()
            submit = engine.compose(out, "run", "--rm", "submit")
            if name == "crash":
                while not (run / "metrics.jsonl").exists() and submit.poll() is None:
                    time.sleep(0.5)
                site = engine.container(out, "site-1")
                os.kill(int(engine("inspect", "--format={{.State.Pid}}", site)), signal.SIGKILL)
            if submit.wait() or len(list(out.glob(f"sites/*/runs/{name}/audit.csv"))) < len(files):
                raise SystemExit(f"The run {name!r} failed, or left a site without its audit.")
            is_same = _model_hash(run) == _model_hash(scratch / "simulated")
            table.add(title, "yes" if is_same else "no", f"{time.monotonic() - started:.0f}")


def _model_hash(run: Path) -> str:
    return json.loads((run / "result.json").read_text())["model_sha256"]


def main() -> None:
    """Run the chosen steps, which measure the table `containers`."""
    parser = argument_parser(__doc__)
    parser.add_argument("steps", nargs="+", choices=["fetch", "demo", "heart"])
    parser.add_argument("--data", type=Path, metavar="DIR", help="the data folder, with tables/")
    arguments = parser.parse_args()
    steps = set(arguments.steps)
    if "heart" in steps and not arguments.data:
        parser.error("heart needs --data")
    if "fetch" in steps:
        fetch()
    if steps == {"fetch"}:
        return
    table = Table("containers", ["", "the simulation's model", "seconds"])
    with tempfile.TemporaryDirectory() as scratch, open_engine(Path(scratch)) as engine:
        if "demo" in steps:
            run_demo(engine, Path(scratch), table)
        if "heart" in steps:
            run_heart(engine, Path(scratch), arguments.data.resolve(), table)
