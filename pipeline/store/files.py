"""A store's files, on a disk or behind a URL. Whatever is written appears whole or not at all."""

import os
import shutil
import time
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import urlsplit

from vqa_pipe.pipeline.errors import InputError, cause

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

    def children(self) -> list[str]:
        try:
            return [name for name in os.listdir(self.url) if not name.startswith(_TEMPORARY)]
        except FileNotFoundError:
            return []

    def sizes(self, folder: str) -> dict[str, int]:
        """Every file below `folder`, by its path from there."""
        top = f"{self.url}/{folder}"
        return {
            f"{path}/{name}"[len(top) + 1 :]: os.path.getsize(f"{path}/{name}")
            for path, _, names in os.walk(top)
            for name in names
        }

    def replace(self, name: str, data: bytes) -> None:
        with self._staged({"file": data}) as staged:
            Path(self.url, name).parent.mkdir(exist_ok=True)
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

    def sweep(self) -> None:
        """Remove what killed writers left half written."""
        for path in Path(self.url).glob(f"{_TEMPORARY}*"):
            with suppress(FileNotFoundError):
                if time.time() - path.stat().st_mtime > _ABANDONED_SECONDS:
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
    """An object store, where one object is written atomically and a folder's metadata goes last."""

    publishes_atomically = False

    def __init__(self, url: str) -> None:
        import fsspec

        address = urlsplit(url)
        if address.password or address.query:
            raise InputError("a store's URL must not hold credentials or a query: set them in the environment")
        self.url = url.rstrip("/")
        try:
            self._fs, self._root = fsspec.url_to_fs(self.url, use_listings_cache=False)
        except (ImportError, ValueError) as error:
            raise InputError(f"{url}: {cause(error)} (for s3://, install vqa-pipe[s3])") from None

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return RemoteFiles, (self.url,)  # never the file system, which may hold credentials

    def read(self, name: str, start: int = 0, stop: int | None = None) -> bytes:
        with _as_os_error():
            return self._fs.cat_file(f"{self._root}/{name}", start=start or None, end=stop)

    def read_all(self, names: list[str]) -> Iterator[bytes]:
        with ThreadPoolExecutor(32) as pool:
            yield from pool.map(self.read, names)

    def children(self) -> list[str]:
        with suppress(FileNotFoundError), _as_os_error():
            names = [path.rstrip("/").rpartition("/")[2] for path in self._fs.ls(self._root, detail=False)]
            return [name for name in names if not name.startswith(_TEMPORARY)]
        return []

    def sizes(self, folder: str) -> dict[str, int]:
        top = f"{self._root}/{folder}"
        with _as_os_error():
            return {path[len(top) + 1 :]: info["size"] for path, info in self._fs.find(top, detail=True).items()}

    def replace(self, name: str, data: bytes) -> None:
        with _as_os_error():
            self._fs.pipe_file(f"{self._root}/{name}", data)

    def publish(self, folder: str, files: dict[str, bytes]) -> None:
        for name in sorted(files, key=lambda name: name == METADATA):
            self.replace(f"{folder}/{name}", files[name])

    def remove(self, folder: str) -> None:
        for name in sorted(self.sizes(folder), key=lambda name: not name.endswith(METADATA)):
            with suppress(FileNotFoundError), _as_os_error():
                self._fs.rm_file(f"{self._root}/{folder}/{name}")

    def sweep(self) -> None:
        """Nothing is staged in an object store."""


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
