"""What the operator does for adapters and embedding models."""

from tests.operator.world import World, applied

TUNED = [{"name": "tuned", "source": "org/tuned"}]


def amend(world, name, **fields):
    world.change(name, server=world.pods[name].server.model_copy(update=fields))


def test_an_adapter_rolls_out_in_place_pinned_and_back():
    world = World.serving("a", "b")
    plan = world.edit(adapters=TUNED)
    assert ([each.name for each in plan.assign["a"].assignment.wanted.adapters], "b" in plan.assign) == (
        ["tuned"],
        False,
    )
    assert "Deployment" not in applied(plan)
    world.succeed("a")
    amend(world, "a", serving=world.assigned("a").wanted.pinned(None, {"tuned": "abc"}).status())
    assert world.step().assign["b"].assignment.wanted.adapter_commits == {"tuned": "abc"}
    world.fail("b")
    assert world.step().assign["b"].assignment.wanted.adapters == ()


def test_a_pod_with_another_commit_of_an_adapter_has_not_passed():
    world = World.serving("a", "b", adapters=TUNED)
    for name, commit in (("a", "abc"), ("b", "def")):
        amend(world, name, serving=world.assigned(name).wanted.pinned(None, {"tuned": commit}).status())
    plan = world.step()
    assert (plan.status.updated_replicas, plan.assign["b"].assignment.wanted.adapter_commits) == (1, {"tuned": "abc"})


def test_the_pvcs_of_adapters_and_tokenizers_are_mounted_once():
    adapters = [{"name": name, "source": f"pvc://{pvc}/{name}"} for name, pvc in ("am", "bn", "cn")]
    world = World(model={"source": "pvc://m/base", "tokenizer": "pvc://t"}, adapters=adapters)
    world.step()
    pvcs = [each["persistentVolumeClaim"] for each in world.pod_spec["volumes"] if "persistentVolumeClaim" in each]
    assert [pvc["claimName"] for pvc in pvcs] == ["m", "n", "t"]
    world.edit(adapters=[{"name": "a", "source": "pvc://No_Claim/a"}])
    assert world.headline()[1].startswith("spec.adapters[0].source: 'No_Claim' is not the name of a claim")


def test_new_and_restarted_pods_are_told_the_vector_space():
    world = World.serving("a")
    amend(world, "a", vector_space="first")
    assert world.step().assign["a"].assignment.vector_space == "first"
    world.edit("org/other", image="server:2", rollout={"allowEmbeddingChange": True})
    new = world.initial()
    assert (new.fallback, new.vector_space, new.rollout.allow_embedding_change) == (None, "first", True)

    del world.pods["a"]
    world.start("b")
    world.succeed("b")
    amend(world, "b", vector_space="second")
    assert world.step().status.vector_space == "second"
    world.edit("org/generates")
    world.succeed("b")
    assert (world.step().status.phase, world.initial().vector_space) == ("Ready", "second")
