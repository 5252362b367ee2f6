"""An allocator whose blocks are nameless temporary files."""

import mmap
import os
import tempfile
import weakref

from convws._memory.ledger import WorkspaceError


class DiskAllocator:
    def __init__(self, folder: str | None) -> None:
        self.folder = folder
        self._maps: list[weakref.ref[mmap.mmap]] = []

    def __call__(self, nbytes: int) -> mmap.mmap:
        try:
            with tempfile.TemporaryFile(dir=self.folder) as file:
                # A write to a mere hole would end the process, if the disk were full by then.
                os.posix_fallocate(file.fileno(), 0, nbytes)
                mapped = mmap.mmap(file.fileno(), nbytes)
        except OSError as error:
            raise WorkspaceError(
                f"a file of {nbytes} bytes could not be made in "
                f"{self.folder or tempfile.gettempdir()}: {error.strerror}"
            ) from error
        self._maps = [*(each for each in self._maps if each()), weakref.ref(mapped)]
        return mapped

    def release_pages(self) -> None:
        """Take the blocks out of this process's resident memory. Their contents stay."""
        for each in self._maps:
            if (mapped := each()) is not None:
                mapped.madvise(mmap.MADV_DONTNEED)
