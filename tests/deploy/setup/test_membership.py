"""Adding and removing sites, their own keys, rosters, renewals and upgrades."""

import shutil
import ssl
from contextlib import suppress
from pathlib import Path

import pytest
import yaml
from typer.testing import CliRunner

from fedsift import InputError, RunError, deploy
from fedsift.config.sources import gather
from fedsift.deploy.commands.main import app
from fedsift.deploy.folder import certificates
from fedsift.deploy.folder.certificates import days_until_expiry, write_server_keys
from fedsift.deploy.folder.keys import (
    generate_key,
    masking_keys,
    read_roster_at,
    registered_sites,
    write_site_keys,
)
from fedsift.deploy.folder.manifest import Manifest
from fedsift.deploy.folder.progress_file import RunProgress
from fedsift.deploy.folder.roster import Roster, key_line
from fedsift.deploy.inspection import connectivity
from fedsift.deploy.network.gate_client import ConnectionProblem
from fedsift.deploy.setup import generated

RELEASES = Path(__file__).parents[2] / "releases"


@pytest.fixture(autouse=True)
def image_version(monkeypatch):
    """Write a small image, where the real one copies all of fedsift. The list holds its version."""
    version = ["1"]

    def write_image(folder):
        (folder / "fedsift").mkdir(parents=True)
        (folder / "fedsift/__init__.py").write_text(version[0])
        (folder / "Dockerfile").write_text(version[0])

    monkeypatch.setattr(generated, "write_image", write_image)
    return version


@pytest.fixture
def server(clinics, tmp_path):
    """A deployment in which north is local, and south and west have taken their folders away."""
    folder = tmp_path / "mine"
    settings = ["privacy.level=masked", "rounds=2", "strategy.name=fedavg", "audit.judge=model"]
    remote = ["south", "west"]
    deploy.init(
        clinics["north"], *settings, out=folder, label="label", remote=remote, address="old.test"
    )
    for name in remote:
        hand_over(folder, name)
    return folder


def hand_over(server, name):
    return Path(shutil.move(server / "sites" / name, server.parent / name))


def accept(server, name, **options):
    return deploy.accept(server.parent / name, server / "server/roster.txt", **options)


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def members(folder):
    return sorted(read_roster_at(folder / "keys").keys)


def run_sites(server):
    return gather(server / "server/run.toml")["sites.names"]


def site_services(server):
    services = yaml.safe_load((server / "docker-compose.yml").read_text())["services"]
    return [name.rpartition("-")[2] for name in services if name.startswith("site-")]


def can_connect(server, site):
    """Say whether a TLS handshake, in memory, works with the two folders' files."""
    keys = server / "server/keys"
    server_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    server_context.load_cert_chain(keys / "server.pem", keys / "server.key")
    site_context = ssl.create_default_context(cafile=site / "keys/ca.pem")
    to_server, to_site = ssl.MemoryBIO(), ssl.MemoryBIO()
    client = site_context.wrap_bio(to_site, to_server, server_hostname=Manifest.read(site).host)
    for end in (client, server_context.wrap_bio(to_server, to_site, server_side=True)):
        with suppress(ssl.SSLWantReadError):
            end.do_handshake()
    try:
        client.do_handshake()
    except ssl.SSLCertVerificationError:
        return False
    return True


def start_run(server, name):
    (server / "server/runs" / name).mkdir()
    shutil.copy(server / "server/run.toml", server / "server/runs" / name / "config.toml")


def test_a_new_site_is_like_the_others_and_reaches_a_remote_roster_only_by_accept(server):
    south = server.parent / "south"
    summary = deploy.add(server, "east")

    assert run_sites(server) == ["north", "south", "west", "east"]
    assert sorted(registered_sites(server / "server/keys").values()) == sorted(run_sites(server))
    (east,) = Manifest.read(server / "sites/east").sites
    assert east.require == Manifest.read(south).sites[0].require
    key, roster = masking_keys(server / "sites/east")
    assert roster["east"] == key.public_key()
    assert can_connect(server, server / "sites/east")
    assert members(server / "sites/north") == ["east", "north", "south", "west"]
    assert members(south) == ["north", "south", "west"]
    assert "roster.txt to south, west" in str(summary)

    accepted = accept(server, "south")
    assert "Added: east" in str(accepted)
    assert accepted.fingerprint == summary.fingerprint == read_roster_at(south / "keys").fingerprint
    assert "already" in str(accept(server, "south"))


