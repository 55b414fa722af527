"""The quantity parser, against the Kubernetes client's."""

import pytest
from kubernetes.utils import parse_quantity as oracle

from hotseat_spec.quantity import parse_quantity
from hotseat_spec.settings import EngineSettings

NUMBERS = ["0", "1", "007", "1536", "1.5", "0.001", ".5", "5.", "+2", "123456789012345678", "2e3", "2E3", "1.5e-3"]
SUFFIXES = ["", *"numkMGTPE", "Ki", "Mi", "Gi", "Ti", "Pi", "Ei"]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_amounts_agree_with_the_kubernetes_client(suffix):
    texts = [number + suffix for number in NUMBERS]
    assert list(map(parse_quantity, texts)) == list(map(oracle, texts))


@pytest.mark.parametrize("number", [2, 0.5, 129e6, 1e-05])
def test_yaml_numbers_agree_with_the_kubernetes_client(number):
    assert parse_quantity(number) == oracle(str(number))


@pytest.mark.parametrize("text", ["", "lots", "Gi", "8GB", "8gi", "8ki", "1.2.3", "1e", "8Gi8", "0x10"])
def test_what_the_kubernetes_client_refuses_is_refused(text):
    with pytest.raises(ValueError):
        oracle(text)
    assert parse_quantity(text) is None


@pytest.mark.parametrize("text", ["-1", "1K", "1_000", "Infinity", "NaN"])
def test_what_only_the_client_takes_as_a_resource_amount_is_refused(text):
    oracle(text)
    assert parse_quantity(text) is None


def test_byte_settings_use_the_same_units_and_keep_the_rounding_that_revision_ids_depend_on():
    def size(text):
        return EngineSettings(kv_cache_memory_bytes=text).kv_cache_memory_bytes

    texts = [f"1.5{unit}" for unit in ("Ki", "Mi", "Gi", "Ti", "k", "M", "G", "T")]
    assert list(map(size, texts)) == list(map(oracle, texts))
    assert size("4.1M") == 4_099_999
