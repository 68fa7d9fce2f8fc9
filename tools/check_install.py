"""Install Pliant as a user would, in fresh environments, and run it from outside the checkout with no C compiler."""

from __future__ import annotations

import argparse
import os
import subprocess
import tempfile
import tomllib
import venv
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# Between them these use every dependency, and none needs PyTorch.
SMOKE_TESTS = (
    *("backend/test_jit.py", "compiler/test_dtypes.py", "compiler/test_programs.py", "capture/test_training.py"),
    *("jit/test_format.py", "ops/test_random.py", "production/test_dependencies.py", "production/test_server.py"),
)
FOR_EDITORS = {"pliant/py.typed", "pliant/__init__.pyi", "pliant/core/methods.pyi"}


class Environment:
    """A new virtual environment, whose own programs are the only ones on the PATH once it is filled."""

    def __init__(self, folder: Path) -> None:
        venv.create(folder, with_pip=True)
        self.folder = folder
        self.python = folder / "bin" / "python"

    def pip(self, *arguments: str | Path) -> None:
        subprocess.run([self.python, "-m", "pip", "--quiet", "--disable-pip-version-check", *arguments], check=True)

    def run(self, *arguments: str | Path) -> None:
        variables = {"PATH": str(self.python.parent), "PLIANT_CACHE_DIR": str(self.folder / "cache")}
        inherited = {name: value for name, value in os.environ.items() if name not in ("CC", "PYTHONPATH")}
        subprocess.run([self.python, *arguments], cwd=self.folder, env=inherited | variables, check=True)

    def run_demo(self) -> None:
        self.run("-m", "pliant.demo", "--seconds", "3")

    def run_pytorch_program(self) -> None:
        (self.folder / "program.py").write_text("import torch.nn\nassert torch.nn.ReLU()(torch.ones(1)).item() == 1\n")
        self.run("-m", "pliant.run", "program.py")


def floors() -> list[str]:
    """The oldest version of each run-time dependency that pyproject.toml allows."""
    requirements = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["dependencies"]
    if unbounded := [requirement for requirement in requirements if ">=" not in requirement]:
        raise SystemExit(f"{unbounded} have no floor; give each a `>=`")
    return [requirement.split(",")[0].replace(">=", "==") for requirement in requirements]


def check_wheel(folder: Path) -> None:
    """The wheel with the newest dependencies, and then with the oldest."""
    environment = Environment(folder / "wheel")
    environment.pip("wheel", "--no-deps", "--wheel-dir", folder, ROOT)
    (wheel,) = folder.glob("pliant-*.whl")
    if missing := FOR_EDITORS - set(zipfile.ZipFile(wheel).namelist()):
        raise SystemExit(f"the wheel lacks {sorted(missing)}, without which editors cannot complete names")
    environment.pip("install", "--no-compile", wheel)
    environment.run_demo()
    environment.run_pytorch_program()
    environment.pip("install", "--no-compile", wheel, *floors(), "hypothesis", "pytest")
    environment.run_demo()
    environment.run("-m", "pytest", "-q", "-p", "no:cacheprovider", *(ROOT / "tests" / name for name in SMOKE_TESTS))


def check_git(folder: Path) -> None:
    """The last commit, installed by its address."""
    environment = Environment(folder / "git")
    environment.pip("install", "--no-compile", f"git+{ROOT.as_uri()}")
    environment.run_demo()


def main() -> None:
    checks = {"wheel": check_wheel, "git": check_git}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sources", nargs="+", choices=checks)
    with tempfile.TemporaryDirectory(prefix="pliant-install-") as folder:
        for source in parser.parse_args().sources:
            checks[source](Path(folder))


if __name__ == "__main__":
    main()
