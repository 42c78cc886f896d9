"""The user's own modules and classes, which experiment files and commands name as ``module:Name``."""

import sys
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from gym_hardexplore.checks import check_choice

# Only these arguments name classes, besides those that end in _class. Text in any other stays text.
_CLASS_ARGUMENTS = ("activation_fn", "bonus", "policy")
_OUR_PACKAGES = ("gym_hardexplore", "sb3_ext", "__main__")

_folders: list[Path] = []


def search_in(folder: Path) -> None:
    """Look here too for the user's modules."""
    if folder.resolve() not in _folders:
        _folders.append(folder.resolve())


def import_user_module(name: str, purpose: str) -> ModuleType:
    """Import an installed module, or else one from the experiment file's folder or the current one."""
    if name not in sys.modules:
        search_in(Path.cwd())
        # They stay on the path, for the module's later imports and for worker processes.
        sys.path += [str(folder) for folder in _folders if str(folder) not in sys.path]
    try:
        return import_module(name)
    except Exception as error:
        raise ValueError(f"cannot import the module of {purpose}: {type(error).__name__}: {error}") from error


def load_class(path: str, kind: str) -> Any:
    """The class that ``module:Name`` names."""
    module_name, _, name = path.rpartition(":")
    module = import_user_module(module_name, f"{kind} {path!r}")
    if not isinstance(getattr(module, name, None), type):
        classes = [key for key, value in vars(module).items() if isinstance(value, type)]
        check_choice(f"class in {module_name}", name, classes)
    return getattr(module, name)


def with_classes(arguments: dict[str, Any]) -> dict[str, Any]:
    """A copy in which a value such as ``optimizer_class = "torch.optim:RMSprop"`` is that class."""
    loaded = dict(arguments)
    for name, value in arguments.items():
        if isinstance(value, dict):
            loaded[name] = with_classes(value)
        elif name == "features" and isinstance(value, str) and ":" in value:
            # It stays text, so that the agent can be saved, but its module must be within reach.
            import_user_module(value.rpartition(":")[0], f"features {value!r}")
        elif isinstance(value, str) and (name.endswith("_class") or name in _CLASS_ARGUMENTS):
            if ":" in value:
                loaded[name] = load_class(value, name)
            elif name not in ("bonus", "policy"):  # these two have short names as well
                raise ValueError(f'{name} must be "module:Class", as in "torch.optim:RMSprop", got {value!r}')
    return loaded


def local_modules() -> list[Path]:
    """The files and packages imported from the user's folders, which another machine would lack."""
    paths: set[Path] = set()
    for name, module in list(sys.modules.items()):
        spec = None if "." in name or name in _OUR_PACKAGES else getattr(module, "__spec__", None)
        if spec is not None:
            paths.update(map(Path, spec.submodule_search_locations or [spec.origin] * spec.has_location))
    return sorted(path for path in paths if path.parent.resolve() in _folders)
