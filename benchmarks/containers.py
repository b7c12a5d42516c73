"""Build the Dockerfile, and run the compose files with Docker Compose on podman.

It needs root, docker-compose 2 or later, and Debian's podman, runc, netavark, aardvark-dns and
mmdebstrap.

fetch  Make a base image, and download the wheels. Only this step uses the network.
demo   Run the checkout's compose file.
heart  Deploy an audit of four hospitals under TLS and masks, behind a proxy that does not answer.
       Then edit its files and run again, kill a site in a third run, and use a site's commands.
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
import tomllib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx
import tomli_w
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
    download = ["download", "--quiet", "--only-binary=:all:", f"--dest={KEPT}"]
    subprocess.run(
        [sys.executable, "-m", "pip", *download, "hatchling", f"{ROOT}[onnx]"], check=True
    )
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
        self.environment = os.environ | built_with
        self.environment |= {"DOCKER_HOST": self.socket, "DOCKER_BUILDKIT": "0"}

    def __call__(self, *words: object) -> str:
        """Run a command of podman's, and return its output."""
        return subprocess.check_output([*self.podman, *map(str, words)], text=True)

    def compose(self, folder: Path, *words: str, stdout=sys.stderr) -> subprocess.Popen:
        """Start a command of Docker Compose's on the folder's compose file."""
        command = ["docker-compose", f"--project-name={_project_name(folder)}", *words]
        streams = {"stdin": subprocess.DEVNULL, "stdout": stdout, "text": True}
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
            self.run_compose(folder, "build", service)
        try:
            yield
        finally:
            # `down` leaves a container of `run` that has not ended, such as the review page's.
            for container in self.container(folder, ".*-run-").split():
                self("rm", "--force", "--time=0", container)
            self.run_compose(folder, "down", "--volumes", "--remove-orphans")

    def container(self, folder: Path, service: str) -> str:
        """Return the ids of the containers of the services that match a pattern, one to a line."""
        name = f"--filter=name={_project_name(folder)}-{service}"
        return self("ps", "--all", "--quiet", name).strip()


def _project_name(folder: Path) -> str:
    return "trial-" + folder.name.lower().replace(".", "-")


@contextmanager
def open_engine(scratch: Path) -> Iterator[Engine]:
    """Serve the wheels on loopback, and start podman's service."""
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


