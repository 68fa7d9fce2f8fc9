"""Five programs written for PyTorch give the same losses under `python -m pliant.run`, eager and compiled."""

import contextlib
import importlib
import io
import json
import subprocess
import sys
from pathlib import Path

import pytest

PROGRAMS = Path(__file__).parent / "programs"


def run(*arguments, cwd=None):
    command = [sys.executable, "-m", "pliant.run", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, cwd=cwd)


@pytest.fixture(scope="module", params=["gpt", "word_model", "recommender", "tagger", "speech"])
def reference(request, tmp_path_factory):
    """A program, the folder in which PyTorch left its first weights, and what PyTorch reported."""
    folder = tmp_path_factory.mktemp(request.param)
    with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stdout(io.StringIO()) as printed:
        patch.syspath_prepend(PROGRAMS)
        program = importlib.import_module(request.param)
        program.main(program.experiment.options([str(folder)]))
    return PROGRAMS / f"{request.param}.py", folder, json.loads(printed.getvalue())


@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
@pytest.mark.parametrize("flags", [(), ("--compile",)], ids=["eager", "compiled"])
def test_a_program_learns_as_under_pytorch(reference, flags):
    script, folder, expected = reference
    finished = run(script, folder, *flags)
    assert (finished.returncode, finished.stderr) == (0, ""), finished.stderr
    found = json.loads(finished.stdout)
    assert (expected["library"], found["library"]) == ("torch", "pliant")
    assert found["losses"] == pytest.approx(expected["losses"], rel=2e-5)
    assert found["predictions"] == expected["predictions"]
    assert set(found["compiles"]) == {1 if flags else None}


@pytest.mark.parametrize(
    "line",
    [
        "torch.vulkan",
        "import torch.nnn",
        "from torch.nn import Missing",
        "torch.ones(1).q_scale()",
        "import torch.onnx; torch.onnx.export(None)",
        "from torch.utils.tensorboard import SummaryWriter; SummaryWriter()",
    ],
)
def test_a_missing_name_points_to_the_coverage_page(tmp_path, line):
    (tmp_path / "script.py").write_text(f"import torch\n{line}\n")
    finished = run(tmp_path / "script.py")
    assert finished.returncode == 1
    assert "stands for Pliant, which lacks this name" in finished.stderr
    assert finished.stderr.count("docs/coverage.md") == 1
    assert "runpy" not in finished.stderr


UNUSED_IMPORTS = """
import torch.onnx
import torch.ao.quantization.fx as fx
import torch._dynamo
import torch._inductor.config as config
from torch import hub
from torch.compiler import is_compiling
from torch.nn.attention.flex_attention import flex_attention
from torch.utils._triton import has_triton
from torch.utils.tensorboard import SummaryWriter

def log(writer: SummaryWriter | None = None): ...

torch._dynamo.config.suppress_errors = config.triton.cudagraphs = True
torch._dynamo.reset()
with torch.profiler.record_function("step"):
    assert torch.__version__ >= "2.2" and torch.__version__ < (2, 14) and not torch.onnx.is_in_onnx_export()
print(hasattr(torch.onnx, "export"), is_compiling(), "fusion" in dir(torch.compiler))
print(torch.compiler.compile(lambda x: x + torch.compiler.is_compiling())(torch.ones(())).item())
"""


def test_modules_that_pliant_lacks_can_be_imported(tmp_path):
    (tmp_path / "script.py").write_text(UNUSED_IMPORTS)
    finished = run(tmp_path / "script.py")
    assert finished.stdout.splitlines() == ["False False False", "2.0"], finished.stderr


WITH_CHILDREN = """
import sys
import torch
import torch.multiprocessing as mp
from torch.nn import functional

def rectified(x):
    return torch.__name__, functional.relu(x)

def count(number, counts):
    counts[number] = number + 1

if __name__ == "__main__":
    torch.multiprocessing.set_sharing_strategy("file_system")
    print(sys.path[0], mp.get_sharing_strategy())
    for method in ("fork", "spawn"):
        with mp.get_context(method).Pool(1) as pool:
            library, result = pool.apply(rectified, (torch.tensor([-1, 2]),))
        print(library, result.tolist())
    counts = torch.zeros(2).share_memory_()
    mp.spawn(count, (counts,), 2, start_method="fork")
    assert counts.tolist() == [1, 2]
"""


def test_the_processes_that_a_program_starts_get_pliant_too(tmp_path):
    (tmp_path / "script.py").write_text(WITH_CHILDREN)
    finished = run(tmp_path / "script.py")
    expected = [f"{tmp_path.resolve()} file_system", "pliant [0, 2]", "pliant [0, 2]"]
    assert finished.returncode == 0 and finished.stdout.splitlines() == expected, finished.stderr


def test_other_failures_and_exit_codes_pass_through(tmp_path):
    (tmp_path / "script.py").write_text("import sys, torch\nsys.exit(int(sys.argv[1])) if sys.argv[1:] else [].size\n")
    assert run("-m", "script", 7, cwd=tmp_path).returncode == 7
    finished = run(tmp_path / "script.py")
    assert "AttributeError" in finished.stderr
    assert "Pliant" not in finished.stderr
