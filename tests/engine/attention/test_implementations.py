"""Every paged attention implementation against the dense reference, on random batches.

Without a GPU, Triton's interpreter runs the CUDA kernels on the CPU.
"""

import numpy as np
import pytest
import torch

from ata_integrations.engine.attention import metadata, portable
from ata_integrations.engine.attention.dense import DenseContext
from ata_integrations.engine.attention.interface import LayerOptions
from ata_integrations.engine.forward import assign_rows
from ata_integrations.engine.kv_tensors import KVTensors, locate_slots
from ata_integrations.engine.sequence import ScheduledTokens, Sequence
from ata_integrations.steering.steerer import SpanBias
from tests.engine.dispatch import OperationRecorder

KERNEL_DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
CPU = torch.device("cpu")


def create_portable_context(batch, kv_tensors, group_size):
    return portable.PortableContext((0,), batch, kv_tensors)


def create_cuda_context(batch, kv_tensors, group_size):
    pytest.importorskip("triton")
    from ata_integrations.engine.attention.cuda import CacheOffsets, CUDAContext

    offsets = CacheOffsets(kv_tensors)
    offsets.update_table()
    packed = metadata.build_metadata(batch, batch[-1].rows.stop, group_size, 8)
    return CUDAContext((0,), offsets, torch.tensor(packed.array).to(KERNEL_DEVICE), packed, set())


implementations = pytest.mark.parametrize(
    ("create_context", "device"),
    [(create_portable_context, CPU), (create_cuda_context, KERNEL_DEVICE)],
    ids=["portable", "kernels"],
)


