"""A release installs, and runs without its extras."""

import importlib.metadata
import os
import shutil
import subprocess
import sys
import sysconfig
import tomllib
from pathlib import Path

from conftest import ROOT
from packaging.requirements import Requirement

import dialogbench as db


def call(*command, cwd=None):
    outside = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "VIRTUAL_ENV")}
    done = subprocess.run(command, cwd=cwd, env=outside, capture_output=True, text=True)
    assert done.returncode == 0, (done.stdout + done.stderr)[-3000:]
    return done.stdout


def needed(requirements, extras, found):
    """The installed distributions that `requirements` pull in."""
    for wanted in map(Requirement, requirements):
        applies = not wanted.marker or any(wanted.marker.evaluate({"extra": extra}) for extra in ["", *extras])
        if applies and (key := (wanted.name.lower(), *sorted(wanted.extras))) not in found:
            found[key] = importlib.metadata.distribution(wanted.name)
            needed(found[key].requires or (), wanted.extras, found)
    return found.values()


def new_environment(folder):
    """It holds the core dependencies and nothing else. To save minutes they are links to ours, not new downloads."""
    call(sys.executable, "-m", "venv", "--without-pip", folder)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    for distribution in needed(tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"], (), {}):
        for name in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (site / name).exists():
                (site / name).symlink_to(distribution.locate_file(name))
    return site


def test_a_wheel_and_a_git_url_install_and_train_without_extras(tmp_path):
    """Both must install the same files, so training with one speaks for the other. pip fetches the build backend."""
    source, pip = tmp_path / "source", [sys.executable, "-m", "pip", "--disable-pip-version-check"]
    for name in ("dialogbench", "nbs"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, source)
    for words in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--no-verify", "-m", "Test"]):
        call("git", "-c", "user.name=test", "-c", "user.email=test@localhost", *words, cwd=source)
    call(*pip, "wheel", "--no-deps", "--wheel-dir", "dist", source)
    (wheel,), installed = Path("dist").glob("*.whl"), []
    for name, origin in {"git": f"git+{source.as_uri()}", "wheel": wheel}.items():
        site, programs = new_environment(tmp_path / name), tmp_path / name / "bin"
        told = call(*pip, "--python", programs / "python", "install", "--no-compile", origin)
        assert told.splitlines()[-1] == f"Successfully installed dialogbench-{db.__version__}"
        assert "No broken requirements" in call(*pip, "--python", programs / "python", "check")
        files = [path for path in (site / "dialogbench").rglob("*") if path.is_file()]
        installed.append({path.relative_to(site): path.read_bytes() for path in files})
        call(programs / "dialogbench", "init", f"from-{name}")
        for pattern in ("*.ipynb", "tutorials/*.ipynb"):
            assert {p.name for p in Path(f"from-{name}").glob(pattern)} == {p.name for p in ROOT.glob(f"nbs/{pattern}")}
        assert not {"nbdev", "fastcore", "transformers", "dask", "lark", "jupyterlab"} & {*os.listdir(site)}
    shipped = {path.relative_to(source) for path in (source / "dialogbench").rglob("*") if path.is_file()}
    assert installed[0] == installed[1] and shipped < installed[0].keys()
    shutil.rmtree(source)
    flags = ["-p", "algo", "DQN", "-p", "preset", "smoke"]
    call(programs / "python", "-m", "papermill", "train.ipynb", "out.ipynb", *flags, cwd="from-wheel")
    (run,) = map(db.load, Path("from-wheel/runs").iterdir())
    assert run.result["steps"] == 4096 and "95% interval" in Path("from-wheel/out.ipynb").read_text()
