"""Engines die in simulated pods, which run the real supervisor under the real planner."""

import pytest

from hotseat_operator.planning import polling
from hotseat_server.hosting.steps import SwitchStep
from tests.operator.test_simulation import Run
from tests.support.fake_engine import SimulatedLoop


@pytest.fixture
def settled():
    with SimulatedLoop() as loop:

        def settled(replicas, seed=0):
            run = Run(loop, seed)
            run.cluster.gpus = 30
            run.edit(replicas=replicas)
            run.settle()
            return run

        yield settled


def kill(run, pod):
    """The next engine loads only once the returned function has been called."""
    loader, perform, mended = pod.server.loader, pod.server.loader.perform, run.cluster.loop.create_future()

    async def slowly(step, revision):
        if step == "load":
            await mended
        await perform(step, revision)

    loader.perform = slowly
    run.kill_engine(pod)
    return lambda: mended.set_result(None)


def in_service(run):
    """Which pods the Service has, once the operator and the kubelets have caught up."""
    for _ in range(10):
        run.tick()
    return [pod.ready for pod in run.cluster.replicas]


def conditions(run):
    return {each.type: each.reason for each in run.cluster.status.conditions if each.status == "True"}


def test_a_pod_leaves_and_returns_while_the_operator_is_down_which_later_posts_one_event(settled):
    run = settled(2)
    run.operator_down_for = 20
    mend = kill(run, pod := run.cluster.replicas[0])
    assert not pod.server.status().ready
    assert in_service(run) == [False, True]
    mend()
    assert (in_service(run), run.cluster.events) == ([True, True], {})
    run.settle()
    (event,) = run.cluster.events.values()
    assert (event.type, event.reason) == ("Warning", "EngineDied")
    assert event.message == f"Pod {pod.name}: The engine's process was killed. Starting another."


def test_the_status_tells_of_a_pod_that_has_left(settled):
    run = settled(2)
    mend = kill(run, run.cluster.replicas[0])
    in_service(run)
    assert run.cluster.status.ready == "1/2"
    assert conditions(run) == {"Reconciling": "RestartingEngine", "Available": "PodsReady"}
    assert run.tick().requeue_after == polling.WAITING_SECONDS
    mend()
    run.settle()
    assert conditions(run) == {"Ready": "Serving", "Available": "PodsReady"}


def test_a_single_replica_stays_also_after_scaling_down(settled):
    run = settled(2)
    run.edit(replicas=1)
    run.settle()
    kill(run, pod := run.cluster.replicas[0])
    assert pod.server.status().ready
    assert in_service(run) == [True]


def test_the_last_pod_that_serves_stays_when_its_engine_dies_too(settled):
    run = settled(2)
    first, second = run.cluster.replicas
    kill(run, first)
    in_service(run)
    kill(run, second)
    assert second.server.status().ready


def test_pods_whose_engines_die_together_return_to_hold_requests_until_one_serves(settled):
    run = settled(3)
    mend, *_ = [kill(run, pod) for pod in run.cluster.replicas]
    assert in_service(run) == [True] * 3
    mend()
    assert in_service(run) == [True, False, False]


def test_a_pod_that_starts_during_a_paused_rollout_leaves_too(settled):
    run = settled(2)
    run.edit({"paused": True}, model={"source": "good/next"}, replicas=3)
    in_service(run)
    assert in_service(run) == [True] * 3
    kill(run, run.cluster.replicas[2])
    assert in_service(run) == [True, True, False]
    assert (run.cluster.status.phase, run.tick().requeue_after) == ("Paused", polling.WAITING_SECONDS)


def test_a_death_among_many_replicas_costs_no_annotation(settled):
    run = settled(20)
    run.kill_engine(run.cluster.replicas[0])
    assert not any(run.tick().assign for _ in range(10))
    assert (run.cluster.status.phase, len(run.cluster.events)) == ("Ready", 1)


@pytest.mark.parametrize("seed", range(8))
def test_deaths_during_a_sound_rollout_neither_stall_it_nor_roll_it_back(settled, seed):
    run = settled(3, seed)
    run.edit({"switchTimeout": 600}, model={"source": "good/next"}, image="server:2" if seed % 4 == 0 else None)
    for _ in range(40):
        pod = run.random.choice(run.cluster.replicas)
        # A death beside a load counts against the new revision, since the two engines may not fit together.
        is_fair = pod.serving and pod.server.host.default.steps.current not in (SwitchStep.LOAD, SwitchStep.CHECK)
        if is_fair and run.random.random() < 0.4:
            run.kill_engine(pod)
        assert run.tick().status.phase != "Stalled"
    run.settle()
    run.check_events()
    assert (run.cluster.status.phase, run.cluster.status.model) == ("Ready", "good/next")
    assert run.deaths
