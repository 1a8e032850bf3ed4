"""A store's files, on a disk or behind a URL. Whatever is written appears whole or not at all."""

import os
import shutil
import time
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from vqa_pipe.pipeline.core.errors import InputError, cause

METADATA = "zarr.json"
_TEMPORARY = ".tmp-"
_ABANDONED_SECONDS = 3600


class LocalFiles:
    publishes_atomically = True

    def __init__(self, path: str) -> None:
        self.url = os.path.abspath(os.path.expanduser(path))

    def read(self, name: str, start: int = 0, stop: int | None = None) -> bytes:
        with open(f"{self.url}/{name}", "rb", buffering=0) as file:
            return file.read() if stop is None else os.pread(file.fileno(), stop - start, start)

    def read_all(self, names: list[str]) -> Iterator[bytes]:
        return map(self.read, names)

    def children(self, folder: str = "") -> list[str]:
        try:
            return [name for name in os.listdir(f"{self.url}/{folder}") if not name.startswith(".")]
        except FileNotFoundError:
            return []

    def sizes(self, folder: str) -> dict[str, int]:
        """Every file below `folder`, by its path from there."""
        top, sizes = f"{self.url}/{folder}", {}
        for path, _, names in os.walk(top):
            for name in names:
                with suppress(FileNotFoundError):  # a link that leads nowhere is a missing file
                    sizes[f"{path}/{name}"[len(top) + 1 :]] = os.path.getsize(f"{path}/{name}")
        return sizes

    def create(self, name: str, data: bytes) -> None:
        """Write a file unless it exists. Of several writers at once, the first wins."""
        with self._staged({"file": data}) as staged:
            Path(self.url, name).parent.mkdir(parents=True, exist_ok=True)
            try:
                os.link(staged / "file", Path(self.url, name))
            except OSError:  # it exists, or the file system has no hard links
                if not Path(self.url, name).exists():
                    os.replace(staged / "file", Path(self.url, name))

    def replace(self, name: str, data: bytes) -> None:
        with self._staged({"file": data}) as staged:
            Path(self.url, name).parent.mkdir(parents=True, exist_ok=True)
            os.replace(staged / "file", Path(self.url, name))

    def publish(self, folder: str, files: dict[str, bytes]) -> None:
        """Add a folder. Its name stands for its content, so another writer may have been first."""
        target = Path(self.url, folder)
        with self._staged(files) as staged:
            try:
                staged.rename(target)
            except OSError:
                if not target.is_dir():
                    raise

    def remove(self, folder: str) -> None:
        doomed = self._temporary()
        with suppress(FileNotFoundError):
            Path(self.url, folder).rename(doomed)
            shutil.rmtree(doomed, ignore_errors=True)

    def sweep(self, older_than_seconds: float = _ABANDONED_SECONDS) -> None:
        """Remove what killed writers left half written."""
        for path in Path(self.url).glob(f"{_TEMPORARY}*"):
            with suppress(FileNotFoundError):
                if time.time() - path.stat().st_mtime >= older_than_seconds:
                    shutil.rmtree(path, ignore_errors=True)

    def _temporary(self) -> Path:
        return Path(self.url, _TEMPORARY + uuid.uuid4().hex)

    @contextmanager
    def _staged(self, files: dict[str, bytes]) -> Iterator[Path]:
        staged = self._temporary()
        try:
            for name, data in files.items():
                (staged / name).parent.mkdir(parents=True, exist_ok=True)
                with open(staged / name, "wb") as file:
                    file.write(data)
                    file.flush()
                    os.fsync(file.fileno())
            yield staged
        finally:
            shutil.rmtree(staged, ignore_errors=True)


