# No images are published. Build the Dockerfile's two targets, and put them where your nodes can get them.
operator:
  image:
    repository: localhost/hotseat-operator
    # Empty means the chart's appVersion.
    tag: ""
    pullPolicy: IfNotPresent
  # debug, info or warning
  logLevel: info
  resources:
    requests: {cpu: 50m, memory: 128Mi}
    limits: {memory: 512Mi}

server:
  # The image of a ModelServer that has no spec.image. One that already serves keeps the image that it has.
  image:
    repository: localhost/hotseat-server
    tag: ""
