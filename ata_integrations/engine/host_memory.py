"""Advice to Linux about this process's memory. Elsewhere these functions do nothing."""

import ctypes
import mmap
import sys
from pathlib import Path

import numpy as np
from torch import Tensor

HUGE_PAGE_SIZE = 2**21
_MADV_COLLAPSE = 25
_HUGE_PAGE_SETTING = Path("/sys/kernel/mm/transparent_hugepage/enabled")


def trim_heap() -> None:
    """Release the heap's free pages, which glibc would otherwise keep between live blocks."""
    if sys.platform == "linux" and (malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        malloc_trim(0)


def find_mappings(*, is_file_backed: bool) -> list[range]:
    """Return the address ranges that are backed by files, or else the writable anonymous ones."""
    if sys.platform != "linux":
        return []
    rows = map(bytes.split, Path("/proc/self/maps").read_bytes().splitlines())
    return [
        range(*(int(address, 16) for address in addresses.split(b"-")))
        for addresses, permissions, _, _, inode, *_ in rows
        if (inode != b"0" if is_file_backed else inode == b"0" and permissions == b"rw-p")
    ]


def release_mapped_pages(tensor: Tensor, file_mappings: list[range]) -> None:
    """Drop the pages of ``tensor`` if a file backs them. A later read loads them again."""
    pages = _align_range(range(tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes), mmap.PAGESIZE)
    if pages and any(pages[0] in mapping and pages[-1] in mapping for mapping in file_mappings):
        _call_libc("madvise", pages, mmap.MADV_DONTNEED)


def find_resident_blocks() -> set[int]:
    """Return the addresses of the fully resident anonymous blocks of ``HUGE_PAGE_SIZE`` bytes."""
    if not _HUGE_PAGE_SETTING.exists() or "[never]" in _HUGE_PAGE_SETTING.read_text():
        return set()
    addresses: set[int] = set()
    for mapping in find_mappings(is_file_backed=False):
        if blocks := _align_range(mapping, HUGE_PAGE_SIZE):
            flags = np.zeros((len(blocks) // HUGE_PAGE_SIZE, HUGE_PAGE_SIZE // mmap.PAGESIZE), "u1")
            _call_libc("mincore", blocks, ctypes.c_void_p(flags.ctypes.data))
            indices = np.flatnonzero((flags & 1).all(1)).tolist()
            addresses.update(blocks.start + index * HUGE_PAGE_SIZE for index in indices)
    return addresses


def collapse_block(address: int) -> None:
    """Move the block at ``address`` into one huge page, if the kernel (6.1 or later) can."""
    _call_libc("madvise", range(address, address + HUGE_PAGE_SIZE), _MADV_COLLAPSE)


def _align_range(addresses: range, alignment: int) -> range:
    """Return the largest part of ``addresses`` whose ends are multiples of ``alignment``."""
    return range(
        -(-addresses.start // alignment) * alignment, addresses.stop // alignment * alignment
    )


def _call_libc(name: str, addresses: range, argument: object) -> None:
    start, length = ctypes.c_void_p(addresses.start), ctypes.c_size_t(len(addresses))
    getattr(ctypes.CDLL(None), name)(start, length, argument)
