# Weights in the folder smollm2-135m of an existing PersistentVolumeClaim named models. Needs no route to a hub.
# Switching to another folder of the same PVC keeps the pods.
apiVersion: hotseat.dev/v1alpha1
kind: ModelServer
metadata:
  name: from-claim
spec:
  model:
    source: pvc://models/smollm2-135m
  resources:
    requests: {cpu: 2, memory: 4Gi}
    limits: {memory: 4Gi}