@pytest.mark.parametrize(
    "names",
    [
        '"sites.names" = [\n  "north", # ours\n  "south",\n  "west",\n]\n',
        'sites.names = "north,south,west" # ours\n',
        '[sites]\r\nnames = ["north", "south", "west"] # ours\r\nquorum = 1\r\n',
    ],
)
def test_comments_and_edits_survive_an_addition_and_a_removal(server, clinics, names):
    run_toml, manifest = server / "server/run.toml", server / "deployment.toml"
    run_toml.write_bytes(f'# Agreed.\n"data.path" = "sites:*"\n{names}'.encode("utf-8-sig"))
    manifest.write_text("# Ours.\n" + manifest.read_text())
    settings = gather(run_toml)

    deploy.add(server, "St. Mary, <b>", data=clinics["west"])
    assert site_services(server) == ["north", "b"]
    assert Manifest.read(server).sites[1].data == str(clinics["west"])
    deploy.remove(server, "south")

    assert gather(run_toml) == settings | {"sites.names": ["north", "west", "St. Mary, <b>"]}
    assert run_toml.read_text().startswith("# Agreed.")
    assert "# ours" in run_toml.read_text()
    assert manifest.read_text().startswith("# Ours.")


def test_a_removed_site_keeps_its_files_and_gets_them_back_with_a_new_key(server, clinics):
    north = server / "sites/north"
    (north / "privacy.sqlite").write_text("spent")
    before = contents(north)
    old_key = read_roster_at(north / "keys").keys["north"]

    deploy.remove(server, "north")
    assert contents(north) == before
    assert (members(server / "server"), run_sites(server)) == (["south", "west"],) * 2
    assert Manifest.read(server).sites == site_services(server) == []
    with pytest.raises(InputError, match="north is not in this roster"):
        deploy.accept(north, server / "server/roster.txt")
    with pytest.raises(InputError, match="needs 2 sites"):
        deploy.remove(server, "south", force=True)

    deploy.add(server, "north", data=clinics["north"])
    (site,) = Manifest.read(server).sites
    assert (site.folder, site.require["privacy.level"]) == ("sites/north", "masked")
    assert (north / "privacy.sqlite").read_text() == "spent"
    key, roster = masking_keys(north)
    assert key.public_key() == roster["north"] != old_key


def test_a_total_budget_reaches_a_new_site_though_run_toml_lacks_it(clinics, tmp_path):
    budget = ["privacy.unit=row", "privacy.epsilon=1", "privacy.total-epsilon=3"]
    budget.append(f"privacy.public={clinics['north']}")
    deploy.init(*budget, out=tmp_path / "mine", label="label", remote=["a", "b"])
    shutil.move(tmp_path / "mine/sites", tmp_path / "away")
    deploy.add(tmp_path / "mine", "c")
    (site,) = Manifest.read(tmp_path / "mine/sites/c").sites
    assert site.require == Manifest.read(tmp_path / "away/a").sites[0].require
    assert site.require["privacy.total-epsilon"] == 3


def test_a_site_that_a_run_needs_is_removed_only_by_force(server):
    start_run(server, "first")
    assert "sites.names=north,south,west --run=first --resume" in str(deploy.add(server, "east"))
    deploy.remove(server, "east")
    with pytest.raises(InputError, match=r"unfinished run \(first\)"):
        deploy.remove(server, "west")
    with (server / "server/run.toml").open("a") as file:
        file.write('"privacy.least-sites" = 3\n"sites.trainers" = "west:gce"\n')
    with pytest.raises(InputError, match="least-sites=3"):
        deploy.remove(server, "west")
    assert "take west out of sites.trainers" in str(deploy.remove(server, "west", force=True))


def test_a_run_that_still_waits_for_its_sites_needs_them_too(server, monkeypatch):
    waiting = RunProgress(run="first", stage="opening", sites=["north", "south", "west"])
    waiting.write(server / "server/runs")
    monkeypatch.setattr(connectivity, "connected_sites", lambda address, keys: [])
    with pytest.raises(InputError, match=r"unfinished run \(first\)"):
        deploy.remove(server, "west")

    def find_it_stopped(address, keys):
        raise ConnectionProblem("It is not running.", server_is_down=True)

    monkeypatch.setattr(connectivity, "connected_sites", find_it_stopped)
    assert "Removed west" in str(deploy.remove(server, "west"))


def test_a_sites_own_key_comes_into_use_with_the_roster_and_never_reaches_the_server(server):
    south = server.parent / "south"
    old_key = (south / "keys/node.key").read_bytes()
    made = deploy.make_key(south)
    assert deploy.make_key(south).fingerprint == made.fingerprint
    new_key = (south / "keys/next.key").read_bytes()
    assert "the old one stays" in str(accept(server, "south"))  # though nothing else differs
    deploy.add(server, "east")
    assert "the old one stays" in str(accept(server, "south"))
    assert (south / "keys/node.key").read_bytes() == old_key
    shutil.copy(server / "server/roster.txt", outdated := server.parent / "outdated.txt")

    assert made.fingerprint in str(deploy.add(server, "south", key=south / "south.pub"))
    assert len(registered_sites(server / "server/keys")) == 4
    assert f"New key: south, now {made.fingerprint}" in str(accept(server, "west"))
    accept(server, "south")
    assert (south / "keys/node.key").read_bytes() == new_key
    assert (south / "keys/node.key").stat().st_mode & 0o777 == 0o600
    assert not (south / "keys/next.key").exists()
    assert new_key not in contents(server).values()
    with pytest.raises(InputError, match="out of date, or somebody else has that key"):
        deploy.accept(south, outdated)


