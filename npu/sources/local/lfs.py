"""Git LFS pointers, which a clone without `git lfs` leaves in place of a model's files."""

HEAD_BYTES = 64
LFS_POINTER = "a Git LFS pointer, not the file that it stands for; run `git lfs pull`"


def is_lfs_pointer(head: bytes) -> bool:
    return head.startswith(b"version https://git-lfs.github.com/spec/")
