# Teaches Argo CD to read a ModelServer's status. Without it, every ModelServer counts as healthy.
#   kubectl --namespace argocd patch configmap argocd-cm --patch-file examples/argocd/health.yaml
data:
  resource.customizations.health.hotseat.dev_ModelServer: |
    local status = obj.status
    if status == nil or status.observedGeneration ~= obj.metadata.generation then
      return {status = "Progressing", message = "Waiting for the operator to see the latest spec."}
    end

    local holds, message = {}, ""
    for _, condition in ipairs(status.conditions or {}) do
      holds[condition.type] = condition.status == "True"
      if condition.type == "Ready" then
        message = condition.message
      end
    end

    local health = "Progressing"
    if holds.Stalled then
      health = "Degraded"
    elseif holds.Ready then
      health = "Healthy"
    elseif status.phase == "Paused" then
      health = "Suspended"
    end
    return {status = health, message = message}
