"""spec.models and the fields that came with it: what is refused, in which words, and what an entry stands for."""

import pytest

from hotseat_spec.assignment import Revision
from hotseat_spec.manifest import SpecError, parse_spec
from hotseat_spec.settings import MAX_MODELS

A, B = {"name": "a", "source": "org/a"}, {"name": "b", "source": "org/b"}
ADAPTER = {"name": "sql", "source": "org/sql"}
CHECK = {"prompt": "Hi", "expect": "."}


def second(**fields):
    return {"models": [A, B | fields]}


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({}, "needs either model or models, and not both"),
        ({"model": {"source": "org/a"}, "models": [A]}, "needs either model or models, and not both"),
        ({"models": []}, "spec.models must not be empty"),
        ({"model": [A, B]}, "spec.model is one model, and not a list (did you mean spec.models?)"),
        ({"models": A}, "spec.models must be a list"),
        ({"models": ["org/a"]}, "spec.models[0] must be a mapping of fields, not 'org/a'"),
        ({"models": [{"source": "org/a"}]}, "spec.models[0].name is required"),
        (
            {"models": [A | {"name": f"m{n}"} for n in range(MAX_MODELS + 1)]},
            f"has {MAX_MODELS + 1} entries, and may have at most {MAX_MODELS}",
        ),
        (second(name=7), "spec.models[1].name must be text, and YAML reads it as 7: put it in quotes"),
        (second(name="b,c"), "with no comma in it"),
        (second(name="a"), "two models, aliases or adapters have the name a"),
        (second(aliases=["a"]), "have the name a"),
        (second(adapters=[ADAPTER | {"name": "b"}]), "have the name b"),
        ({"models": [each | {"adapters": [ADAPTER]} for each in (A, B)]}, "have the name sql"),
        ({"models": [A], "adapters": [ADAPTER]}, "adapters and checks belong in a model's entry"),
        ({"models": [A], "rollout": {"checks": [CHECK]}}, "adapters and checks belong in a model's entry"),
        (second(checks=[CHECK | {"adapter": "sql"}]), "spec.models[1]: checks names the adapter sql"),
        (second(pined=True), "spec.models[1].pined is not a known field (did you mean pinned?)"),
        (second(maxNumSeqs=4), "(did you mean spec.models[1].engine.maxNumSeqs?)"),
        (second(engine={"maxModelLen": 4}), "(did you mean spec.models[1].maxModelLen?)"),
        (second(engine={"cpuThread": 4}), "(did you mean cpuThreads?)"),
        (second(idleTimeout="5m"), "(did you mean spec.sharing.idleTimeout?)"),
        (second(model={"source": "org/b"}), "(an entry has its source and the model's other fields directly)"),
        (second(checks=[CHECK | {"maxToken": 4}]), "spec.models[1].checks[0].maxToken is not a known field (did you"),
        ({"models": [A], "engine": {"maxModelLen": 4}}, "(did you mean spec.models[].maxModelLen?)"),
        ({"models": [A], "idleTimeout": "5m"}, "(did you mean spec.sharing.idleTimeout?)"),
        ({"models": [A], "sharing": {"hostMemory": "64GB"}}, "'64GB' is not written like 512Mi or 2Gi"),
        (
            {"models": [A], "router": {"replica": 1}},
            "spec.router.replica is not a known field (did you mean replicas?)",
        ),
        ({"models": [A], "scaleToZero": {}}, "spec.scaleToZero.after is required"),
    ],
)
def test_a_mistake_is_named_once(spec, message):
    with pytest.raises(SpecError) as raised:
        parse_spec(spec)
    (problem,) = raised.value.problems
    assert message in problem


def revisions(**spec):
    return [Revision.of(single).id for single in parse_spec(spec).by_field().values()]


def test_an_entry_has_the_revision_of_the_same_model_alone():
    model = {"source": "org/b", "maxModelLen": 64, "aliases": ["c"]}
    engine = {"maxNumSeqs": 4, "kvCacheMemoryBytes": "1Gi"}
    entry = B | model | {"adapters": [ADAPTER], "engine": {"maxNumSeqs": 8}, "nonce": "1"}
    assert revisions(models=[A, entry], engine=engine) == [
        *revisions(model={"source": "org/a"}, engine=engine),
        *revisions(model=model, adapters=[ADAPTER], engine=engine | {"maxNumSeqs": 8}, rollout={"nonce": "1"}),
    ]


@pytest.mark.parametrize(
    ("edit", "is_new"),
    [({"name": "c"}, False), ({"pinned": True}, False), ({"checks": [CHECK]}, False), ({"nonce": "1"}, True)],
)
def test_an_edit_makes_no_new_revision_of_another_entry(edit, is_new):
    before, after = revisions(**second()), revisions(**second(**edit))
    assert (before[0] != after[0], before[1] != after[1]) == (False, is_new)
