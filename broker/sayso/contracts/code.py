"""The user's Python: modules found beside the config, run from the very text that their hash names."""

import importlib
import os
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from hashlib import sha256
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import CodeType, ModuleType

from sayso.config.source import ConfigError, Problem, Stamps, stamp

_ALIAS = "_sayso_"


class Code:
    """The modules of one load. It is also the finder through which they import each other."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.stamps: Stamps = {}
        self._folders = [str(folder)]
        self._hashes: dict[Path, str] = {}
        self._names: set[str] = set()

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
            with self._reported():
                spec.loader.exec_module(sys.modules.setdefault(alias, module_from_spec(spec)))
        return sys.modules[alias]

    def hashes(self, *more: Path) -> dict[str, str]:
        """The SHA-256 of each file that has been run, and of these."""
        others = {
            path: sha256(path.read_bytes()).hexdigest() for path in more if path not in self._hashes and path.is_file()
        }
        own = {os.path.relpath(path, self.folder): hash for path, hash in self._hashes.items()}
        return dict(sorted((own | {path.name: hash for path, hash in others.items()}).items()))

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        if path is not None and name.partition(".")[0] not in self._names:
            return None
        spec = PathFinder.find_spec(name, self._folders if path is None else path)
        if spec is None or (path is None and self._installed(name)):
            return None
        if isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Loader(name, spec.loader.path, self)
        elif (
            spec.submodule_search_locations is not None
        ):  # A plain folder, which Python would look for on its own path.
            spec.submodule_search_locations = list(spec.submodule_search_locations)
        self._names.add(name)
        return spec

    def read(self, path: Path) -> bytes:
        self.stamps[path] = stamp(path)
        self._hashes[path] = sha256(text := path.read_bytes()).hexdigest()
        return text

    def unload(self) -> dict[str, ModuleType]:
        sys.meta_path.remove(self)
        return {name: sys.modules.pop(name) for name in self._names if name in sys.modules}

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
            own = [(Path(file), line) for file, line in places if Path(file) in self._hashes]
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


@contextmanager
def loading(folder: Path) -> Iterator[Code]:
    """The modules in use if none of their files has changed, and otherwise fresh ones. A failure restores the old."""
    old = next((finder for finder in sys.meta_path if isinstance(finder, Code)), None)
    current = old and old.folder == folder and all(stamp(path) == seen for path, seen in old.stamps.items())
    importlib.invalidate_caches()
    if old and current:
        yield old
        return
    modules = old.unload() if old else {}
    sys.meta_path.insert(0, new := Code(folder))
    try:
        yield new
    except BaseException:
        new.unload()
        sys.modules.update(modules)
        sys.meta_path[:0] = [old] if old else []
        raise
