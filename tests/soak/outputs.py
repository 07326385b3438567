"""The soak's store, and what its outputs are seen to hold, read past our own code."""

import time
from contextlib import contextmanager

FILES, LARGE = 200, 3_000_000
# Each file of an output holds the name of the attempt that has made it.
MAKE = f"""mkdir -p ~/out; for n in $(seq {FILES}); do echo $name > ~/out/$n; done
yes $name | head -c {LARGE} > ~/out/large"""


def maker(folder):
    """The attempt that has made all of an output, or None if that is partial or a mix."""
    files = {path.name: path.read_text() for path in folder.glob("*")}
    line = files.get("1") or "?"
    whole = {str(n): line for n in range(1, FILES + 1)} | {"large": (line * (LARGE // len(line) + 1))[:LARGE]}
    return line.strip() if files == whole else None


class Store:
    """A volume. Its URL leads to an empty folder while it is unmounted."""

    def __init__(self, folder):
        self.volume, self.empty, self.mount = folder / "volume", folder / "empty", folder / "store"
        self.volume.mkdir()
        self.empty.mkdir()
        self.mount.symlink_to(self.volume)
        self.url, self.published, self.changed, self._looked_at = f"file://{self.mount}", {}, set(), 0

    @contextmanager
    def unmounted(self):
        self._lead_to(self.empty)
        try:
            yield
        finally:
            self._lead_to(self.volume)

    def look(self):
        """Note each output that has just got its manifest, and now and then check all the others."""
        if is_time := time.monotonic() > self._looked_at + 30:
            self._looked_at = time.monotonic()
        for manifest in self.volume.glob("runs/*/*/*/*/out.manifest.json"):
            if manifest not in self.published:
                self.published[manifest] = self._state(manifest)
        if is_time:
            self.check_all()

    def check_all(self):
        self.changed |= {path for path, state in self.published.items() if self._state(path) != state}

    @property
    def partial(self):
        return [path for path, (name, _) in self.published.items() if name is None]

    def maker_of(self, url):
        return maker(self.volume / url.removeprefix(f"{self.url}/"))

    def _state(self, manifest):
        return maker(manifest.with_name("out")), manifest.exists() and manifest.read_text()

    def _lead_to(self, folder):
        (link := self.mount.with_name("next")).symlink_to(folder)
        link.replace(self.mount)
