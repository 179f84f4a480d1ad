"""Makes each input once for a whole run of the tests, whichever worker asks for it first."""

import fcntl
import hashlib
import pickle
import shutil


def stamp(folder):
    """Differs after any write, replacement, removal or change of permissions in the folder."""
    return {path: path.lstat().st_ctime_ns for path in [folder, *folder.rglob("*")]}


class SharedInputs:
    """Refuses to hand out an input that a test has changed.

    Permissions would not do, since root ignores them and copies inherit them.
    """

    def __init__(self, root):
        self.root = root
        self.stamps = {}  # by folder, for those that this process has handed out
        root.mkdir(exist_ok=True)

    def get(self, make, *arguments, **keywords):
        """What make(an empty folder, *arguments, **keywords) returned, the one time that it ran."""
        call = repr((make.__module__, make.__qualname__, arguments, sorted(keywords.items())))
        folder = self.root / f"{make.__name__}-{hashlib.sha256(call.encode()).hexdigest()[:12]}"
        record = folder.with_suffix(".pickle")
        with folder.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not record.exists():
                shutil.rmtree(folder, ignore_errors=True)  # an earlier attempt may have failed
                folder.mkdir()
                result = make(folder, *arguments, **keywords)
                record.write_bytes(pickle.dumps((result, stamp(folder))))
        result, self.stamps[folder] = pickle.loads(record.read_bytes())
        self.assert_unchanged([folder])
        return result

    def assert_unchanged(self, folders):
        for folder in folders:
            assert stamp(folder) == self.stamps[folder], f"a test changed {folder}: give it a copy"
