"""Reading and writing the JSON files that carry a format version."""

from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

import msgspec

from pytest_torchcrash import debug, files
from pytest_torchcrash.errors import TorchcrashError

Content = TypeVar("Content")


class _Version(msgspec.Struct):
    version: int


@dataclass(frozen=True)
class FileFormat(Generic[Content]):
    """`version` is the one that this release writes. Errors call such a file `noun`."""

    file_name: str
    noun: str
    content: type[Content]
    version: int
    limit_mib: int

    def locate(self, path: Path) -> Path:
        """`path` is the file, or its folder."""
        return path / self.file_name if path.is_dir() else path

    def load(self, path: Path) -> Content:
        path = self.locate(path)
        return self.parse(files.read_text(path, self.limit_mib), str(path))

    def parse(self, text: str, origin: str) -> Content:
        """`origin` names the text in errors."""
        if len(text) > self.limit_mib << 20:
            raise TorchcrashError(f"{origin}: larger than the limit of {self.limit_mib} MiB.")
        try:
            self._check_version(msgspec.json.decode(text, type=_Version).version, origin)
            return msgspec.json.decode(text, type=self.content)
        except msgspec.ValidationError as error:
            raise TorchcrashError(
                f"{origin}: not a valid torchcrash {self.noun}: {error}."
            ) from None
        except (msgspec.DecodeError, RecursionError) as error:
            raise TorchcrashError(f"{origin}: {self._damage(text, error)}.") from None

    def encode(self, content: Content) -> str:
        return msgspec.json.format(msgspec.json.encode(content), indent=1).decode() + "\n"

    def save(self, content: Content, folder: Path, name: str | None = None) -> None:
        """Into a folder of our own."""
        path = folder / (name or self.file_name)
        files.write_atomically(path, self.encode(content).encode(), private=True)

    def is_ours(self, data: bytes) -> bool:
        """Whether a file has this format, for `files.write_output`."""
        with debug.ignoring(TorchcrashError):
            self.parse(files.decode(data), self.file_name)
            return True
        return False

    def _check_version(self, version: int, origin: str) -> None:
        if version > self.version:
            raise TorchcrashError(
                f"{origin}: the {self.noun} has format version {version}, and this release reads"
                f" up to {self.version}. Upgrade pytest-torchcrash."
            )
        if version < 1:
            raise TorchcrashError(
                f"{origin}: not a valid torchcrash {self.noun}: its version is {version}."
            )

    def _damage(self, text: str, error: Exception) -> str:
        if not text.strip():
            return "the file is empty"
        if "\n<<<<<<< " in "\n" + text:
            return "the file has an unresolved merge conflict"
        if "truncated" in str(error):
            return f"the {self.noun} is truncated"
        return f"the {self.noun} is not valid JSON ({error})"
