import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from costmodels.errors import InputError
from costmodels.timeline import Task, simulate


def test_streams_keep_their_order_and_overlap():
    timeline = simulate([Task("compute", 2), Task("comm", 3, after=(0,)), Task("comm", 1), Task("compute", 1)])
    assert (timeline.starts, timeline.ends, timeline.seconds) == ((0, 2, 5, 2), (2, 5, 6, 3), 6)
    assert simulate([]).seconds == 0


def test_a_medium_is_shared_only_while_both_run():
    tasks = [Task("a", 3, media=("link",)), Task("b", 1), Task("b", 1, media=("link",)), Task("c", 2, media=("disk",))]
    assert simulate(tasks).ends == (4, 1, 3, 2)


def test_the_busiest_of_a_tasks_media_sets_its_pace():
    tasks = [
        Task("a", 1, media=("x", "y")),
        Task("b", 1, media=("x",)),
        Task("c", 1, media=("x",)),
        Task("d", 2, media=("y",)),
    ]
    assert simulate(tasks).ends == (3, 3, 3, 3.5)


def test_a_pipeline_of_1_and_3_ms_takes_13_for_4_micro_batches():
    tasks = [Task("first", 1e-3)] * 4 + [Task("second", 3e-3, after=(index,)) for index in range(4)]
    assert simulate(tasks).seconds == pytest.approx(13e-3)


@pytest.mark.parametrize(
    "task", [Task("a", 1, after=(0,)), Task("a", 1, after=(-1,)), Task("a", -1), Task("a", float("nan"))]
)
def test_impossible_tasks_are_refused(task):
    with pytest.raises(InputError, match="Task 0"):
        simulate([task])


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.sampled_from("abc"), st.integers(0, 5), st.integers(0, 20), st.booleans()), max_size=20))
def test_tasks_start_when_ready_and_a_medium_loses_no_work(drawn):
    tasks = [
        Task(stream, seconds, (earlier,) * (earlier < index), ("link",) * shared)
        for index, (stream, seconds, earlier, shared) in enumerate(drawn)
    ]
    timeline = simulate(tasks)
    for index, task in enumerate(tasks):
        waits = [*task.after, *(other for other in range(index) if tasks[other].stream == task.stream)]
        assert timeline.starts[index] == max((timeline.ends[other] for other in waits), default=0)
    busy = until = 0
    for start, end in sorted(
        (start, end) for start, end, task in zip(timeline.starts, timeline.ends, tasks) if task.media
    ):
        busy, until = busy + max(0, end - max(start, until)), max(until, end)
    assert busy == pytest.approx(sum(task.seconds for task in tasks if task.media))
