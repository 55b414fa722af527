# Runs requests.jsonl, on an existing PersistentVolumeClaim named batch, into results.jsonl beside it.
# A pod that is evicted or killed is replaced, and the next one does only the rest.
apiVersion: batch/v1
kind: Job
metadata:
  name: batch
spec:
  backoffLimit: 4
  # One pod writes at a time.
  podReplacementPolicy: Failed
  podFailurePolicy:
    rules:
      # 2 is a bad flag. 3 means that every request has its result and some failed. Another pod would change neither.
      - action: FailJob
        onExitCodes: {operator: In, values: [2, 3]}
      # A drained or preempted node does not count against backoffLimit.
      - action: Ignore
        onPodConditions: [{type: DisruptionTarget, status: "True"}]
  template:
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 65532
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: batch
          # Your build of the Dockerfile's server target.
          image: localhost/hotseat-server:0.1.0
          args:
            - batch
            - --input-file=/data/requests.jsonl
            - --output-file=/data/results.jsonl
            - --resume
            - --model=HuggingFaceTB/SmolLM2-135M-Instruct
            # On the PVC, so that the next pod downloads nothing.
            - --cache-dir=/data/cache
            - --memory-limit=$(MEMORY_LIMIT)
            - --enable-metrics
            - "--url=::"
            - --port=8000
          env:
            - name: MEMORY_LIMIT
              valueFrom: {resourceFieldRef: {resource: limits.memory}}
          ports: [{name: metrics, containerPort: 8000}]
          # For a GPU, add nvidia.com/gpu: 1 to the limits and --require-gpu to the arguments.
          resources:
            requests: {cpu: 2, memory: 4Gi}
            limits: {memory: 4Gi}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: data, persistentVolumeClaim: {claimName: batch}}
        # It holds a copy of the requests while they run.
        - {name: tmp, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory}}
