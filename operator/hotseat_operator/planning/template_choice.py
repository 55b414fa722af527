"""Chooses the wanted pod template. A stored one is preferred, so that upgrading the chart replaces no pod unasked."""

from hotseat_operator.planning.observed import Observed
from hotseat_operator.planning.reasons import Rule
from hotseat_operator.workloads import templates
from hotseat_spec.settings import ModelServerSpec
from hotseat_spec.status import ModelServerStatus, Template


class TemplateChoice(Rule):
    LAST_GOOD_FITS = "the last good pod template fits the spec"
    UPGRADE = "it is this ModelServer's turn to take the chart's server image and defaults"
    SPEC_NEEDS_NEW = "no stored pod template fits the spec"
    RETRY = "a retry after a failure takes the chart's values as they are now"
    NO_POD_TO_LOSE = "with no pods, it costs nothing to take the chart's values as they are now"
    ALREADY_CHOSEN = "this pod template was chosen for the spec before"


class UpgradeWait(Rule):
    """Why the last good template stays, though server.rollOutImage asks for a newer one."""

    NOT_READY = "an upgrade waits until the ModelServer is Ready"
    HELD_BY_USER = "rollout.paused or rollout.partition holds back an upgrade"
    QUEUED = "another ModelServer is being upgraded"


def choose_template(
    spec: ModelServerSpec, status: ModelServerStatus, observed: Observed, pvcs: tuple[str, ...], *, edited: bool
) -> tuple[Template, Rule]:
    """`pvcs` are what the template must mount for pvc:// sources."""

    def fits(template: Template) -> bool:
        # A list goes on without an entry whose claim is gone, and no pod that names the claim could start.
        lacks_claim = bool(spec.models) and not set(template.claims).isdisjoint(observed.missing_pvcs)
        return templates.fits(template, spec, pvcs) and not lacks_claim

    config, chosen = observed.config, status.next_template
    last_good = status.last_good.template if status.last_good else None
    if last_good and fits(last_good):
        if not config.roll_out_server_image or templates.is_current(last_good, spec, config):
            return last_good, TemplateChoice.LAST_GOOD_FITS
        has_begun = chosen is not None and chosen.spec_hash == last_good.spec_hash
        if not has_begun and (wait := _upgrade_wait(spec, observed, is_ready=status.phase == "Ready" and not edited)):
            return last_good, wait
        rule = TemplateChoice.UPGRADE
    elif chosen is None or not fits(chosen):
        rule = TemplateChoice.SPEC_NEEDS_NEW
    elif status.failure and edited:
        rule = TemplateChoice.RETRY
    elif not status.failure and not observed.pods:
        rule = TemplateChoice.NO_POD_TO_LOSE
    else:
        return chosen, TemplateChoice.ALREADY_CHOSEN
    return templates.make(observed.owner.name, spec, config, pvcs), rule


def _upgrade_wait(spec: ModelServerSpec, observed: Observed, *, is_ready: bool) -> UpgradeWait | None:
    if not is_ready:
        return UpgradeWait.NOT_READY
    if spec.rollout.paused or spec.rollout.partition is not None:
        return UpgradeWait.HELD_BY_USER
    # At zero, an upgrade starts a pod to prove the image.
    if (observed.pods or spec.scale_to_zero) and not observed.may_upgrade:
        return UpgradeWait.QUEUED
    return None
