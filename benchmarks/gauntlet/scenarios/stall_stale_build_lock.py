"""A killed run left its extension build lock behind. All ranks wait on it alike."""

# /// expect
# kind = "stall"
# causes = ["lock", "sleep"]
# culprits = [0, 1, 2]
# ///
import kit
from torch.utils.file_baton import FileBaton


def main():
    kit.start()
    (kit.SCRATCH / "lock").touch()
    kit.fault()
    FileBaton(kit.SCRATCH / "lock").wait()  # <-


main()
