# docs/chart.md explains these at more length.

# The namespaces whose ModelServers to run, which must exist. The operator gets a Role in each. Empty means all
# namespaces, with a ClusterRole.
namespaces: []

# Turn this off for every release but one, if several share a cluster.
installCRD: true

# No images are published. Build the Dockerfile's two targets, and put them where your nodes can get them.
operator:
  image:
    repository: localhost/hotseat-operator
    # Empty means the chart's appVersion.
    tag: ""
    pullPolicy: IfNotPresent
  # One of debug, info and warning. At debug, the operator also logs why each pod waits.
  logLevel: info
  resources:
    requests: {cpu: 50m, memory: 128Mi}
    limits: {memory: 512Mi}
  # These fields go on the operator's own pod, and mean what they mean in a Pod.
  pod:
    imagePullSecrets: []
    priorityClassName: ""
    nodeSelector: {}
    tolerations: []
    affinity: {}
    labels: {}
    annotations: {}

# Defaults for the pods of every ModelServer, which its spec can override. Secrets and ConfigMaps that are named here
# must exist in the ModelServer's namespace.
server:
  # The image of a ModelServer that has no spec.image.
  image:
    repository: localhost/hotseat-server
    tag: ""
  # Move ModelServers that already serve to that image and these defaults, one at a time. Otherwise each keeps its own.
  rollOutImage: false
  # A mirror of the Hugging Face Hub, as a URL.
  hubEndpoint: ""
  s3:
    # The URL of a store other than AWS.
    endpoint: ""
    region: ""
  proxy:
    http: ""
    https: ""
    # Host names, domains and addresses to reach directly.
    noProxy: []
  # Certificates to trust for downloads, in place of the image's own.
  caBundle:
    configMapName: ""
    key: ca.crt
  # Any field of spec.pod, such as imagePullSecrets, runtimeClassName, priorityClassName or tolerations.
  pod: {}

# Routers run operator.image, in their ModelServer's namespace. They take the pull secrets, priority class, security
# context and labels of its server pods, and nothing that chooses a node.
router:
  # These fields go on every router's pods, and mean what they mean in a Pod.
  pod:
    imagePullSecrets: []
    priorityClassName: ""
    nodeSelector: {}
    tolerations: []
    affinity: {}
    labels: {}
    annotations: {}

# What a ModelServer's spec may ask for. An entry of any list may hold the wildcard *.
policy:
  volumeTypes: [configMap, downwardAPI, emptyDir, image, persistentVolumeClaim, projected, secret]
  mountPropagation: false
  serviceAccounts: []
  runtimeClasses: []
  priorityClasses: []
  securityContextFields: [fsGroup, fsGroupChangePolicy, runAsGroup, runAsNonRoot, runAsUser, supplementalGroups]
  runAsRoot: false
  # Keys with neither a dot nor a slash are always allowed, and those under hotseat.dev/ never.
  labels: [app.kubernetes.io/*]
  annotations: [prometheus.io/*]
  images: ["*"]
  # Variables that pod.env may not set. With NVIDIA_*, the container runtime would expose unallocated GPUs.
  deniedEnv: [NVIDIA_*]

# podMonitor and alerts need the Prometheus Operator's CRDs. Prometheus or Grafana selects each object by its labels.
monitoring:
  podMonitor:
    enabled: false
    interval: 15s
    labels: {}
  alerts:
    enabled: false
    labels: {}
  dashboard:
    enabled: false
    labels: {grafana_dashboard: "1"}
