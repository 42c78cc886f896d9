"""The user's own modules and classes, which experiment files and commands name as ``module:Name``."""

import ast
import hashlib
import sys
from collections.abc import Iterator
from functools import cache
from importlib import import_module
from importlib.util import resolve_name
from pathlib import Path
from types import ModuleType
from typing import Any

import gymnasium as gym

from gym_hardexplore.checks import check_choice
from sb3_ext.experiments.runs.arguments import flatten
from sb3_ext.experiments.runs.spec import RunSpec

# Only these arguments name classes, besides those that end in _class. Text in any other stays text.
_CLASS_ARGUMENTS = ("activation_fn", "bonus", "policy")
_OUR_PACKAGES = ("gym_hardexplore", "sb3_ext", "__main__")
_INSTALLED = {"site-packages", "dist-packages"}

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


def source_digests(spec: RunSpec) -> dict[str, str]:
    """A digest of each of the user's modules that a built run names, and of theirs that those import.

    Comments and layout do not count. Installed packages are not the user's, unless installed as editable.
    """
    texts = [spec.agent, spec.env_id, *(wrapper["class"] for wrapper in spec.wrappers)]
    texts += [value for _, value in flatten(spec.agent_args) if isinstance(value, str)]
    texts.append(str(gym.spec(spec.env_id.rpartition(":")[2]).entry_point))
    waiting, digests = [text.rpartition(":")[0] for text in texts], {}
    while waiting:
        name = waiting.pop()
        path = Path(getattr(sys.modules.get(name), "__file__", None) or "")
        is_library = name.partition(".")[0] in (*_OUR_PACKAGES, *sys.stdlib_module_names)
        if name in digests or path.suffix != ".py" or is_library or _INSTALLED & set(path.parts):
            continue
        tree = _source_of(sys.modules[name])
        digests[name] = hashlib.sha256(ast.unparse(tree).encode()).hexdigest()[:16]
        waiting += _imported(tree, sys.modules[name].__package__)
    return dict(sorted(digests.items()))


@cache
def _source_of(module: ModuleType) -> ast.AST:
    """Read once, since a sweep goes on with the code that it imported while the user edits the file."""
    return ast.parse(Path(str(module.__file__)).read_bytes())


def _imported(tree: ast.AST, package: str | None) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and (package or not node.level):
            parent = resolve_name("." * node.level + (node.module or ""), package)
            yield from (parent, *(f"{parent}.{alias.name}" for alias in node.names))


def local_modules() -> list[Path]:
    """The files and packages imported from the user's folders, which another machine would lack."""
    paths: set[Path] = set()
    for name, module in list(sys.modules.items()):
        spec = None if "." in name or name in _OUR_PACKAGES else getattr(module, "__spec__", None)
        if spec is not None:
            paths.update(map(Path, spec.submodule_search_locations or [spec.origin] * spec.has_location))
    return sorted(path for path in paths if path.parent.resolve() in _folders)
