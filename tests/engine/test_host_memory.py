import mmap
import sys

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from ata_integrations.engine import host_memory


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc/self/maps")
def test_release_pages_frees_mapped_tensor_and_preserves_values(tmp_path):
    anonymous = torch.ones(2**22)
    save_file({"weight": anonymous}, path := tmp_path / "weights.safetensors")
    mapped = load_file(path)["weight"]

    def get_resident_bytes():
        return sum(m.rss for m in psutil.Process().memory_maps() if m.path == str(path.resolve()))

    assert mapped.sum() == 2**22 and get_resident_bytes() >= mapped.nbytes
    for tensor in (mapped, anonymous):
        host_memory.release_mapped_pages(tensor, host_memory.find_mappings(is_file_backed=True))
    assert get_resident_bytes() < mapped.nbytes // 4
    assert mapped.sum() == anonymous.sum() == 2**22


def test_only_written_blocks_are_collapsed_and_keep_their_values():
    if not host_memory.find_resident_blocks():
        pytest.skip("needs transparent huge pages")
    size = host_memory.HUGE_PAGE_SIZE
    buffer = torch.frombuffer(mmap.mmap(-1, 8 * size, mmap.MAP_PRIVATE), dtype=torch.uint8)
    start = -buffer.data_ptr() % size
    buffer[start : start + 2 * size] = 7
    addresses = range(buffer.data_ptr() + start, buffer.data_ptr() + 7 * size, size)
    assert host_memory.find_resident_blocks().intersection(addresses) == set(addresses[:2])
    host_memory.collapse_block(addresses[0])
    assert (buffer[start : start + 2 * size] == 7).all()
