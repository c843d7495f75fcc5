"""The user's Python: modules found beside the config, run from the very text that their hash names."""

import ast
import importlib
import os
import sys
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from functools import cache
from hashlib import sha256
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import CodeType, ModuleType

from sayso.config.source import ConfigError, Problem, Stamps, stamp

_ALIAS = "_sayso_"


class Code:
    """The modules of one load, and the finder through which they import each other. Each file is read once."""

    def __init__(self, folder: Path, texts: Mapping[Path, bytes]) -> None:
        self.folder, self.texts = folder, dict(texts)
        self.stamps: Stamps = {path: stamp(path) for path in texts}
        self._standing_in = bool(texts)
        self._folders = [str(folder)]
        self._names: set[str] = set()
        self._shelved: dict[str, ModuleType] = {}

    @classmethod
    def for_load(cls, folder: Path, texts: Mapping[Path, bytes]) -> "Code":
        """The modules in use if none of their files has changed, else fresh ones. `texts` stand in for files."""
        importlib.invalidate_caches()
        old = _installed_code()
        if (
            old
            and old.folder == folder
            and not (texts or old._standing_in)
            and all(stamp(path) == seen for path, seen in old.stamps.items())
        ):
            return old
        (new := cls(folder, texts)).install()
        return new

    def install(self) -> None:
        """Be what `import` finds, in place of another load's modules."""
        if (old := _installed_code()) is not self:
            if old:
                sys.meta_path.remove(old)
                old._shelved = {name: sys.modules.pop(name) for name in old._names if name in sys.modules}
            sys.modules.update(self._shelved)
            sys.meta_path.insert(0, self)

    def module(self, name: str) -> ModuleType:
        """One beside the config, or else an installed one."""
        file = self.folder / f"{name.replace('.', '/')}.py"
        return self.file(file) if "." not in name and file.is_file() else self._import(name)

    def file(self, path: Path) -> ModuleType:
        parts = path.with_suffix("").relative_to(self.folder).parts if path.is_relative_to(self.folder) else ()
        if str(path.parent) not in self._folders and not (parts and (path.parent / "__init__.py").exists()):
            self._folders.append(str(path.parent))  # It may import its neighbours.
        name = ".".join(parts) if str(path.parent) not in self._folders else path.stem
        top = name.partition(".")[0]
        ours = top.isidentifier() and (top in self._names or (top not in sys.modules and not self._installed(top)))
        if ours and getattr(module := self._import(name), "__file__", None) == str(path):
            return module
        # Its name, such as `calendar`, is another module's, which it must not replace for all of Sayso.
        alias = _ALIAS + sha256(bytes(path)).hexdigest()[:12]
        if alias not in sys.modules:
            spec = spec_from_file_location(alias, path, loader=_Loader(alias, str(path), self))
            assert spec and spec.loader
            self._names.add(alias)
            try:
                with self._reported():
                    spec.loader.exec_module(sys.modules.setdefault(alias, module_from_spec(spec)))
            except BaseException:
                del sys.modules[alias]
                raise
        return sys.modules[alias]

    def hashes(self, files: Sequence[Path]) -> dict[str, str]:
        """The SHA-256 of these files, and of all ours that they name in an `import`, even inside a function."""
        found = {file.name: _hash_at_first(file) for file in files if file not in self.texts and file.is_file()}
        todo = [file for file in files if file in self.texts]
        while todo:
            if (name := os.path.relpath(file := todo.pop(), self.folder)) not in found:
                found[name] = sha256(self.read(file)).hexdigest()
                todo += self._imported_by(file)
        return found

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        if path is not None and name.partition(".")[0] not in self._names:
            return None
        spec = PathFinder.find_spec(name, self._folders if path is None else path)
        if spec is None or (path is None and self._installed(name)):
            return None
        if isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Loader(name, spec.loader.path, self)
        elif spec.submodule_search_locations is not None:  # A plain folder, which Python would seek on its own path.
            spec.submodule_search_locations = list(spec.submodule_search_locations)
        self._names.add(name)
        return spec

    def read(self, path: Path) -> bytes:
        if path not in self.texts:
            self.stamps[path] = stamp(path)
            self.texts[path] = path.read_bytes()
        return self.texts[path]

    def _imported_by(self, file: Path) -> Iterator[Path]:
        with self._reported():
            tree = ast.parse(self.read(file), str(file))
        if (package := file.with_name("__init__.py")).is_file() and str(file.parent) not in self._folders:
            yield package
        for node in ast.walk(tree):
            if isinstance(node, ast.Import | ast.ImportFrom):
                level, start = getattr(node, "level", 0), (getattr(node, "module", None) or "").split(".")
                bases = file.parents[level - 1 : level] if level else list(map(Path, self._folders))
                for parts in ([*filter(None, start), *alias.name.split(".")] for alias in node.names):
                    places = [found for base in bases if (found := _files_on_the_way(base, parts))]
                    if len(places) > 1:
                        twins = " and ".join(os.path.relpath(found[0], self.folder) for found in places)
                        raise ConfigError(
                            Problem(file, node.lineno, f"this could import either of {twins}; rename one")
                        )
                    yield from places[0] if places else ()

    def _installed(self, name: str) -> bool:
        """`python -m` puts the working folder on the path, and that is no installation."""
        specs = (finder.find_spec(name, None) for finder in sys.meta_path if finder is not self)
        found = next(filter(None, specs), None)
        places = [*(found.submodule_search_locations or ()), found.origin] if found else []
        return bool(places) and os.path.dirname(places[0] or "") not in self._folders

    def _import(self, name: str) -> ModuleType:
        with self._reported():
            return importlib.import_module(name)

    @contextmanager
    def _reported(self) -> Iterator[None]:
        try:
            with redirect_stdout(sys.stderr):  # A command's own output stays data.
                yield
        except (Exception, SystemExit) as error:  # noqa: BLE001  The boundary with the user's code.
            places = [(frame.filename, frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
            places += [(error.filename or "", error.lineno)] if isinstance(error, SyntaxError) else []
            own = [(Path(file), line) for file, line in places if Path(file) in self.texts]
            cause = f"{type(error).__name__}: {getattr(error, 'msg', None) or error}"
            if not own:
                raise ImportError(cause) from None
            raise ConfigError(Problem(*own[-1], cause)) from None


class _Loader(SourceFileLoader):
    """Python's cache goes by size and whole seconds, so it could run other code than what was hashed."""

    def __init__(self, name: str, path: str, code: Code) -> None:
        super().__init__(name, path)
        self._code = code

    def get_code(self, fullname: str) -> CodeType:
        return compile(self._code.read(Path(self.path)), self.path, "exec", dont_inherit=True)


def _installed_code() -> Code | None:
    return next((finder for finder in sys.meta_path if isinstance(finder, Code)), None)


def _files_on_the_way(base: Path, parts: Sequence[str]) -> list[Path]:
    steps = (base.joinpath(*parts[:length]) for length in range(1, len(parts) + 1))
    return [
        file for step in steps for file in (step / "__init__.py", step.with_name(f"{step.name}.py")) if file.is_file()
    ]


@cache
def _hash_at_first(installed: Path) -> str:
    """An installed module is imported once, whatever becomes of its file."""
    return sha256(installed.read_bytes()).hexdigest()
