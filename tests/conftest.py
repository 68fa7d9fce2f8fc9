import os
import tempfile

# Tests neither read nor fill the user's cache of machine code. Subprocesses inherit the setting.
if "PLIANT_CACHE_DIR" not in os.environ:
    _cache = tempfile.TemporaryDirectory(prefix="pliant-tests-", ignore_cleanup_errors=True)
    os.environ["PLIANT_CACHE_DIR"] = _cache.name

from hypothesis import settings

from pliant.compiler import pipeline
from pliant.compiler.verify import verify

settings.register_profile("repeatable", derandomize=True, deadline=None, database=None)
settings.load_profile("repeatable")

pipeline.observers.append(verify)


def pytest_configure(config):
    # Users get a warning and the right result when the compiler fails on an eager op. A test fails.
    config.addinivalue_line("filterwarnings", "error::pliant.eager.CompilerFaultWarning")
    # Python gives the right answer too, so a test would not notice that it has stopped testing compiled code.
    config.addinivalue_line("filterwarnings", "error:part of .* runs uncompiled")