class HeartTrial:
    """A deployment of the four hospitals' files, which lie side by side in one folder.

    Args:
        engine: What runs it.
        scratch: A folder for it, and for a copy of the files.
        data: The data folder.
    """

    def __init__(self, engine: Engine, scratch: Path, data: Path) -> None:
        self.engine = engine
        self.scratch = scratch
        self.folder = scratch / "heart"
        self.files = [Path(shutil.copy(file, scratch)) for file in heart_files(data)]
        self._audit_words = [*map(str, self.files), "--label=14"]
        options = [f"--address=127.0.0.1:{free_port()}", f"--out={self.folder}"]
        init = [*FEDSIFT, "deploy", "init", *self._audit_words, *options]
        subprocess.run(init, check=True, stdout=sys.stderr)
        self.site_folder = min(self.folder.glob("sites/*"))

    def set_dead_proxy(self) -> None:
        """Have Docker's client pass every container a proxy at which nothing listens."""
        proxy = f"http://127.0.0.1:{free_port()}"
        settings = {"httpProxy": proxy, "httpsProxy": proxy, "noProxy": "intranet.invalid"}
        (self.scratch / "config.json").write_text(json.dumps({"proxies": {"default": settings}}))
        self.engine.environment["DOCKER_CONFIG"] = str(self.scratch)

    def simulate(self, name: str, *settings: str) -> str:
        """Audit the files with `fedsift audit` in the same image, and return the model's hash."""
        out = self.scratch / f"simulated-{name}"
        options = ["--rm", "--network=none", "--user=0", f"--volume={self.scratch}:{self.scratch}"]
        audit = ["fedsift", "audit", *self._audit_words, *settings, f"--out={out}"]
        self.engine("run", *options, f"{_project_name(self.folder)}-submit", *audit)
        return _model_hash(out)

    def run(self, name: str, kill_site: bool = False) -> tuple[str, float]:
        """Submit a run, and check that each site gets its audit.

        Returns:
            The model's hash, and the seconds that the command took.
        """
        self.engine.environment["FEDSIFT_RUN"] = name
        run = self.folder / "server/runs" / name
        started = time.monotonic()
        # Compose does not recognise podman 4's networks, and would make each container anew.
        keep_containers = ["--no-deps"] if any(self._sites()) else []
        submit = self.engine.compose(self.folder, "run", "--rm", *keep_containers, "submit")
        if kill_site:
            process_id = self.site_processes()[1]
            while not (run / "metrics.jsonl").exists() and submit.poll() is None:
                time.sleep(0.05)
            os.kill(process_id, signal.SIGKILL)
        status = submit.wait()
        seconds = time.monotonic() - started
        audits = list(self.folder.glob(f"sites/*/runs/{name}/audit.csv"))
        if status or len(audits) < len(self.files):
            raise SystemExit(f"The run {name!r} failed, or left a site without its audit.")
        return _model_hash(run), seconds

    def edit_settings(self, key: str, value: object) -> None:
        """Change a setting in run.toml, and save that by a rename, as editors do."""
        path = self.folder / "server/run.toml"
        settings = tomllib.loads(path.read_text())
        _replace(path, tomli_w.dumps(settings | {key: value}))

    def edit_files(self) -> None:
        """Change three sites' files, in the three ways that editors save."""
        replaced, backed_up, overwritten = self.files[:3]
        _replace(replaced, _without_first_row(replaced))
        backup = backed_up.rename(f"{backed_up}~")
        backed_up.write_text(_without_first_row(backup))
        overwritten.write_text(_without_first_row(overwritten))

    def site_processes(self) -> list[int]:
        """Return the process id of each site's container, which a restart changes."""
        return [int(self.engine("inspect", "--format={{.State.Pid}}", c)) for c in self._sites()]

    def check_sites(self) -> None:
        """Exit unless each site is healthy, and sees its own file and no other."""
        for container, file in zip(self._sites(), self.files, strict=True):
            self.engine("healthcheck", "run", container)  # Podman leaves that to systemd's timers.
            visible = self.engine("exec", container, "ls", "-A", "/data").split()
            if visible != [file.name]:
                raise SystemExit(f"The site of {file.name} sees {visible}.")

    def use_site_commands(self) -> None:
        """Run the commands of the first site's own compose file, and open its review page."""
        site = self.site_folder
        shutil.copy(self.files[0], site / "new.data")
        # With --rm, this podman loses the command's exit status.
        for command in ["deploy check .", "deploy status .", "predict runs/main new.data"]:
            self.engine.run_compose(site, "run", "fedsift", *command.split())
        self.engine.environment["FEDSIFT_REVIEW_PORT"] = str(free_port())
        review = ["run", "--rm", "--service-ports", "review", "runs/main"]
        output = self.engine.compose(site, *review, stdout=subprocess.PIPE).stdout
        link = next(line for line in output if "http://" in line).split()[-1]
        httpx.get(link, trust_env=False, timeout=60).raise_for_status()

    def _sites(self) -> list[str]:
        return [self.engine.container(self.folder, f"site-{n}") for n in range(len(self.files))]


def run_heart(engine: Engine, scratch: Path, data: Path, table: Table) -> None:
    """Run three audits on the same containers, and compare each model with a simulation's."""
    trial = HeartTrial(engine, scratch, data)

    def add_row(title: str, simulated_model: str, model: str, seconds: float) -> None:
        table.add(title, "yes" if model == simulated_model else "no", f"{seconds:.0f}")

    with engine.project(trial.folder), engine.project(trial.site_folder):
        trial.set_dead_proxy()
        add_row("heart", trial.simulate("main"), *trial.run("main"))
        trial.check_sites()

        processes = trial.site_processes()
        trial.edit_settings("seed", 1)
        trial.edit_files()
        model, seconds = trial.run("edited")
        if trial.site_processes() != processes:
            raise SystemExit("A site was restarted between the runs.")
        add_row("heart again, after edits", trial.simulate("edited", "seed=1"), model, seconds)

        trial.edit_settings("model.name", "mlp")  # so that there are rounds to miss
        simulated_model = trial.simulate("crash", "seed=1", "model.name=mlp")
        add_row("heart, with a site killed", simulated_model, *trial.run("crash", kill_site=True))
        trial.use_site_commands()


def _replace(path: Path, text: str) -> None:
    draft = path.with_name(f"{path.name}.new")
    draft.write_text(text)
    draft.replace(path)


def _without_first_row(path: Path) -> str:
    return path.read_text().partition("\n")[2]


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
