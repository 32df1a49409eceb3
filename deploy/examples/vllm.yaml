# vLLM replicas that start from each other, each known by its service account.
# Install the chart as `weightwire` in the same namespace, with a rule for them:
#
#   access:
#     rules:
#       - serviceAccounts: ["weightwire:vllm"]
#         publish: ["HuggingFaceTB/*"]
apiVersion: v1
kind: ServiceAccount
metadata:
  name: vllm
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vllm
spec:
  replicas: 4
  selector:
    matchLabels: {app: vllm}
  template:
    metadata:
      labels: {app: vllm}
    spec:
      serviceAccountName: vllm
      automountServiceAccountToken: false
      enableServiceLinks: false # Or the Service `weightwire` would define WEIGHTWIRE_PORT.
      terminationGracePeriodSeconds: 90
      containers:
        - name: vllm
          image: vllm-with-weightwire # vLLM's image, after `pip install` of a clone of weightwire.
          command: [vllm, serve, HuggingFaceTB/SmolLM2-135M-Instruct, --load-format, weightwire]
          env:
            - {name: WEIGHTWIRE_SERVER, value: "weightwire:8001"}
            - {name: WEIGHTWIRE_TOKEN_FILE, value: /var/run/weightwire/token}
            - {name: WEIGHTWIRE_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: WEIGHTWIRE_HOST, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            - {name: WEIGHTWIRE_PORT, value: "9000-9015"} # Each rank takes one.
            # To scrape it, also set WEIGHTWIRE_METRICS_TOKEN_FILE. Several ranks need a range.
            - {name: WEIGHTWIRE_METRICS_PORT, value: "9400"}
            - {name: WEIGHTWIRE_LOAD_METRICS_URL, value: "http://localhost:8000/metrics"}
          ports:
            - {name: http, containerPort: 8000}
            - {name: weight-metrics, containerPort: 9400}
          readinessProbe:
            httpGet: {path: /health, port: http}
          lifecycle:
            preStop:
              exec:
                # Lets the replicas that are reading from this one finish.
                command: [sh, -c, 'weightwire drain "$WEIGHTWIRE_NAME" --timeout 60 || true']
          resources:
            limits: {nvidia.com/gpu: 1}
          volumeMounts:
            - {name: weightwire, mountPath: /var/run/weightwire, readOnly: true}
      volumes:
        - name: weightwire
          projected:
            sources:
              - serviceAccountToken: {path: token, audience: weightwire, expirationSeconds: 3600}
