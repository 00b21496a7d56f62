"""A test fails on one rank, which goes on to the fixture's barrier."""

import pytest
import torch
import torch.distributed as dist


@pytest.fixture
def rank():
    dist.init_process_group("gloo")
    yield dist.get_rank()
    dist.barrier()


def test_sum(rank):
    assert rank != 1  # <- here
    dist.all_reduce(torch.ones(4))


if __name__ == "__main__":
    pytest.main(["-q", "-c", "/dev/null", "--noconftest", "-p", "no:cacheprovider", __file__])
