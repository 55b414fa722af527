import pytest

from tests.fleet.simulation import GPU_BYTES, PARKED_BYTES, simulate


@pytest.mark.parametrize(
    ("models", "replicas", "rate", "seconds", "seed"),
    [(24, 6, 1, 900, 0), pytest.param(200, 50, 40, 300, 1, marks=pytest.mark.slow)],
)
def test_no_model_starves_and_no_memory_is_overrun(models, replicas, rate, seconds, seed):
    print(outcome := simulate(models=models, replicas=replicas, rate=rate, seconds=seconds, seed=seed))
    assert outcome.errors == []
    assert (len(outcome.waits), len(outcome.all_waits)) == (models, rate * seconds)
    # The longest download and load take 80 s, and the model that gives way may just have begun its own stay.
    assert max(outcome.all_waits) < 150
    assert 0 < outcome.share_that_waited < 0.5
    assert GPU_BYTES * 0.8 < max(gpu.peak_bytes for gpu in outcome.gpus) <= GPU_BYTES
    assert 0 < max(gpu.peak_parked_bytes for gpu in outcome.gpus) <= PARKED_BYTES
