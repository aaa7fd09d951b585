# One model on one GPU a pod. docs/deploying.md says what to change.
apiVersion: v1
kind: ConfigMap
metadata:
  name: tailrace
data:
  server.yaml: |
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    # A pod that cannot use its GPU fails with the reason, and does not serve from the CPU.
    device: cuda
    server-name: 0.0.0.0
    server-port: 23333
    drain-seconds: 120
    log-format: json
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: tailrace
spec:
  replicas: 2
  # An update replaces one pod at a time, and needs no spare GPU.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  # As long as the startup probe allows.
  progressDeadlineSeconds: 1800
  selector:
    matchLabels: {app.kubernetes.io/name: tailrace}
  template:
    metadata:
      labels: {app.kubernetes.io/name: tailrace}
    spec:
      # The preStop pause, drain-seconds, and 15 s for the last replies' errors and the exit.
      terminationGracePeriodSeconds: 145
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        seccompProfile: {type: RuntimeDefault}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: server
          image: registry.example/tailrace:0.1.0
          args: [serve, api_server, --config, /etc/tailrace/server.yaml]
          env:
            - name: TAILRACE_API_KEYS
              valueFrom:
                secretKeyRef: {name: tailrace, key: api-keys}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: tailrace, key: hf-token, optional: true}
          ports:
            - {name: http, containerPort: 23333}
          resources:
            requests: {cpu: "4", memory: 16Gi}
            limits: {nvidia.com/gpu: 1}
          # /health gives 503 until the model has been downloaded and loaded, for which this allows half an hour.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            failureThreshold: 900
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 2
          # Only a new process recovers from a GPU's fault.
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 3
          # The server stops listening at SIGTERM, so the Service needs time to stop sending to it first.
          lifecycle:
            preStop:
              exec:
                command: [sleep, "10"]
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/tailrace, readOnly: true}
            - {name: cache, mountPath: /home/tailrace/.cache}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: config
          configMap: {name: tailrace}
        - name: cache
          emptyDir: {}
        - name: tmp
          emptyDir: {}
---
apiVersion: v1
kind: Service
metadata:
  name: tailrace
  labels: {app.kubernetes.io/name: tailrace}
spec:
  selector: {app.kubernetes.io/name: tailrace}
  ports:
    - {name: http, port: 23333, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: tailrace
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: tailrace}
