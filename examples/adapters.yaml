# Two LoRA adapters that PEFT saved to a PersistentVolumeClaim named adapters. A request's `model` chooses one.
# Adding another from the same PVC, the hub or S3 keeps the pods and does not reload the model.
apiVersion: hotseat.dev/v1alpha1
kind: ModelServer
metadata:
  name: adapters
spec:
  model:
    source: HuggingFaceTB/SmolLM2-135M-Instruct
  adapters:
    - {name: sql, source: pvc://adapters/sql}
    - {name: support, source: pvc://adapters/support}
  rollout:
    checks:
      - adapter: sql
        messages: [{role: user, content: Count the users.}]
        expect: SELECT