class RandomBatch:
    """Sequences of (length, scheduled token count), in shuffled slots of a NaN-filled cache."""

    def __init__(
        self,
        create_context,
        device,
        lengths,
        heads=(4, 2),
        dims=(16, 16),
        shared_length=0,
        steered=True,
    ):
        random, (head_count, kv_head_count) = np.random.default_rng(0), heads
        torch.manual_seed(0)
        self.kv_tensors = KVTensors(transposes_cpu_keys=create_context is create_portable_context)
        capacity = 1 + sum(length for length, _ in lengths)
        all_keys, all_values = (torch.randn(kv_head_count, capacity, d).to(device) for d in dims)
        self.kv_tensors.add_layer(0, all_keys, all_values)
        self.kv_tensors.ensure_capacity(capacity, capacity)
        self.kv_tensors.keys[0].fill_(torch.nan), self.kv_tensors.values[0].fill_(torch.nan)
        free_slots, self.batch, self.inputs = 1 + random.permutation(capacity - 1), [], {}
        shared_slots = free_slots[:shared_length]
        for length, token_count in lengths:
            slots, free_slots = free_slots[:length].astype(np.int32), free_slots[length:]
            slots[:shared_length] = shared_slots
            sequence = Sequence([], block_table=slots)
            sequence.steerer.strengths = 3 * random.random((1, head_count), np.float32)
            positions = range(length - token_count, length)
            scheduled = ScheduledTokens(sequence, positions, [0] * token_count, 0, 0)
            for _ in range(3 * steered):
                queries = range(random.integers(positions.start - 1, length), length + 1)
                keys = range(*sorted(random.integers(shared_length // 2, length, 2).tolist()))
                scheduled.biases.append(SpanBias(queries, keys, *random.uniform(-1, 4, 2)))
            indices = torch.tensor(slots).long().to(device)
            query = torch.randn(head_count, length, dims[0]).to(device)
            self.inputs[scheduled] = query, all_keys[:, indices], all_values[:, indices]
            cached = indices[: positions.start]
            self.kv_tensors.write_slots(
                0,
                locate_slots(slots[: positions.start], device),
                all_keys[:, cached],
                all_values[:, cached],
            )
            self.batch.append(scheduled)
        assign_rows(self.batch)
        self.create_context = lambda: create_context(
            self.batch, self.kv_tensors, head_count // kv_head_count
        )
        self.packed_inputs = [
            torch.cat([self.inputs[s][index][:, s.positions.start :] for s in self.batch], dim=1)
            for index in range(3)
        ]

    def compute_attention(self, options):
        return self.create_context().compute_attention(*self.packed_inputs, options)

    def assert_matches_reference(self, options):
        actual = self.compute_attention(options)
        for scheduled in self.batch:
            strengths = torch.tensor(scheduled.sequence.steerer.strengths)
            reference = DenseContext((0,), scheduled.biases, strengths)
            expected = reference.compute_attention(*self.inputs[scheduled], options)
            expected = expected[scheduled.positions.start :]
            torch.testing.assert_close(actual[scheduled.rows], expected, atol=2e-5, rtol=1e-4)


@implementations
@pytest.mark.parametrize(
    "lengths", [[(1, 1), (300, 1), (70, 3)], [(150, 20), (33, 1)], [(200, 90), (130, 2), (9, 9)]]
)
@pytest.mark.parametrize("features", ["plain", "window", "softcap_and_sinks"])
def test_steered_batch_matches_dense_reference(create_context, device, lengths, features):
    options = {
        "plain": LayerOptions(0, 0.3),
        "window": LayerOptions(0, 0.3, window=100),
        "softcap_and_sinks": LayerOptions(0, 0.3, 0, 2.0, torch.arange(4.0, device=device)),
    }[features]
    RandomBatch(create_context, device, lengths).assert_matches_reference(options)


@implementations
@pytest.mark.parametrize(
    ("heads", "dims"), [((3, 3), (16, 16)), ((7, 1), (24, 40)), ((20, 1), (16, 16))]
)
def test_irregular_head_shapes_match_dense_reference(create_context, device, heads, dims):
    batch = RandomBatch(create_context, device, [(80, 21), (70, 1)], heads, dims)
    batch.assert_matches_reference(LayerOptions(0, 0.2))


@implementations
@pytest.mark.parametrize("steered", [False, True])
@pytest.mark.parametrize("window", [0, 100])
def test_shared_prefix_matches_dense_reference(create_context, device, steered, window):
    lengths = [(310, 1), (330, 4), (301, 1)]
    batch = RandomBatch(create_context, device, lengths, shared_length=300, steered=steered)
    batch.assert_matches_reference(LayerOptions(0, 0.3, window))


def test_prefill_in_chunks_of_heads_matches_dense_reference(monkeypatch):
    monkeypatch.setattr(portable, "MAX_CPU_GATHER_ELEMENT_COUNT", 2 * 80 * 16)
    batch = RandomBatch(create_portable_context, CPU, [(80, 21)], (6, 3))
    batch.assert_matches_reference(LayerOptions(0, 0.2))
    batch.assert_matches_reference(LayerOptions(0, 0.2, sinks=torch.arange(6.0)))


def test_kernels_read_shared_prefix_once():
    lengths = [(1010, 1)] * 4
    batch = RandomBatch(create_portable_context, CPU, lengths, shared_length=1000, steered=False)
    array = metadata.build_metadata(batch.batch, 4, 2, 8).array
    segments = array[array[2] :].reshape(-1, metadata.SEGMENT_SIZE)
    assert (segments[:, 1] - segments[:, 0]).sum() == 1000 + 4 * 10


@implementations
def test_decode_step_does_not_copy_kv_cache(create_context, device):
    batch = RandomBatch(create_context, device, [(1000, 1)], (2, 2), (128, 128))
    with OperationRecorder() as recorder:
        batch.compute_attention(LayerOptions(0, 0.1))
    key_bytes = 2 * 1000 * 128 * 4
    assert 0 < recorder.peak_bytes < key_bytes / 8
    assert not recorder.synchronizing_operations


@implementations
def test_steered_prefill_memory_is_linear_in_context(create_context, device, monkeypatch):
    monkeypatch.setattr(portable, "MAX_MASK_ELEMENT_COUNT", 2**13)
    peaks = []
    for length in (256, 1024):
        batch = RandomBatch(create_context, device, [(length, length // 16)], (2, 1))
        with OperationRecorder() as recorder:
            batch.compute_attention(LayerOptions(0, 0.3))
        peaks.append(recorder.peak_bytes)
    assert 0 < peaks[1] <= 4 * peaks[0]
