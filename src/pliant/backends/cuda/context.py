"""What a process keeps for one GPU: its driver, its pool of memory and its loaded kernels."""

from __future__ import annotations

from collections.abc import Callable

from pliant.backends.cuda import ptx
from pliant.backends.cuda.driver import Driver, DriverError, Function
from pliant.backends.cuda.memory import Pool


class Context:
    """One GPU. Kernels of one form are loaded once, whichever programs use them, and stay loaded."""

    def __init__(self, driver: Driver) -> None:
        name, capability = driver.properties.name, driver.properties.capability
        if capability < ptx.OLDEST_CAPABILITY:
            raise DriverError(
                f"cuda: the {name} has compute capability {capability}, but Pliant needs {ptx.OLDEST_CAPABILITY} or "
                "newer; use the CPU"
            )
        self.driver = driver
        self.pool = Pool(driver)
        self._functions: dict[str, Function] = {}

    def function(self, name: str, form: str, write: Callable[[], str], shared_bytes: int) -> Function:
        """The kernel of this form, whose LLVM IR `write` gives."""
        if form not in self._functions:
            module = self.driver.load(ptx.fetch(form, write))
            self._functions[form] = self.driver.function(module, name, shared_bytes)
        return self._functions[form]