class RemoteFiles:
    """An object store or a file server, where one file is written atomically and a folder's metadata goes last."""

    publishes_atomically = False

    def __init__(self, url: str) -> None:
        address = urlsplit(url)
        if address.password or address.query:
            raise InputError("a store's URL must not hold credentials or a query: set them in the environment")
        self.url = url.rstrip("/")
        try:
            self._connect()
        except (ImportError, ValueError, OSError) as error:
            raise InputError(f"{url}: {cause(error)} (for s3://, install vqa-pipe[s3])") from None
        self._has_folders = self._root.startswith("/")  # an object store's path starts with its bucket

    def _connect(self) -> None:
        import fsspec

        self._connection, self._root = fsspec.url_to_fs(self.url, use_listings_cache=False)
        self._process = os.getpid()

    @property
    def _fs(self) -> Any:
        """A forked process, such as a DataLoader's worker, cannot use its parent's connection."""
        if self._process != os.getpid():
            self._connect()
        return self._connection

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return RemoteFiles, (self.url,)  # never the file system, which may hold credentials

    def read(self, name: str, start: int = 0, stop: int | None = None) -> bytes:
        with _as_os_error():
            return self._fs.cat_file(f"{self._root}/{name}", start=start or None, end=stop)

    def read_all(self, names: list[str]) -> Iterator[bytes]:
        with ThreadPoolExecutor(32) as pool:
            yield from pool.map(self.read, names)

    def children(self, folder: str = "") -> list[str]:
        top = f"{self._root}/{folder}".rstrip("/")
        with suppress(FileNotFoundError), _as_os_error():
            names = [path.rstrip("/").rpartition("/")[2] for path in self._fs.ls(top, detail=False)]
            return [name for name in names if not name.startswith(".")]
        return []

    def sizes(self, folder: str) -> dict[str, int]:
        top = f"{self._root}/{folder}"
        with _as_os_error():
            return {path[len(top) + 1 :]: info["size"] for path, info in self._fs.find(top, detail=True).items()}

    def create(self, name: str, data: bytes) -> None:
        """Write a file unless it exists. An object store with conditional writes lets the first of several win."""
        path = f"{self._root}/{name}"
        with suppress(OSError), _as_os_error():
            if not self._has_folders:
                self._fs.pipe_file(path, data, mode="create")
        with _as_os_error():
            if not self._fs.exists(path):
                self.replace(name, data)

    def replace(self, name: str, data: bytes) -> None:
        path = f"{self._root}/{name}"
        with _as_os_error():
            if not self._has_folders:
                self._fs.pipe_file(path, data)
                return
            staged = f"{self._root}/{_TEMPORARY}{uuid.uuid4().hex}"
            self._fs.makedirs(path.rpartition("/")[0], exist_ok=True)
            self._fs.pipe_file(staged, data)
            self._fs.mv(staged, path)

    def publish(self, folder: str, files: dict[str, bytes]) -> None:
        for name in sorted(files, key=lambda name: name == METADATA):
            self.replace(f"{folder}/{name}", files[name])

    def remove(self, folder: str) -> None:
        for name in sorted(self.sizes(folder), key=lambda name: not name.endswith(METADATA)):
            with suppress(FileNotFoundError), _as_os_error():
                self._fs.rm_file(f"{self._root}/{folder}/{name}")
        if self._has_folders:
            with suppress(FileNotFoundError), _as_os_error():
                self._fs.rm(f"{self._root}/{folder}", recursive=True)

    def sweep(self, older_than_seconds: float = _ABANDONED_SECONDS) -> None:
        """A file server may hold one staged file for each kill. Servers' clocks differ, so it goes only at age 0."""
        if self._has_folders and not older_than_seconds:
            with _as_os_error():
                for path in self._fs.glob(f"{self._root}/{_TEMPORARY}*"):
                    self._fs.rm(path, recursive=True)


@contextmanager
def _as_os_error() -> Iterator[None]:
    """Each object store's client has exceptions of its own for a lost connection or bad credentials."""
    try:
        yield
    except OSError:
        raise
    except Exception as error:
        raise OSError(cause(error)) from error


Files = LocalFiles | RemoteFiles


@contextmanager
def probe(files: Files) -> Iterator[str]:
    """The name of a file that lies in the store for a while, to learn who can see it. It leaves no trace."""
    folder = _TEMPORARY + uuid.uuid4().hex
    was_there = isinstance(files, RemoteFiles) or os.path.exists(files.url)
    try:
        files.replace(f"{folder}/probe", b"probe")
    except OSError as error:
        raise InputError(f"cannot write to {files.url}: {cause(error)}") from None
    try:
        yield f"{folder}/probe"
    finally:
        with suppress(OSError):
            files.remove(folder)
            if not was_there:
                os.rmdir(files.url)


def files_at(location: str | os.PathLike[str]) -> Files:
    text = os.fspath(location).removeprefix("file://")
    return RemoteFiles(text) if "://" in text else LocalFiles(text)
