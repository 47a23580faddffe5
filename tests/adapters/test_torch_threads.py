"""Calls through the adapter run on PyTorch's own threads, and on our pool wherever those cannot serve."""

import ctypes
import multiprocessing
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from calls import LARGE_CALLS, same_bits
from processes import TIMEOUT, needs_linux, run_alone

import fastnorm as fn
from fastnorm._runtime.openmp import runtime_of
from fastnorm._runtime.threads import borrower, current_team

torch = pytest.importorskip("torch")
ft = pytest.importorskip("fastnorm.torch")
host = pytest.importorskip("fastnorm.torch._bridge.host")

pytestmark = needs_linux

UNSET = dict.fromkeys(["FASTNORM_NUM_THREADS", "OMP_NUM_THREADS"])


def count_threads():
    return len(os.listdir("/proc/self/task"))


def train(_=None):
    """The results of a forward and a backward pass, which must be those of the array functions on one thread."""
    x = np.random.default_rng(0).standard_normal((600, 700), np.float32)
    tensor = torch.from_numpy(x).requires_grad_()
    y = ft.layer_norm(tensor, (700,))
    y.backward(tensor.detach())
    with fn.num_threads(1):
        expected, mean, rstd = fn.layer_norm(x, return_stats=True)
        dx = fn.layer_norm_backward(x, x, mean=mean, rstd=rstd)[0]
    return same_bits([y.detach().numpy(), tensor.grad.numpy()], [expected, dx])


def on_torchs(threads):
    return borrower(lambda: runtime_of(torch._C.__file__), lambda: threads)


def start_torch(threads):
    torch.set_num_threads(threads)
    torch.ones(2000, 2000).exp()


def on_torch_threads_alone():
    start_torch(5)
    before = set(os.listdir("/proc/self/task"))
    assert train()
    ft.layer_norm(torch.ones(100, 300), (300,))  # worth fewer threads than the runtime has
    ft.dropout(torch.ones(1 << 20, requires_grad=True)).sum().backward()
    assert set(os.listdir("/proc/self/task")) == before


def test_no_thread_starts_or_ends():
    run_alone(on_torch_threads_alone, env=UNSET)


def follow_both_limits():
    def threads():
        return host.on_torch_threads(current_team).threads

    for count in 7, 1, 3:
        torch.set_num_threads(count)
        assert threads() == count
    with fn.num_threads(2):
        assert threads() == 2
    fn.set_num_threads(1)
    assert threads() == 1


def test_the_count_is_torchs_within_our_own_settings():
    run_alone(follow_both_limits, env=UNSET)


@pytest.mark.parametrize("call", LARGE_CALLS, ids=str)
def test_the_same_bits_on_either_pool(call):
    arrays = call.arrays(call.dtypes[0])
    on_five = on_torchs(5)  # more than the runtime grants, on a small machine
    assert on_five(current_team).openmp
    assert same_bits(on_five(call.run, arrays), call.run(arrays))


def test_several_python_threads():
    with ThreadPoolExecutor(4) as callers:
        assert all(callers.map(train, range(16)))


def test_borrowed_threads_get_their_float_mode_back():
    tiny = torch.full((1 << 20,), 1e-40)
    expected = tiny * 1.0
    assert torch.set_flush_denormal(True)
    try:
        assert not ft.dropout(tiny).view(torch.int32).any()
    finally:
        torch.set_flush_denormal(False)
    assert torch.equal((tiny * 1.0).view(torch.int32), expected.view(torch.int32))


class Trainings(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return train()


def normalise_without_torch_operations():
    return ft.layer_norm(torch.from_numpy(np.ones((600, 700), np.float32)), (700,)).numpy().any()


def in_children(parent_used_us):
    start_torch(2)
    if parent_used_us:
        assert train()
    with multiprocessing.get_context("fork").Pool(1) as pool:  # whose OpenMP threads were left behind
        assert not pool.apply_async(normalise_without_torch_operations).get(TIMEOUT / 2)
    assert all(torch.utils.data.DataLoader(Trainings(), num_workers=2, multiprocessing_context="fork"))


@pytest.mark.parametrize("parent_used_us", [False, True])
def test_forked_children_and_data_loaders(parent_used_us):
    run_alone(in_children, parent_used_us, env=UNSET)


def inside_a_parallel_region():
    start_torch(2)
    assert train()
    before, verdicts = count_threads(), []
    on_two = on_torchs(2)
    x = np.ones((600, 700), np.float32)
    member = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: verdicts.append(on_two(fn.sum, x) == x.size))
    ctypes.CDLL(torch._C.__file__).GOMP_parallel(member, None, 2, 0)
    assert verdicts == [True, True]
    assert count_threads() == before + 1


def test_the_pool_serves_inside_a_parallel_region():
    run_alone(inside_a_parallel_region, env=UNSET)


def without_a_runtime():
    torch.backends.openmp.is_available = lambda: False
    start_torch(3)
    before = count_threads()
    assert train()
    assert count_threads() == before + 2


def test_the_pool_serves_where_there_is_no_runtime():
    run_alone(without_a_runtime, env=UNSET)
