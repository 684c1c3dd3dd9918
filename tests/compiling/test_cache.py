"""The cache gives a plain model a quick second start, and can only ever cost time."""

import errno
import json
import os
import stat
import subprocess
import sys

import pytest

import gpuep
from gpuep import cache, cli
from gpuep.providers import compiled as compiling
from gpuep.providers import stamps
from tests.compiling.helpers import WEIGHT, check, compilations, layer
from tests.selection.helpers import OPENCL


@pytest.fixture(autouse=True)
def cache_is_on(no_cache, monkeypatch):
    monkeypatch.delenv("GPUEP_CACHE_LIMIT")


@pytest.fixture
def start(monkeypatch):
    """Runs the model in a new InferenceSession, and returns how many plans and programs had to be made."""
    plans, build_plan = [], compiling.build_plan
    monkeypatch.setattr(compiling, "build_plan", lambda *arguments: plans.append(1) or build_plan(*arguments))

    def run(rows=3, weight=WEIGHT, **options):
        plans.clear()
        with compilations() as started:
            check(gpuep.InferenceSession(layer(weight), providers=[(OPENCL, options)]), rows, weight)
        return len(plans), len(started)

    return run


def files():
    return [path for path in cache.directory().rglob("*") if path.is_file()]


def test_the_key_covers_weights_options_and_gpuep_s_source(start, monkeypatch):
    assert start() == (1, 1)
    assert start(rows=5) == start(gpu_mem_limit=str(2**30)) == (0, 0)
    assert start(weight=-WEIGHT) == (1, 0)
    assert start(schedule="gpu") == (1, 1)
    monkeypatch.setattr(stamps, "build_of", lambda module: "edited")
    assert start() == (1, 0)


def test_an_edit_changes_the_build(tmp_path, monkeypatch):
    (package := tmp_path / "edited_provider").mkdir()
    (package / "__init__.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    __import__(package.name)
    builds = []
    for source in "tile = 4", "tile = 4", "tile = 8":
        (package / "kernels.py").write_text(source)
        for path in package.glob("*.py"):
            os.utime(path, (0, 0))
        builds.append(stamps.build_of.__wrapped__(package.name))
    assert builds[0] == builds[1] != builds[2]


@pytest.mark.parametrize("damage", [lambda content: content[:-1], lambda content: content[:40] + b"?" + content[41:]])
def test_a_damaged_entry_is_rebuilt(damage, start):
    start()
    for path in files():
        path.write_bytes(damage(path.read_bytes()))
    assert [start(), start()] == [(1, 1), (0, 0)]


def test_it_is_private(start, monkeypatch):
    start()
    for path in cache.directory(), *cache.directory().rglob("*"):
        assert not stat.S_IMODE(path.stat().st_mode) & 0o077
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert start() == (1, 1)


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_full_or_read_only_disk_only_costs_time(code, start, monkeypatch):
    def refuse(*arguments):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "replace", refuse)
    assert start() == start() == (1, 1)
    assert not files()


def test_the_entries_used_longest_ago_make_room(monkeypatch):
    monkeypatch.setenv("GPUEP_CACHE_LIMIT", "1")
    for number in range(40):
        cache.write("plans", cache.key(number), bytes(100_000))
        os.utime(cache.directory() / "plans" / cache.key(number), (number, number))
        assert cache.read("plans", cache.key(0))
        assert sum(path.stat().st_size for path in files()) <= 2**20
    assert cache.read("plans", cache.key(39)) and not cache.read("plans", cache.key(1))


WRITER = """
import sys
from gpuep import cache
while True:
    cache.write("plans", cache.key("shared"), sys.argv[1].encode() * 2**20)
    print(flush=True)
"""


def test_writers_that_race_and_are_killed_leave_a_whole_entry():
    writers = [subprocess.Popen([sys.executable, "-c", WRITER, letter], stdout=subprocess.PIPE) for letter in "ab"]
    try:
        for writer in writers * 20:
            writer.stdout.readline()
            assert cache.read("plans", cache.key("shared")) in (b"a" * 2**20, b"b" * 2**20)
    finally:
        for writer in writers:
            writer.kill()
            writer.communicate()
    assert cache.read("plans", cache.key("shared")) in (b"a" * 2**20, b"b" * 2**20)


def test_the_command_shows_and_clears_only_what_is_gpuep_s(start, capsys):
    def command(*flags):
        with pytest.raises(SystemExit):
            cli.main(["cache", "--json", *flags])
        return json.loads(capsys.readouterr().out)

    start()
    assert command()["bytes"] == sum(path.stat().st_size for path in files()) > 0
    (notes := cache.directory() / "plans" / "notes.txt").write_text("mine")
    assert command("--clear")["entries"] == 0
    assert files() == [notes]
