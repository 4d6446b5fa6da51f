"""Our own plans pay the host's time and the network's efficiency that other frameworks' steps are priced with."""

import pytest
import torch

import autosolve
from autosolve import Cluster, Recipe
from autosolve.models import Decoder, preset
from autosolve.program.launches import EXCHANGES_A_STEP
from autosolve.space.frameworks import AUTOSOLVE
from tests.parity import check_model
from tests.stages import stack


def step_time(node, rows=4096, optimizer=None, **options):
    cluster = Cluster.from_dict({"nodes": [{"devices": 1} | node]})
    plan = autosolve.plan(*stack(2, *[1024] * 5, rows=rows), cluster=cluster, optimizer=optimizer, **options)
    return plan.step_time, plan


def test_a_gpu_waits_for_the_host_only_if_launching_takes_longer_than_the_kernels():
    slow_host = {"device": "A100", "eager_latency": "100us"}
    seconds, plan = step_time(slow_host, rows=1)
    launches = sum(operator.seconds > 0 for operator in plan.operators)
    assert seconds == pytest.approx(launches * 100e-6 * AUTOSOLVE.host_slowdown, rel=0.01)
    assert plan.cost == pytest.approx(seconds, rel=0.01)
    assert step_time(slow_host, 2**16)[0] == pytest.approx(
        step_time(slow_host | {"eager_latency": 0}, 2**16)[0], rel=1e-3
    )


def test_a_cpu_rank_adds_the_hosts_time():
    (without, _), (seconds, plan) = (step_time({"device": "cpu", "eager_latency": own}) for own in (0, "1ms"))
    launches = sum(operator.seconds > 0 for operator in plan.operators)
    assert seconds - without == pytest.approx(launches * 1e-3 * AUTOSOLVE.host_slowdown)


def test_collectives_between_machines_pay_the_networks_efficiency_in_a_step():
    node = {"device": "A100", "count": 2}
    plans = (step_time(node | {"eager_network_efficiency": own}, recipe=Recipe(zero=0))[1] for own in (1, 0.5))
    alone, in_a_step = (
        max(sent.seconds / sent.bytes for sent in plan.collectives if sent.bytes < 100) for plan in plans
    )
    assert in_a_step == pytest.approx(2 * alone)


def test_a_cpu_rank_computes_while_it_waits_for_a_slow_network():
    node = {"device": "cpu", "count": 2, "network_bandwidth": "500Mbit/s"}
    _, plan = step_time(node, optimizer="sgd", recipe=Recipe(zero=0))
    assert plan._details.seconds["communication"] < 0.6 * sum(sent.seconds for sent in plan.collectives)


def test_cpu_ranks_pay_for_their_checks_of_each_other_once_a_step():
    def seconds(latency):
        node = {"device": "cpu", "devices": 2, "collective_latency": latency}
        _, plan = step_time(node, recipe=Recipe(zero=0, micro_batch=1024))
        return plan._details.seconds["compute"]

    assert seconds("11ms") - seconds("1ms") == pytest.approx(EXCHANGES_A_STEP * 10e-3)


def test_a_slow_host_gets_fewer_collectives():
    def planned(latency):
        cluster = Cluster.from_dict({"nodes": [{"device": "A100", "devices": 8, "eager_latency": latency}]})
        return autosolve.plan(*stack(8, *[2048] * 65, rows=8192), cluster=cluster, recipe=Recipe(zero=3))

    fast, slow = (len(planned(latency).collectives) for latency in (0, "2ms"))
    assert slow < 0.6 * fast


def launch_price_of_a_checked_plan():
    def build():
        tokens = torch.randint(257, (8, 8))
        return Decoder(preset("tiny-llama", layers=1)).double(), (tokens, tokens), {}

    return check_model(build, None, cluster="2xH100", recipe=Recipe(zero=3))._decisions.launch_price


def test_a_plan_with_priced_launches_runs_its_collectives_and_gives_the_gradients_of_one_process(ranks):
    assert all(ranks(2).run(launch_price_of_a_checked_plan))
