"""`folder:///PATH` keeps each object in a file."""

import uuid
from pathlib import Path


class FolderStore:
    def __init__(self, url):
        self.folder = Path(url.removeprefix("folder://"))
        self.folder.mkdir(parents=True, exist_ok=True)

    def get(self, names):
        return [self._read(name) for name in names]

    def put(self, objects):
        for name, data in objects.items():
            temporary = self.folder / f"{uuid.uuid4()}.tmp"
            temporary.write_bytes(data)
            temporary.replace(self.folder / name)

    def delete(self, names):
        for name in names:
            (self.folder / name).unlink(missing_ok=True)

    def _read(self, name):
        try:
            return (self.folder / name).read_bytes()
        except FileNotFoundError:
            return None
