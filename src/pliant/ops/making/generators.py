"""Generators of random numbers, and their seeds."""

from __future__ import annotations

import hashlib
import math
import os

from pliant.autograd.mutation import write
from pliant.core import dtypes
from pliant.core.dtypes import DType
from pliant.core.state import state as modes
from pliant.core.tensor import Tensor
from pliant.ops.placement import CPU, GPU
from pliant.ops.placing import device_type
from pliant.ops.types import DeviceLike
from pliant.primitives.creation import number
from pliant.primitives.elementwise import add
from pliant.primitives.random import STATE_INCREMENT, random_bits
from pliant.primitives.views import concatenate, reshape
from pliant.sizes import is_symbolic, require, require_shape

__all__ = ["Generator", "default_generator", "get_rng_state", "initial_seed", "manual_seed", "seed", "set_rng_state"]

# What a new generator starts from, as in PyTorch.
_FIRST_SEED = 67280421310721

# The shape of the state of PyTorch's generator, whose algorithm is another.
_PYTORCH_STATE = (5056,)


class Generator:
    """A repeatable stream of random numbers.

    Its state is a tensor that each draw advances with an ordinary write. So compiled code draws fresh values on each
    call, the same ones as eager code, and a compiled call that fails leaves the stream where it was.
    """

    device = CPU

    def __init__(self, device: DeviceLike = "cpu") -> None:
        # The state stays on the host, and a seed gives the same numbers on every device.
        if device_type("Generator", device) == "cuda":
            self.device = GPU
        self._seed = number(_FIRST_SEED, dtypes.int64)
        self._state = number(_FIRST_SEED, dtypes.int64)

    def manual_seed(self, seed: int) -> Generator:
        """Restart the stream from a 64-bit seed."""
        if not is_symbolic(seed):
            seed = int(seed)
            if not -(2**63) <= seed < 2**64:
                raise ValueError(f"manual_seed: the seed {seed} does not fit in 64 bits; take it modulo 2**64")
        for target in (self._seed, self._state):
            write(target, number(seed, dtypes.int64), "manual_seed")
        return self

    def seed(self) -> int:
        """Restart the stream from an unpredictable seed, and return that."""
        seed = int.from_bytes(os.urandom(8))
        self.manual_seed(seed)
        return seed

    def initial_seed(self) -> int:
        """The seed from which the stream started."""
        return int(self._seed) % 2**64

    def get_state(self) -> Tensor:
        """A tensor from which `set_state` resumes the stream."""
        return concatenate(*(reshape(part, shape=(1,)) for part in (self._seed, self._state)), axis=0)

    def set_state(self, new_state: Tensor) -> Generator:
        """Resume the stream from a result of `get_state`. A state from PyTorch's checkpoint starts one of its own."""
        if isinstance(new_state, Tensor) and new_state.dtype is dtypes.uint8 and new_state.shape == _PYTORCH_STATE:
            return self.manual_seed(int.from_bytes(hashlib.sha256(new_state.numpy().tobytes()).digest()[:8]))
        if not isinstance(new_state, Tensor) or new_state.dtype is not dtypes.int64:
            raise TypeError("set_state: expected the int64 tensor that get_state() returns")
        require_shape(new_state.shape, (2,), "set_state: the state has shape {}, but get_state() returns shape {}")
        for target, part in zip((self._seed, self._state), new_state.unbind()):
            write(target, part, "set_state")
        return self


def draw_bits(op: str, generator: Generator | None, shape: tuple[int, ...], dtype: DType) -> Tensor:
    """Fresh random int32 or int64 elements from `generator`, or from the default one."""
    if generator is None:
        generator = modes.generator or default_generator
    if not isinstance(generator, Generator):
        raise TypeError(f"{op}: argument 'generator' must be a pliant.Generator, not {type(generator).__name__}")
    if dtype is dtypes.int32 and modes.device != "meta":
        require(math.prod(shape) <= 2**32, op + ": shape {} is too large for one draw; split it", shape)
    state = generator._state
    write(state, add(state, number(STATE_INCREMENT, dtypes.int64)), op)
    return random_bits(state, shape=shape, dtype=dtype)


def manual_seed(seed: int) -> Generator:
    """Seed the default generator, and return it."""
    return default_generator.manual_seed(seed)


def seed() -> int:
    """Give the default generator an unpredictable seed, and return that."""
    return default_generator.seed()


def initial_seed() -> int:
    """The seed from which the default generator started."""
    return default_generator.initial_seed()


def get_rng_state() -> Tensor:
    """The state of the default generator."""
    return default_generator.get_state()


def set_rng_state(new_state: Tensor) -> None:
    """Resume the default generator from a result of `get_rng_state`."""
    default_generator.set_state(new_state)


default_generator = Generator()
default_generator.seed()
