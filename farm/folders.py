"""Lists the files under a folder."""

from collections.abc import Iterator
from pathlib import Path


def walk(folder: Path, hidden: bool, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """In order, following links except in circles. A folder that cannot be read stands for its files."""
    if (real := folder.resolve()) in above:
        return
    try:
        entries = [(path, path.is_dir()) for path in sorted(folder.iterdir()) if hidden or path.name[0] != "."]
    except OSError:
        entries = [(folder, False)]
    for path, is_folder in entries:
        yield from walk(path, hidden, (*above, real)) if is_folder else (path,)
