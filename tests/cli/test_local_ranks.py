import os
import time

import pytest
import torch
import torch.distributed as dist

from autosolve.cli import local_ranks


def total(offset, *, scale=1):
    value = torch.tensor((dist.get_rank() + offset) * scale)
    dist.all_reduce(value)
    return dist.get_rank(), value.item()


def leave_rank_0_waiting(how):
    if dist.get_rank() == 0:
        time.sleep(60)
    elif how == "raise":
        raise KeyError("only here")
    else:
        os._exit(3)


def test_results_come_by_rank_from_the_same_processes(ranks):
    assert ranks(3).run(total, 1, scale=2) == [(0, 12), (1, 12), (2, 12)]
    assert ranks(3).run(os.getpid) == ranks(3).run(os.getpid)
    assert ranks(3).run(torch.get_num_threads) == [1, 1, 1]


@pytest.mark.parametrize(
    ("how", "error", "message", "where"),
    [("raise", KeyError, "only here", "leave_rank_0_waiting"), ("die", ChildProcessError, "status 3", "rank 1")],
)
def test_a_failure_is_raised_and_the_ranks_start_again(ranks, monkeypatch, how, error, message, where):
    monkeypatch.setattr(local_ranks, "_GRACE", 0.5)
    with pytest.raises(error, match=message) as caught:
        ranks(2).run(leave_rank_0_waiting, how)
    assert where in str(caught.value.__cause__)
    assert ranks(2).run(total, 0) == [(0, 1), (1, 1)]


def test_a_hang_times_out(ranks):
    ranks(2).run(os.getpid)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(TimeoutError, match=r"Ranks \[0, 1\]"):
        patch.setattr(ranks(2), "timeout", 0.2)
        ranks(2).run(time.sleep, 60)
    assert ranks(2).run(total, 0) == [(0, 1), (1, 1)]
