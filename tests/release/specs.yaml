# Specs whose revision ids and pod templates are recorded. A changed id reloads a model, and a changed template
# replaces pods. Add a spec for each new field, and never edit one that has been recorded.
minimal:
  model: {source: org/model}
defaults written out:
  model: {source: org/model, dtype: auto, quantization: none, trustRemoteCode: false, aliases: []}
  engine: {device: auto, maxNumSeqs: 256, gpuMemoryUtilization: 0.9, tensorParallelSize: 1}
empty sections and nulls:
  model: {source: org/model, revision: null}
  adapters: []
  engine: {}
  pod: {env: []}
every model field:
  model:
    source: org/model
    revision: v2
    aliases: [gpt-4o, modèle]
    tokenizer: org/tokenizer
    chatTemplate: "{{ messages[0].content }} →"
    dtype: bfloat16
    quantization: int8
    maxModelLen: 4096
    trustRemoteCode: true
    allowPickle: true
every engine field:
  model: {source: s3://bucket/model}
  engine:
    device: cuda
    backend: triton
    maxNumSeqs: 32
    maxNumBatchedTokens: 2048
    kvCacheMemoryBytes: 1.5Gi
    gpuMemoryUtilization: 0.75
    tensorParallelSize: 2
    pipelineParallelSize: 2
    enforceEager: true
    torchCompile: true
    speculativeTokens: 4
    cpuThreads: 3
  resources: {limits: {nvidia.com/gpu: 4, memory: 64Gi}}
decimal quantities:
  model: {source: /models/chat}
  engine: {kvCacheMemoryBytes: 500M}
  resources: {limits: {nvidia.com/gpu: "1", memory: 2G}, requests: {cpu: 0.5}}
  cache: {size: 1T}
adapters out of order:
  model: {source: pvc://models/chat}
  adapters:
    - {name: sql, source: org/sql, revision: main, nonce: "2"}
    - {name: poet, source: pvc://adapters/poet/}
every rollout field:
  model: {source: org/model}
  replicas: 3
  rollout:
    strategy: Replace
    checks: [{prompt: Hello, expect: ".", maxTokens: 4}, {prompt: cat, near: kitten, far: engine}]
    drainTimeout: 10m
    holdTimeout: 1500ms
    maxHeldRequests: 10
    loadTimeout: 1h
    nonce: again
    allowEmbeddingChange: true
    maxUnavailable: 50%
    partition: 1
    paused: true
    switchTimeout: 2h
server settings:
  model: {source: org/model}
  server: {samplingDefaults: {temperature: 0.7, topK: 40}, rootPath: /llm, metricLabels: [team], sendTimeout: 1m}
secrets and a cache:
  model: {source: pvc://shared/chat}
  image: example.com/server:1
  cache: {claimName: shared, size: 200Gi}
  auth: {secretName: keys}
  credentials: {secretName: tokens}
every pod field:
  model: {source: org/model}
  pod:
    nodeSelector: {pool: gpu}
    tolerations: [{key: gpu, operator: Exists}]
    affinity: {podAntiAffinity: {preferredDuringSchedulingIgnoredDuringExecution: []}}
    env: [{name: HOME, value: /home}, {name: HF_ENDPOINT, value: "https://own.example"}]
    volumes: [{name: scratch, emptyDir: {}}]
    volumeMounts: [{name: scratch, mountPath: /tmp}]
    imagePullSecrets: [{name: login}]
    runtimeClassName: nvidia
    priorityClassName: serving
    serviceAccountName: reader
    securityContext: {runAsUser: 1000}
    labels: {app.kubernetes.io/part-of: shop}
    annotations: {prometheus.io/scrape: "true"}
