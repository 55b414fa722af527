groups:
  - name: hotseat-modelservers
    rules:
      - alert: HotseatModelServerStalled
        expr: max by (namespace, name) (hotseat_modelserver_phase{phase="Stalled"})
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.name }} needs help. `kubectl describe modelserver` says why."
      - alert: HotseatRolloutSlow
        expr: max by (namespace, name) (hotseat_modelserver_phase{phase=~"Starting|Switching|Updating"})
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.name }} has been rolling out for an hour."
      - alert: HotseatRequestsHeld
        expr: sum by (namespace, model_name) (hotseat_held_requests) > 0
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.model_name }} holds requests, which fail at rollout.holdTimeout."
      - alert: HotseatRequestsQueued
        # A busy server always has a few requests on their way to the engine. Held requests have their own alert.
        expr: >-
          sum by (namespace, model_name) (vllm:num_requests_waiting - hotseat_held_requests)
          > 0.1 * sum by (namespace, model_name) (vllm:num_requests_running)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.model_name }} has more requests than its replicas can run."
      - alert: HotseatKVCacheTooSmall
        expr: sum by (namespace, model_name) (rate(vllm:num_preemptions_total[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.model_name }} keeps preempting requests for lack of KV cache."
  - name: hotseat-operator
    rules:
      - alert: HotseatOperatorDown
        expr: absent(hotseat_operator_queue_depth)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: No Hotseat operator reports. Models go on serving, but edits have no effect.
      - alert: HotseatReconcilesFailing
        expr: sum(rate(hotseat_operator_reconciles_total{result="failed"}[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The Hotseat operator keeps failing to reconcile. Its log says why.