def test_a_local_sites_new_key_needs_no_accept_and_a_folder_in_use_is_its_sites_own(server):
    deploy.add(server, "east")
    (server / "sites/east/runs/main").mkdir()
    before = contents(server / "sites/east")
    deploy.make_key(server / "sites/north")
    deploy.add(server, "north", key=server / "sites/north/north.pub")
    key, roster = masking_keys(server / "sites/north")
    assert Roster.read(server / "sites/north/north.pub").keys["north"] == roster["north"]
    assert key.public_key() == roster["north"]
    assert contents(server / "sites/east") == before


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda: deploy.add("mine", "south"), "member already"),
        (lambda: deploy.add("mine", "a\nb"), "cannot be the name"),
        (lambda: deploy.add("mine", "east", data="none.csv"), "does not exist"),
        (lambda: deploy.add("mine", "east", data="north.csv"), "is the data of north"),
        (lambda: deploy.add("mine", "east", key="north.pub"), "key of east alone"),
        (lambda: deploy.add("mine", "north", key="north.pub"), "lacks that key's other half"),
        (lambda: deploy.add("mine", "east", key="copied.pub"), "have the same key"),
        (lambda: deploy.add("mine", "south", key="south/keys/node.key"), "is a private key"),
        (lambda: deploy.add("south", "east"), "is a site's folder"),
        (lambda: deploy.add("nowhere", "east"), "is not a folder"),
        (lambda: deploy.remove("mine", "suoth"), "Did you mean 'south'"),
        (lambda: deploy.renew("mine", switch=True), "First run"),
        (lambda: deploy.renew("mine", address="https://x"), "--address"),
        (lambda: deploy.make_key("mine"), "not the folder of one site"),
        (lambda: deploy.accept("south", "north.csv"), "line 1, is not an OpenSSH"),
        (lambda: deploy.accept("south", "mine/server/keys/sites/south.pub"), "one site's key"),
    ],
)
def test_bad_input_is_refused_and_changes_nothing(server, monkeypatch, act, message):
    monkeypatch.chdir(server.parent)
    Path("north.pub").write_text(key_line("north", generate_key().public_key()))
    Path("copied.pub").write_text(key_line("east", masking_keys(Path("west"))[1]["west"]))
    before = contents(server.parent)
    with pytest.raises(InputError, match=message):
        act()
    assert contents(server.parent) == before


def test_a_failure_at_the_last_file_undoes_all_the_others(server, clinics, monkeypatch):
    rename = Path.rename

    def fail_for_the_key(path, target):
        if target.name == "east.pub":
            raise OSError("No space left on device")
        return rename(path, target)

    before = contents(server)
    monkeypatch.setattr(Path, "rename", fail_for_the_key)
    with pytest.raises(RunError, match="left it as it was: No space"):
        deploy.add(server, "east", data=clinics["west"])
    assert contents(server) == before


@pytest.mark.parametrize(("answer", "count"), [("y\n", 4), ("\n", 3), ("", 3)])
def test_the_command_shows_the_changes_and_asks_first(server, answer, count):
    CliRunner().invoke(app, ["add", str(server), "east"], catch_exceptions=False)
    words = ["accept", str(server.parent / "south"), str(server / "server/roster.txt")]
    result = CliRunner().invoke(app, words, input=answer)
    assert "Added: east" in result.output
    assert len(members(server.parent / "south")) == count


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_roster_reads_the_same_after_mail(server, encoding):
    sent = server / "server/roster.txt"
    received = server.parent / "received.txt"
    received.write_bytes(sent.read_text().replace("\n", " \r\n\r\n").encode(encoding))
    assert Roster.read(received) == Roster.read(sent)
    received.write_text(sent.read_text() + key_line("west", generate_key().public_key()))
    with pytest.raises(InputError, match="two different keys for west"):
        Roster.read(received)


