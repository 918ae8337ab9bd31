import gzip
import json
import os
import subprocess
import sys
import tarfile

import pytest

from aiocpu import Topology
from aiocpu._cli import demo, main, timeline
from aiocpu.topology._linux.files import Tree

from .support import MACHINES, PROJECT, linux_only, posix_only
from .topology.desktops import FOUR_AND_TWO, hybrid, mac
from .topology.machines import mhz, present, write
from .topology.test_cgroups import HOSTS_MOUNT
from .topology.test_reading import FULL


def output_of(capsys, *args):
    assert main(list(map(str, args))) == 0
    return capsys.readouterr().out


def snapshot_of(capsys, root, folder):
    output_of(capsys, "snapshot", folder.with_suffix(".tar.gz"), "--root", root)
    with tarfile.open(folder.with_suffix(".tar.gz")) as archive:
        options = {"filter": "fully_trusted"} if hasattr(tarfile, "data_filter") else {}
        archive.extractall(folder, **options)
    return folder


def test_topology_shows_the_machine(tmp_path, capsys):
    text = output_of(capsys, "topology", "--root", write(tmp_path, FULL))
    for fact in (
        "big: CPUs 2-3",
        "little: CPUs 0-1",
        "cortex-a55",
        "L2 1.25 MiB",
        "dotprod",
        "1.5 CPUs",
        "cpu_capacity",
    ):
        assert fact in text
    stored = json.loads(output_of(capsys, "topology", "--json", "--root", tmp_path))
    assert Topology.from_dict(stored) == Topology.read(tmp_path)


@pytest.mark.parametrize("command", ["topology", "plan"])
def test_output_stays_compact_at_256_interleaved_cpus(tmp_path, capsys, command):
    text = output_of(
        capsys, command, "--root", write(tmp_path, present(256) | mhz([4000, 2000] * 128))
    )
    assert len(text.splitlines()) < 20
    assert max(map(len, text.splitlines())) <= 100
    assert "\x1b" not in text


def test_plan_says_which_cores_and_why(tmp_path, capsys):
    text = output_of(capsys, "plan", "HIGH", "--threads", 5, "--root", write(tmp_path, FULL))
    assert "CPUs 2; 1 thread; pin: cluster" in text
    assert "cut from 5" in text
    assert "LOW" not in text


@pytest.mark.parametrize(
    "args",
    [
        ["topology", "--root", "{}"],
        ["plan", "turbo"],
        ["plan", "--threads", "-1"],
        ["demo", "{}"],
        ["demo", "{}/x"],
        ["snapshot", "{}/x/y.tar.gz"],
    ],
)
def test_bad_input_gives_one_line_and_status_2(tmp_path, capsys, args):
    assert main([arg.format(tmp_path) for arg in args]) == 2
    assert len(capsys.readouterr().err.splitlines()) == 1


def test_a_snapshot_reads_the_same_and_holds_no_secrets(tmp_path, capsys):
    secrets = {
        "proc/cpuinfo": FULL["proc/cpuinfo"] + "Serial\t\t: SECRET",
        "proc/mounts": FULL["proc/mounts"] + "\n/dev/sda /home/SECRET ext4 rw 0 0",
        "system/build.prop": FULL["system/build.prop"] + "\nro.serialno=SECRET",
        "etc/passwd": "SECRET",
    }
    root = write(tmp_path / "root", FULL | secrets)
    copy = snapshot_of(capsys, root, tmp_path / "copy")
    assert Topology.read(copy) == Topology.read(root)
    assert not [
        path for path in copy.rglob("*") if path.is_file() and b"SECRET" in path.read_bytes()
    ]


