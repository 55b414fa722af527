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
      - alert: HotseatRequestsFailing
        expr: >-
          sum by (namespace, model_name, route) (rate(hotseat_responses_total{status=~"5.."}[5m]))
          > 0.05 * sum by (namespace, model_name, route) (rate(hotseat_responses_total{status!~"401|403"}[5m]))
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.model_name }} fails over 5% of requests to {{ $labels.route }}."
      - alert: HotseatRouterRefusing
        # No server counts these, as when the pods do not come back from zero within rollout.holdTimeout.
        expr: >-
          sum by (namespace, pod) (rate(hotseat_router_refusals_total{status=~"5.."}[5m]))
          > 0.05 * sum by (namespace, pod) (rate(hotseat_router_requests_total[5m]))
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "The router {{ $labels.namespace }}/{{ $labels.pod }} finds no server pod for over 5% of its requests."
      - alert: HotseatRevisionFailing
        # A broken revision may blame its clients, so a 400 counts too, and a single success clears it.
        expr: >-
          sum by (namespace, model_name, revision, route) (increase(hotseat_revision_responses_total{status!~"200|429|499"}[15m])) >= 10
          unless sum by (namespace, model_name, revision, route) (increase(hotseat_revision_responses_total{status="200"}[15m])) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Revision {{ $labels.revision }} of {{ $labels.namespace }}/{{ $labels.model_name }} fails every request to {{ $labels.route }}."
      - alert: HotseatModelNotFound
        # A revision that lacks the name which clients ask for never gets their requests, so the alert above misses it.
        # With a list of models, unknown names count under the first, so an answer of any model in the pod excuses them.
        expr: >-
          sum by (namespace, model_name, route) (
            increase(hotseat_responses_total{status="404", route=~".*/completions|.*/embeddings"}[15m])
            unless on (namespace, pod, route) increase(hotseat_responses_total{status="200"}[15m]) > 0
          ) >= 10
          unless sum by (namespace, model_name, route) (increase(hotseat_responses_total{status="200"}[15m])) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.model_name }} does not serve the model that any request to {{ $labels.route }} names."
      - alert: HotseatModelFailed
        expr: max by (namespace, model_name) (hotseat_model_state{state="Failed"})
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.model_name }} cannot be loaded in some replica. `kubectl describe modelserver` says why."
      - alert: HotseatModelsThrashing
        expr: sum by (namespace, pod) (rate(hotseat_model_move_seconds_sum[10m])) > 0.2
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.pod }} spends over a fifth of its time moving models in and out. Add replicas or memory."
      - alert: HotseatEngineStalled
        # There is no `for`, since the server will end this engine. The next alert fires then.
        expr: max by (namespace, model_name, pod) (hotseat_engine_stalled_seconds) > 60
        labels: {severity: warning}
        annotations:
          summary: "The engine of {{ $labels.namespace }}/{{ $labels.pod }} has work, and has finished no step for a minute."
      - alert: HotseatEngineDied
        expr: sum by (namespace, pod) (increase(hotseat_engine_deaths_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "The engine of {{ $labels.namespace }}/{{ $labels.pod }} died, or was ended for stalling. The pod's log says why."
      - alert: HotseatRequestsHeld
        # A model that takes turns with others may have new requests waiting at every scrape.
        expr: >-
          sum by (namespace, model_name) (hotseat_held_requests) > 0
          unless sum by (namespace, model_name) (increase(hotseat_model_move_seconds_count{move=~"wake|load"}[2m])) > 0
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
          summary: "{{ $labels.namespace }}/{{ $labels.model_name }} keeps preempting requests, for lack of KV cache or because engine.maxNumSeqs is reached."
  - name: hotseat-operator
    rules:
      - alert: HotseatOperatorDown
        expr: absent(hotseat_operator_queue_depth)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: No Hotseat operator reports. Models go on serving, but edits have no effect, and nothing wakes from zero.
      - alert: HotseatReconcilesFailing
        expr: sum(rate(hotseat_operator_reconciles_total{result="failed"}[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The Hotseat operator keeps failing to reconcile. Its log says why.
