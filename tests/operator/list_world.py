"""A World whose pods have a list of models. They read, load and fail when a test says so."""

from hotseat_operator.planning.observed import template_of
from hotseat_spec.server_status import Failure, ModelStatus, Progress, ServerStatus
from tests.operator.world import World


def entry(name, source=None, **fields):
    return {"name": name, "source": source or f"org/{name}", **fields}


class ListWorld(World):
    """In `settle`, a source that starts with bad/ fails to load."""

    @classmethod
    def serving(cls, pods, names, **spec):
        world = cls(replicas=len(pods), model=None, models=[entry(name) for name in names], **spec)
        world.step()
        for name in pods:
            world.start(name)
        assert world.settle().phase == "Ready"
        return world

    def edit_entry(self, name, source=None, **fields):
        """Adds the entry if there is none of this name."""
        models = {each["name"]: each for each in self.spec["models"]} | {name: entry(name, source, **fields)}
        return self.edit(models=list(models.values()))

    def remove_entry(self, name):
        return self.edit(models=[each for each in self.spec["models"] if each["name"] != name])

    def model(self, name):
        return next(model for model in self.status.models if model.name == name)

    def homes(self):
        return {model.name: model.home for model in self.status.models}

    def sources(self, name):
        """What each pod that has the entry is asked to serve."""
        assigned = {pod: self.pods[pod].assigned_models.get(name) for pod in self.pods}
        return {pod: each.wanted.model.source for pod, each in assigned.items() if each and not each.failure}

    def start(self, name):
        self.add(name, started=True)

    def replace_pod(self, old, new):
        del self.pods[old]
        self.start(new)

    def has_list(self, pod):
        return bool(self.assigned(pod).models)

    def read(self, *pods):
        for pod in pods or filter(self.has_list, self.pods):
            assignment, before = self.assigned(pod), self.pods[pod].models
            models = tuple(_read(each, before.get(each.name)) for each in assignment.models)
            ready, wanted = self.pods[pod].ready or any(model.serving for model in models), assignment.wanted.status()
            fields = {"attempt": assignment.attempt, "wanted": wanted, "serving": wanted if ready else None}
            server = ServerStatus(phase="Serving" if ready else "Starting", ready=ready, models=models, **fields)
            self.change(pod, ready=ready, server=server)

    def tell(self, pod, name, **fields):
        """Changes what the pod says of one model."""
        server = self.pods[pod].server
        models = tuple(each.model_copy(update=fields) if each.name == name else each for each in server.models)
        self.change(pod, server=server.model_copy(update={"models": models}))

    def load(self, pod, name, state="Loaded", commit=None, **fields):
        self.read(pod)
        wanted = self.pods[pod].models[name].wanted
        serving = wanted.model_copy(update={"commit": wanted.commit or commit})
        self.tell(pod, name, state=state, serving=serving, error=None, **fields)
        self.read(pod)

    def work_on(self, pod, name):
        self.read(pod)
        self.tell(pod, name, progress=Progress(step="Downloading", done_bytes=2**30, total_bytes=2**31))

    def refuse(self, pod, name, reason="BadWeights", transient=False):
        self.read(pod)
        model = self.pods[pod].models[name]
        fields = {"revision": model.wanted.id, "attempt": model.attempt, "reason": reason, "transient": transient}
        self.tell(pod, name, error=Failure(message="The file is cut short.", **fields))
        self.read(pod)

    def settle(self):
        for _ in range(50):
            before, pods, plan = self.status, dict(self.pods), self.step()
            self.read()
            busy = [(pod, each) for pod in self.pods for each in self.pods[pod].models.values() if each.is_busy]
            for pod, model in busy:
                (self.refuse if model.wanted.source.startswith("bad/") else self.load)(pod, model.name)
            if not plan.apply and (self.status, self.pods) == (before, pods):
                return self.status
        raise AssertionError(f"It did not settle: {self.headline()}")

    @property
    def template(self):
        return template_of(self.deployment)


def _read(entry, before):
    serving, error = (before.serving, before.error) if before else (None, None)
    if error and (error.revision, error.attempt) != (entry.wanted.id, entry.attempt):
        error = None
    error = entry.failure or error
    is_resident = before is not None and before.state in ("Loaded", "Parked")
    is_due = entry.preload or entry.pinned or is_resident
    is_busy = is_due and not error and not (serving and serving.id == entry.wanted.id)
    return ModelStatus(
        name=entry.name,
        state=before.state if is_resident else "Loading" if is_busy else "Failed" if error else "Unloaded",
        attempt=entry.attempt,
        wanted=entry.wanted.status(),
        serving=serving,
        error=error,
        is_busy=is_busy,
        vector_space=before and before.vector_space,
    )
