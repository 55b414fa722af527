# Weights in the folder smollm2-135m of the bucket models. First:
#   kubectl create secret generic s3-login --from-literal=AWS_ACCESS_KEY_ID=... --from-literal=AWS_SECRET_ACCESS_KEY=...
apiVersion: hotseat.dev/v1alpha1
kind: ModelServer
metadata:
  name: s3
spec:
  model:
    source: s3://models/smollm2-135m
  credentials:
    secretName: s3-login
  # Leave this out for AWS, or if the chart's server.s3.endpoint is set.
  pod:
    env:
      - {name: AWS_ENDPOINT_URL, value: "http://minio.storage.svc:9000"}
