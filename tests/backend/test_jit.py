"""Loading code, the disk cache behind it, and generating code for other processors."""

import ctypes
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from backend.native import HOST, load

from pliant.backends.cpu import jit
from pliant.backends.llvm import code_cache
from pliant.backends.llvm.builder import I64, Module
from pliant.backends.llvm.library import _digest_of

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="depends on how Linux maps memory")


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PLIANT_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def returning(number, callee=None):
    module = Module()
    function = module.function("main", I64, [], exported=True)
    function.return_(function.call(callee, I64) + number if callee else number)
    return module


def call(library):
    return ctypes.CFUNCTYPE(ctypes.c_int64)(library.address("main"))()


def in_subprocess(source):
    prelude = """
        import ctypes, os, threading
        from pliant.backends.cpu import jit
        from pliant.backends.llvm.builder import *

        def load(number):
            module = Module()
            module.global_bytes("total", 8)
            function = module.function("main", F64, [], exported=True)
            total = function.load(F64, function.symbol("total")) + number
            function.store(total, function.symbol("total"))
            function.return_(total)
            library = jit.load(module.text(), lambda: module, ["main"])
            assert ctypes.CFUNCTYPE(ctypes.c_double)(library.address("main"))() == number
            return library
    """
    source = textwrap.dedent(prelude) + textwrap.dedent(source)
    result = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True, timeout=200)
    assert result.returncode == 0, result.stderr


def test_symbols_come_from_imports_and_the_process():
    first = load(returning(5), ["main"])
    assert call(load(returning(2, "other"), ["main"], {"other": first.address("main")})) == 7
    assert call(load(returning(0, "PyThread_get_thread_ident"), ["main"])) != 0


def test_bad_modules_raise():
    with pytest.raises(RuntimeError):
        load(returning(0, "no_such_symbol"), ["main"])
    with pytest.raises(RuntimeError, match="parsing"):
        jit.emit_object("not IR", HOST)
    with pytest.raises(RuntimeError, match="dominate"):
        jit.emit_object("define i64 @main() {\n%a = add i64 %b, 1\n%b = add i64 %a, 1\nret i64 %b\n}", HOST)


def test_a_second_load_does_not_compile(monkeypatch):
    load(returning(1), ["main"])
    monkeypatch.setattr(jit, "emit_object", None)
    assert call(load(returning(1), ["main"])) == 1


@pytest.mark.parametrize("damage", ["empty", "truncated", "flipped", "swapped"])
def test_a_damaged_entry_is_compiled_again(cache, damage):
    load(returning(1), ["main"])
    (path,) = cache.glob("*/*")
    sound = path.read_bytes()
    load(returning(2), ["main"])
    (other,) = set(cache.glob("*/*")) - {path}
    flipped = sound[:100] + bytes([sound[100] ^ 1]) + sound[101:]
    path.write_bytes({"empty": b"", "truncated": sound[:-9], "flipped": flipped, "swapped": other.read_bytes()}[damage])
    assert call(load(returning(1), ["main"])) == 1
    assert path.read_bytes() == sound


def test_without_its_source_the_generator_trusts_no_other_process():
    assert _digest_of("backends") == _digest_of("backends") != _digest_of("compiler")
    assert _digest_of("missing") != _digest_of("missing")


def test_an_unusable_folder_only_costs_a_compile(cache):
    cache.write_text("a file, where the folder should be")
    assert call(load(returning(3), ["main"])) == 3


def test_the_cache_is_bounded_and_deletes_only_its_own_files(cache, monkeypatch):
    monkeypatch.setattr(code_cache, "MAX_BYTES", 16 * 20_000)
    stranger = cache / "0" / "notes.txt"
    stranger.parent.mkdir(parents=True)
    stranger.write_text("keep")
    os.utime(stranger, (0, 0))
    for number in range(200):
        code_cache.fetch(str(number), lambda: bytes(5000))
    assert code_cache.MAX_BYTES / 2 < sum(path.stat().st_size for path in cache.glob("*/*")) <= code_cache.MAX_BYTES
    assert stranger.exists()


def test_the_default_folder_is_the_users(monkeypatch):
    monkeypatch.delenv("PLIANT_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", "/somewhere")
    assert code_cache.directory() == Path("/somewhere/pliant")


def test_processes_share_the_cache():
    in_subprocess("""
        children = []
        for _ in range(3):
            children.append(os.fork())
            if children[-1] == 0:
                [load(number + 0.5) for number in range(15)]
                os._exit(0)
        assert all(os.waitpid(child, 0)[1] == 0 for child in children)
    """)


def test_forking_during_a_compile():
    in_subprocess("""
        import signal
        load(0.5)
        compiler = threading.Thread(target=lambda: [load(number + 1.5) for number in range(30)])
        compiler.start()
        for _ in range(5):
            if (child := os.fork()) == 0:
                signal.alarm(60)
                load(-1.5)
                os._exit(0)
            assert os.waitpid(child, 0)[1] == 0
        compiler.join()
    """)


@linux_only
def test_dropped_libraries_are_freed():
    in_subprocess("""
        def resident_after(numbers):
            for number in numbers:
                load(number + 0.5)
            return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGE_SIZE")

        before = resident_after(range(30))
        growth = resident_after(range(30, 230)) - before
        assert growth < 200 * 8000, growth
    """)


@linux_only
def test_loading_into_a_fragmented_address_space():
    in_subprocess("""
        import mmap
        load(0.5)
        kept = [mmap.mmap(-1, 4096, flags=mmap.MAP_PRIVATE) for _ in range(40_000)]
        for _ in range(20):
            with mmap.mmap(-1, 4096, flags=mmap.MAP_PRIVATE):
                kept.append(mmap.mmap(-1, (3 << 30) + 4096, flags=mmap.MAP_PRIVATE, prot=0))
            kept.append(load(0.5))
    """)


@pytest.mark.parametrize(
    ("name", "instruction"), [("AVX2", r"vfmadd\w+ps.*ymm"), ("AVX512", r"vfmadd\w+ps.*zmm"), ("NEON", r"fmla.*\.4s")]
)
def test_code_is_generated_for_every_target(name, instruction):
    in_subprocess(f"""
        import re
        from pliant.backends.cpu import allocator, threads
        from pliant.backends.cpu.routines import ROUTINES, build_routine
        from pliant.backends.cpu.target import {name} as target

        for name, routine in ROUTINES.items():
            element = F32 if F32 in routine.elements else routine.elements[0]
            assembly = jit.emit_assembly(build_routine(name, element, target).text(), target)
            if re.search("matmul|attention|convolution", name):
                assert re.search({instruction!r}, assembly), name
        for module in (build_routine("matmul", F64, target), threads.build(target), allocator.build()):
            assert jit.emit_object(module.text(), target).startswith(b"\\x7fELF")
    """)