@pytest.mark.parametrize(
    "files",
    [
        {"sysctl.txt": f"kern.hostname: SECRET\n{FOUR_AND_TWO}\nkern.uuid: SECRET"},
        {"processors.bin": hybrid(), "machine.json": '{"quota": 2, "host": "SECRET"}'},
        present(8) | HOSTS_MOUNT,
    ],
)
def test_other_snapshots_read_the_same_and_hold_no_secrets(tmp_path, capsys, files):
    root = write(tmp_path / "root", files)
    copy = snapshot_of(capsys, root, tmp_path / "copy")
    assert Topology.read(copy) == Topology.read(root)
    for path in copy.rglob("*"):
        assert path.name != "SECRET"
        assert path.is_dir() or b"SECRET" not in path.read_bytes()


@linux_only
def test_a_system_without_the_files_has_no_snapshot(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(Tree, "data", lambda self, path: None)
    monkeypatch.setattr(Tree, "names", lambda self, path: [])
    assert main(["snapshot", str(tmp_path / "none.tar.gz")]) == 2
    assert "nothing to save" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_a_macs_cores_and_plans_are_shown_on_any_system(tmp_path, capsys):
    write(tmp_path, {"sysctl.txt": mac(("Super", 4), ("Performance", 8))})
    text = output_of(capsys, "topology", "--root", tmp_path)
    for fact in ("big: CPUs 8-11", "big: CPUs 0-7", "4 cores to an L2", "only labels"):
        assert fact in text
    text = output_of(capsys, "plan", "low", "--root", tmp_path)
    assert "12 threads; pin: none" in text
    assert "utility" in text


@pytest.mark.parametrize("encoding", ["cp1252", "cp437"])
def test_commands_run_with_a_legacy_code_page_and_asyncios_own_loop(tmp_path, encoding):
    folder = write(tmp_path / "資料", {"file": "text"})
    source = """if True:
        import sys
        sys.modules["uvloop"] = None
        from aiocpu._cli import main
        folder = sys.argv[1]
        sys.exit(main(["snapshot", f"{folder}.tar.gz"]) or main(["demo", folder]))
    """
    done = subprocess.run(
        [sys.executable, "-c", source, folder],
        cwd=PROJECT,
        env=os.environ | {"PYTHONIOENCODING": encoding},
        capture_output=True,
    )
    assert (done.returncode, done.stderr) == (0, b"")
    assert b"answers match" in done.stdout


def test_a_snapshot_of_the_live_machine_reads_the_same(tmp_path, capsys):
    assert Topology.read(snapshot_of(capsys, "/", tmp_path / "copy")) == Topology.read()


def test_snapshots_of_real_machines_read_the_same(tmp_path, capsys, dumps):
    for number, (root, _) in enumerate(list(dumps.values())[::5]):
        assert Topology.read(snapshot_of(capsys, root, tmp_path / str(number))) == Topology.read(
            root
        )


def test_the_demo_runs_as_a_module():
    command = [sys.executable, "-m", "aiocpu", "demo", "tests"]
    text = subprocess.run(command, cwd=PROJECT, capture_output=True, text=True, check=True).stdout
    for part in ("answers match the serial run", "speed-up", "Timeline", "Loop lag"):
        assert part in text


def test_the_demo_notices_a_wrong_answer(tmp_path, capsys, monkeypatch):
    (tmp_path / "file").write_text("text")
    answers = [(1, "a"), (1, "b")]
    monkeypatch.setattr(demo, "compress_and_hash", lambda path: answers.pop())
    assert main(["demo", str(tmp_path)]) == 1
    assert "answers differ" in capsys.readouterr().out


def test_the_timeline_shades_each_slice_by_its_busy_share():
    bars = [timeline.Bar(0, began, ended, 1) for began, ended in ((0, 1.5), (3, 4))]
    assert timeline.draw(bars, 0, 4, 4, timeline.BLOCKS) == "█▄ █"


def test_a_snapshot_names_no_cgroup(tmp_path, capsys):
    group = "lxc.SECRET/pod SECRET/docker-SECRET.scope"
    files = present(8) | {
        "proc/self/cgroup": f"3:name=SECRET:/SECRET\n2:cpu,cpuacct:/{group}\n0::/{group}",
        "proc/self/status": "Name:\tSECRET\nPid:\t77777",
        "proc/self/mountinfo": (
            "1 0 0:1 /lxc.SECRET /run/SECRET/cpu rw - cgroup SECRET rw,cpu,release_agent=/SECRET\n"
            "2 0 0:2 / /sys/fs/cgroup rw - cgroup2 SECRET rw"
        ),
        "run/SECRET/cpu/pod SECRET/cpu.cfs_quota_us": "150000",
        "run/SECRET/cpu/pod SECRET/cpu.cfs_period_us": "100000",
        f"sys/fs/cgroup/{group}/cpuset.cpus.effective": "2-5",
    }
    saved = tmp_path / "SECRET.tar.gz"
    output_of(capsys, "snapshot", saved, "--root", write(tmp_path / "root", files))
    topology = Topology.read(saved)
    assert (topology.quota, topology.allowed) == (1.5, (2, 3, 4, 5))
    everything = saved.read_bytes() + gzip.decompress(saved.read_bytes())
    assert b"SECRET" not in everything and b"77777" not in everything


def test_a_snapshot_replaces_only_a_snapshot(tmp_path, capsys):
    root, saved = write(tmp_path / "root", FULL), tmp_path / "saved.tar.gz"
    with tarfile.open(backup := tmp_path / "backup.tar.gz", "w:gz") as archive:
        archive.add(root, "")
    for other in (root / "proc/cpuinfo", backup):
        before = other.read_bytes()
        assert main(["snapshot", str(other)]) == 2
        assert "not a snapshot" in capsys.readouterr().err and other.read_bytes() == before
    saved.touch()
    for source in ("/", root):
        output_of(capsys, "snapshot", saved, "--root", source)
        assert Topology.read(saved) == Topology.read(source)


@pytest.mark.parametrize(
    "files", [FULL, {"sysctl.txt": FOUR_AND_TWO}, {"processors.bin": hybrid()}]
)
@pytest.mark.parametrize("top", ["", ".", "folder"])
def test_a_root_may_be_an_archive(tmp_path, capsys, files, top):
    root = write(tmp_path / "root", files)
    with tarfile.open(packed := tmp_path / "packed.tgz", "w:gz") as archive:
        archive.add(root, top)
    for command in ("topology", "plan"):
        assert output_of(capsys, command, "--root", packed) == output_of(
            capsys, command, "--root", root
        )
    assert Topology.read(snapshot_of(capsys, packed, tmp_path / "copy")) == Topology.read(root)


def test_real_machines_read_the_same_packed(dumps):
    for name, (root, _) in list(dumps.items())[::7]:
        assert Topology.read(MACHINES / f"{name}.tar.gz") == Topology.read(root)


def test_a_damaged_archive_says_so(tmp_path, capsys):
    output_of(capsys, "snapshot", saved := tmp_path / "saved.tar.gz")
    saved.write_bytes(saved.read_bytes()[:200])
    assert main(["topology", "--root", str(saved)]) == 2
    assert "no snapshot" in capsys.readouterr().err


@posix_only
def test_names_reach_the_terminal_as_text(tmp_path, capsys):
    folder = write(tmp_path / ":smile:[b]\x1b[2J", {"sysctl.txt": FOUR_AND_TWO})
    with open(folder / "sysctl.txt", "a") as file:
        file.write("\nmachdep.cpu.brand_string: A\x1b[2JB")
    assert r"A\x1b[2JB" in output_of(capsys, "topology", "--root", folder)
    for args in (["demo", folder], ["snapshot", folder / "saved.tar.gz"]):
        assert r":smile:[b]\x1b[2J" in output_of(capsys, *args)
    (folder / "sysctl.txt").write_text("nothing")
    assert main(["topology", "--root", str(folder)]) == 2
    assert "\x1b" not in capsys.readouterr().err
