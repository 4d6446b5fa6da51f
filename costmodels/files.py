"""Reading users' text files, and writing files so that a failure never leaves half of one."""

import codecs
import os
import shutil
import uuid
from pathlib import Path

from costmodels.errors import InputError


def read_text(path: str | os.PathLike[str], limit_bytes: int) -> str:
    """The text of a UTF-8 file, or of a UTF-16 one with a byte-order mark, with every line ending as a newline."""
    try:
        with open(path, "rb") as file:
            data = file.read(limit_bytes + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except ValueError:
        raise InputError(f"Cannot read {path!r}: it is no valid path.") from None
    if len(data) > limit_bytes:
        raise InputError(f"{path} is larger than {limit_bytes:,} bytes, the limit for this kind of file.")
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not text: {error.reason} at byte {error.start}. Save it as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def check_writable(path: str | os.PathLike[str]) -> None:
    """Catches the usual mistakes before long work."""
    if os.path.isdir(path) or not Path(path).parent.is_dir():
        raise InputError(f"Cannot write {path}. Give a file in a folder that exists.")


def write_atomically(path: str | os.PathLike[str], content: str | bytes) -> None:
    """Writes all of `content` (text as UTF-8), or leaves the file as it was. An existing file keeps its mode."""
    data = content.encode() if isinstance(content, str) else content
    try:
        if os.path.exists(path) and not os.path.isfile(path):
            Path(path).write_bytes(data)  # a pipe or /dev/stdout must not be replaced
        else:
            _replace(Path(os.path.realpath(path)), data)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from None


def _replace(target: Path, data: bytes) -> None:
    temporary = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with open(temporary, "xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, temporary)
        os.replace(temporary, target)
    finally:
        temporary.unlink(missing_ok=True)
