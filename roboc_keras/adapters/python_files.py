"""The model that a user's own Python file builds."""

import importlib.util
import inspect
import sys
import traceback
from pathlib import Path
from typing import Any

from roboc_keras.adapters.runtime import first_line


def build(path: Path, name: str) -> Any:
    """Run the file, and take `name` from it: a model, or a function or class that makes one from nothing.

    The file can import its neighbours, as it could if Python had been started on it.
    """
    path = path.resolve()
    if str(path.parent) not in sys.path:
        sys.path.insert(0, str(path.parent))
    # Pickle and dataclasses look a module up by name, but one that is in use must not be replaced.
    taken = getattr(sys.modules.get(path.stem), "__file__", None) != str(path) and path.stem in sys.modules
    spec: Any = importlib.util.spec_from_file_location(f"users_{path.stem}" if taken else path.stem, path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        exec(compile(path.read_bytes(), str(path), "exec"), vars(module))
        if name in vars(module):
            found = vars(module)[name]
            return found() if _needs_no_arguments(found) else found
    except Exception as error:
        lines = [
            frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)
        ]
        place = f" in line {lines[-1]}" if lines else ""
        raise ValueError(f"{path} failed{place} with {first_line(error)}") from error
    raise ValueError(f"{path} defines no `{name}`. Name a function of it that returns the model.")


def _needs_no_arguments(value: Any) -> bool:
    if not (inspect.isfunction(value) or inspect.isclass(value)):
        return False
    try:
        inspect.signature(value).bind()
    except TypeError:
        return False
    return True
