"""The project as users install it, offline: a new environment gets links to the declared dependencies and no others."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from support import ROOT

PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
OFFLINE = ["--no-index", "--no-deps", "--no-build-isolation"]
FOLDERS = {"farm": "farm", "broker": "farm/broker", "client": "farm/client", "worker": "farm/worker"}


def run(*command, **options):
    result = subprocess.run([*map(str, command)], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree, committed under the project's own .gitignore."""
    folder = tmp_path_factory.mktemp("repository")
    for name in FOLDERS:
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.cfg", "pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    settings = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    outside = {key: value for key, value in os.environ.items() if not key.startswith("GIT_")}  # as a hook sets them
    for command in (["init"], ["add", "."], ["commit", "--no-verify", "-m", "Test"]):
        run("git", *settings, *command, cwd=folder, env=outside)
    return folder


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(*PIP, "wheel", *OFFLINE, "--wheel-dir", folder, repository)
    return next(folder.glob("inference_farm-*-py3-none-any.whl"))


def new_environment(folder, requirement):
    """Returns its site-packages."""
    venv.create(folder, symlinks=True)
    site = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    link("setuptools", site)
    run(*PIP, "--python", folder / "bin" / "python", "install", *OFFLINE, "--no-compile", requirement)
    return site


def link(name, site):
    """Make an installed distribution, and all that it requires, importable from `site`."""
    found = metadata.distribution(name)
    for top in {file.parts[0] for file in found.files} - {"..", "__pycache__"}:
        if not (site / top).exists():
            (site / top).symlink_to(found.locate_file(top))
    link_requirements(found, site)


def link_requirements(distribution, site):
    for requirement in map(Requirement, distribution.requires or ()):
        if requirement.marker is None or requirement.marker.evaluate({"extra": ""}):
            link(requirement.name, site)


def test_the_wheel_holds_every_file_and_only_farm_at_top_level(wheel, repository):
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    files = [(top, file) for top in FOLDERS for file in (repository / top).rglob("*") if file.is_file()]
    assert packed == {f"{FOLDERS[top]}/{file.relative_to(repository / top)}" for top, file in files}


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_a_plain_install_runs_beside_the_users_own_client_and_worker(origin, wheel, repository, tmp_path):
    site = new_environment(tmp_path / "env", wheel if origin == "wheel" else f"git+{repository.as_uri()}")
    link_requirements(next(metadata.distributions(name="inference-farm", path=[str(site)])), site)
    for name in ("worker", "broker"):
        Path(f"{name}.py").write_text(f"raise SystemExit('the user\\'s {name}.py was imported')")
    Path("client.py").write_text(
        "import farm, numpy\n"
        "assert __name__ == '__main__'\n"
        "with farm.Farm(gpus='none') as private:\n"
        "    print(private.client().infer(numpy.ones((8, 8), 'float32')).shape, farm.__file__)\n"
    )
    demo = run(tmp_path / "env/bin/farm", "demo")
    assert "classified right" in demo and " 0 mixed up" in demo
    assert run(tmp_path / "env/bin/python", "client.py") == f"(10,) {site}/farm/__init__.py\n"
    run(tmp_path / "env/bin/python", "-Bc", "from farm import FarmClient", cwd=repository)
    assert " top " in run(tmp_path / "env/bin/farm", "--help")  # which imports every command


def test_the_clients_load_only_numpy_zmq_and_msgpack(serve):
    program = """if True:
        import sys
        import asyncio, msgpack, numpy, zmq
        before = set(sys.modules)
        from farm import AsyncFarmClient, FarmClient, FarmError
        x = numpy.ones((1000, 8, 8), "float32")
        FarmClient(sys.argv[1]).infer(x)
        asyncio.run(AsyncFarmClient(sys.argv[1]).infer(x))
        print(*set(sys.modules) - before)
    """
    loaded = run(sys.executable, "-c", program, serve().address).split()
    assert {name.split(".")[0] for name in loaded} - sys.stdlib_module_names <= {"farm", "msgpack", "numpy", "zmq"}
    assert not [name for name in loaded if name.startswith(("farm.broker", "farm.worker", "farm.supervisor"))]
