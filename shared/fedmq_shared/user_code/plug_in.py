"""A user's plug-in, called so that its errors stop the run with its name."""

import inspect
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from fedmq_shared.errors import InputError
from fedmq_shared.state_dict import pack_state, unpack_state
from fedmq_shared.tensors.packing import Tensors

_FIX = "Mend it, and run the same command again."
_OURS = (__file__, inspect.getfile(pack_state))


class PlugInError(InputError):
    """A user's plug-in raised an error, or returned something that cannot be used."""


class PlugIn:
    """A user's plug-in, made from an object, a class, a factory or a plain function.

    `spec` is the `file.py:factory` that it came from, if any.
    """

    kind: ClassVar[str]
    method: ClassVar[str]

    def __init__(self, source: Any, spec: str = "") -> None:
        self.name, self._spec = name_of(source), spec
        with self._named_on_error():
            self._inner = source() if self._is_factory(source) else source
        call = getattr(self._inner, self.method, self._inner)
        if not callable(call):
            made = "needs no argument, so it was called to make the plug-in, but its result "
            raise self._error(f"{made * (self._inner is not source)}has no method {self.method!r}")
        self.name = name_of(self._inner)
        self._call: Callable[..., Any] = call
        if hasattr(self._inner, "state_dict") != hasattr(self._inner, "load_state_dict"):
            raise self._error("has only one of state_dict and load_state_dict")

    def state_dict(self) -> Tensors:
        """The plug-in's state, under its name, so that no other plug-in is given it."""
        if not hasattr(self._inner, "state_dict"):
            return {}
        with self._named_on_error("cannot be saved, as its state_dict raised"):
            return {self._state_key: np.frombuffer(pack_state(self._inner.state_dict()), np.uint8)}

    def load_state_dict(self, state: Tensors) -> None:
        if self._state_key in state and hasattr(self._inner, "load_state_dict"):
            with self._named_on_error():
                self._inner.load_state_dict(unpack_state(state[self._state_key].tobytes()))

    @property
    def _state_key(self) -> str:
        return f"plug-in {self.name}"

    def _is_factory(self, source: Any) -> bool:
        if inspect.isclass(source):
            return True
        if hasattr(source, self.method) or not callable(source):
            return False
        parameters = inspect.signature(source).parameters.values()
        return all(parameter.default is not parameter.empty for parameter in parameters)

    def _run(self, *arguments: object) -> Any:
        with self._named_on_error():
            return self._call(*arguments)

    @contextmanager
    def _named_on_error(self, failure: str = "raised") -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:  # it is the user's code, and may raise anything
            cause = f"{type(error).__name__}: {error}"[:500]
            raise self._error(f"{failure} {cause}{_location(error)}") from error

    def _error(self, problem: str) -> PlugInError:
        origin = f" ({self._spec})" if self._spec else ""
        return PlugInError(f"The {self.kind} {self.name}{origin} {problem}. {_FIX}")


def name_of(source: object) -> str:
    """The name of a function or a class, or of an object's class."""
    return str(getattr(source, "__name__", type(source).__name__)).strip("<>")


def _location(error: BaseException) -> str:
    """The last line that ran in the file of the user's that was called first."""
    frames = [f for f in traceback.extract_tb(error.__traceback__)[1:] if f.filename not in _OURS]
    lines = [frame.lineno for frame in frames if frame.filename == frames[0].filename]
    return f" ({Path(frames[0].filename).name}, line {lines[-1]})" if frames else ""