def test_a_renewal_with_a_new_address_locks_out_no_site_that_has_accepted(server):
    south, west = server.parent / "south", server.parent / "west"
    announced = deploy.renew(server, address="new.test")
    assert deploy.renew(server) == announced  # as sites may have accepted the first
    assert "New certificate" in str(accept(server, "south"))
    deploy.add(server, "east")
    east = hand_over(server, "east")
    assert all(can_connect(server, site) for site in (south, west, east))

    assert "needs no restart" in str(announced)
    assert "then restart the site" in str(deploy.renew(server, switch=True))
    assert all(can_connect(server, site) for site in (south, east, server / "sites/north"))
    assert not can_connect(server, west)
    assert (Manifest.read(server).host, Manifest.read(south).host) == ("new.test", "old.test")

    assert "restart" in str(accept(server, "south")).partition("remains")[2]
    assert "--gate=new.test:9092" in (south / "docker-compose.yml").read_text()
    accept(server, "west", keep_address=True)
    assert Manifest.read(west).host == "old.test"
    assert can_connect(server, south)
    assert can_connect(server, west)
    assert (south / "keys/ca.pem").read_bytes() == (server / "server/keys/ca.pem").read_bytes()


def test_an_expired_certificate_is_replaced_at_once(server, monkeypatch):
    keys = server / "server/keys"
    assert days_until_expiry(keys) == days_until_expiry(server.parent / "south/keys") > 1800
    (keys / "server.key").unlink()
    with monkeypatch.context() as patch:
        patch.setattr(certificates, "VALID_DAYS", -0.5)
        write_server_keys(keys, "old.test")
    assert days_until_expiry(keys) == -1

    deploy.renew(server)
    accept(server, "south")
    assert days_until_expiry(keys) > 1800
    assert can_connect(server, server.parent / "south")
    assert not list(keys.glob("*next*"))


def test_an_upgrade_keeps_what_a_user_has_edited_or_added(server, image_version):
    south = server.parent / "south"
    compose = south / "docker-compose.yml"
    compose.write_text(edited := compose.read_text() + "# mine\n")
    (south / "image/mine.py").write_text("mine")
    assert "up to date" in str(deploy.upgrade(south))
    assert compose.read_text() == edited

    image_version[0] = "2"
    manifest = south / "deployment.toml"
    manifest.write_text(manifest.read_text().replace("9092", "443"))
    summary = deploy.upgrade(south)
    (copy,) = south.glob("replaced/*/*")
    assert copy.read_text() == edited
    assert str(copy.parent) in str(summary)
    assert "old.test:443" in compose.read_text()
    assert (south / "image/fedsift/__init__.py").read_text() == "2"
    assert (south / "image/mine.py").exists()

    assert "Every remote site: upgrade" in str(deploy.upgrade(server))
    assert (server / "sites/north/image/Dockerfile").read_text() == "2"
    assert not (server / "replaced").exists()


@pytest.mark.parametrize("release", ["081265b", "01157fd"])
@pytest.mark.parametrize("has_local_sites", [True, False])
def test_a_releases_deployment_gains_and_loses_a_site(tmp_path, release, has_local_sites):
    server = Path(shutil.copytree(RELEASES / release / "deployment", tmp_path / "mine"))
    authority = write_server_keys(server / "server/keys", "127.0.0.1")  # No key is stored.
    for home in server.glob("sites/*"):
        registered = server / f"server/keys/sites/{home.name}.pub"
        write_site_keys(home / "keys", authority, home.name, registered)
    manifest = Manifest.read(server)
    north = server / "sites/north"
    if not has_local_sites:
        manifest.model_copy(update={"sites": []}).write(server)
        north = Path(shutil.move(server / "sites", tmp_path / "away"), "north")
    old_compose = (server / "docker-compose.yml").read_text()

    deploy.add(server, "east", data=RELEASES / release / "rows/west.csv")
    deploy.remove(server, "west")
    deploy.accept(north, server / "server/roster.txt")

    assert run_sites(server) == ["north", "south", "east"]
    assert members(north) == ["east", "north", "south"]
    assert Manifest.read(server).sites[-1].require.items() >= manifest.sites[0].require.items()
    assert site_services(server)[-1] == "east"
    assert [path.read_text() for path in server.glob("replaced/*/*")] == [old_compose]


@pytest.mark.slow
def test_up_from_python_raises_the_commands_error(server):
    with pytest.raises(InputError, match=r"^--run: 'a/b' is no plain name"):
        deploy.up(server, run="a/b")


@pytest.mark.slow
def test_a_stale_roster_stops_a_run_and_says_what_to_do(server, flower_apps, clinics):
    deploy.add(server, "east")
    east = hand_over(server, "east")
    shutil.move(server / "sites/north", server.parent / "north")
    deployed = flower_apps(clinics | {"east": clinics["north"]}, server.parent)
    accept(server, "south")
    with pytest.raises(InputError, match=r"west refuses: the key given for east .*deploy accept"):
        deployed.run(server / "server/run.toml")
    accept(server, "west")
    assert deployed.run(server / "server/run.toml")["privacy_level"] == "masked"
    assert (east / "runs/main/audit.csv").exists()
