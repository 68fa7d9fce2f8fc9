"""Whose code a function is, which decides how capture treats a call of it."""

from __future__ import annotations

import enum
import functools
import os
import sys
import sysconfig
import types


class Origin(enum.Enum):
    """The first three are followed, instruction by instruction."""

    USER = enum.auto()
    LIBRARY = enum.auto()
    # Pliant's own code that keeps Python state, such as modules and optimizers.
    FRAMEWORK = enum.auto()
    # Pliant's ops. They record themselves, and change nothing but tensors.
    NATIVE = enum.auto()
    # Known to depend on its arguments alone, and to change nothing else.
    PURE = enum.auto()
    # A library's lookup that fills a private table the first time. That happens at once, as an import does, and the
    # call is then followed. The way to the entry would be a program of its own that never runs again.
    REMEMBERING = enum.auto()
    OPAQUE = enum.auto()


FOLLOWED = (Origin.USER, Origin.LIBRARY, Origin.FRAMEWORK)

_NAMES = {
    Origin.USER: "pliant.demo",
    Origin.LIBRARY: "torch.autograd.grad_mode",
    Origin.FRAMEWORK: """
        pliant.autograd.grad_mode pliant.capture.control_flow._as_arguments pliant.capture.control_flow.cond
        pliant.capture.control_flow.while_loop pliant.capture.models.prelude pliant.compat
        pliant.distributions pliant.func.modules pliant.interop.pytorch.followed pliant.jit.annotations
        pliant.jit.loading.LoadedModule pliant.nn pliant.optim pliant.testing pliant.utils
        pliant.interop.pytorch.modules._members pliant.interop.pytorch.modules._Parts.as_getattr
    """,
    Origin.NATIVE: """
        pliant pliant.capture.control_flow pliant.capture.structures pliant.interop.pytorch.ops
        pliant.jit.loading.SavedProgram pliant.nn.functional pliant.nn.parameter pliant.optim.elementwise._fits
        pliant.optim.elementwise._step pliant.utils.checkpoint
    """,
    Origin.PURE: """
        _bisect.bisect_left _bisect.bisect_right _blake2 _hashlib _md5 _sha1 _sha2 _sha256 _struct base64 binascii cmath
        fractions hashlib inspect.getfullargspec inspect.signature json.dumps json.loads keyword math ml_dtypes numpy
        posixpath.basename posixpath.dirname posixpath.join posixpath.normpath posixpath.split posixpath.splitext
        datetime.timedelta pathlib.PurePath pathlib._abc.PurePathBase pathlib._local.PurePath
        pprint.pformat re statistics string textwrap typing unicodedata zlib.adler32 zlib.crc32
    """,
    Origin.REMEMBERING: "einops._backends.get_backend functools.singledispatch.<locals>.dispatch",
    Origin.OPAQUE: """
        numpy.ctypeslib numpy.fromfile numpy.genfromtxt numpy.load numpy.loadtxt numpy.memmap numpy.random numpy.save
        numpy.savetxt numpy.savez numpy.savez_compressed numpy.set_printoptions numpy.seterr numpy.testing
        numpy._core._ufunc_config numpy._core.arrayprint.printoptions numpy._core.arrayprint.set_printoptions
        numpy.errstate numpy.lib._npyio_impl numpy.printoptions
        pliant.autograd.anomalies.detect_anomaly pliant.autograd.anomalies.set_detect_anomaly pliant.autograd.gradcheck
        pliant.backends pliant.capture pliant.core.dtypes.set_default_dtype
        pliant.distributed.collectives.all_gather_object pliant.distributed.collectives.broadcast_object_list
        pliant.distributed.world.destroy_process_group pliant.distributed.world.init_process_group pliant.interop
        pliant.jit pliant.ops.shared_memory pliant.ops.making.dlpack pliant.ops.making.generators.Generator.seed
        pliant.ops.making.generators.seed pliant.ops.printing.set_printoptions pliant.testing.comparison
        pliant.utils.data pliant.utils.files pliant.utils.serialization
        pliant.nn.modules.lazy._materialize_lazy_module pliant.nn.parameter.UninitializedTensorMixin.materialize
        pliant.optim.lbfgs
        asyncio logging scipy
        torch._dynamo torch._tensor torch.autograd torch.functional torch.nn.functional torch.nn.init torch.optim
        torch.random torch.serialization torch.utils.data
    """,
}
# By dotted name. The longest one that a function's name starts with counts.
_ORIGINS = {name: origin for origin, names in _NAMES.items() for name in names.split()}
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep


@functools.cache
def _origin(name: str, file: str | None, is_python: bool) -> Origin:
    is_installed = file is not None and (file.startswith(_STANDARD_LIBRARY) or "-packages" + os.sep in file)
    # A script of the user's may have the name of a module of the standard library.
    is_shadowing = file is not None and not is_installed and name.partition(".")[0] in sys.stdlib_module_names
    while name and not is_shadowing:
        if name in _ORIGINS:
            return _ORIGINS[name]
        name = name.rpartition(".")[0]
    return Origin.OPAQUE if not is_python else Origin.LIBRARY if is_installed else Origin.USER


def origin_of(function: object) -> Origin:
    """The origin of a function, a class or a method of a built-in class."""
    if type(function) is types.FunctionType:
        # A decorator gives its wrapper the names of what it wraps, but not the code or the globals.
        variables = function.__globals__
        return _origin(f"{variables.get('__name__')}.{function.__code__.co_qualname}", variables.get("__file__"), True)
    owner = getattr(function, "__objclass__", function)
    module = getattr(owner, "__module__", None) or type(owner).__module__
    file = getattr(sys.modules.get(module), "__dict__", {}).get("__file__")
    is_python = isinstance(function, type) and not is_built_in(function)
    return _origin(f"{module}.{getattr(owner, '__qualname__', '')}", file, is_python)


def is_built_in(kind: type) -> bool:
    """Whether a class is written in C, so that it never changes."""
    return bool(kind.__flags__ & 1 << 8)


def is_model(kind: type) -> bool:
    """Whether instances are modules, optimizers or the like: long-lived, and with tensors of fixed shapes."""
    return hasattr(kind, "load_state_dict")


def name_of(function: object) -> str:
    """What messages call a function."""
    return str(getattr(function, "__qualname__", None) or type(function).__qualname__)
