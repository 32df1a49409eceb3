# vLLM replicas that find each other through a headless Service, with nothing else to run.
#
#   kubectl create secret generic weights --from-literal=token="$(openssl rand -hex 32)"
apiVersion: v1
kind: Service
metadata:
  name: weights
spec:
  clusterIP: None # Its name stands for every replica that is ready.
  selector: {app: vllm-peers}
  ports:
    - {name: weights, port: 9000}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vllm-peers
spec:
  replicas: 4
  selector:
    matchLabels: {app: vllm-peers}
  template:
    metadata:
      labels: {app: vllm-peers}
    spec:
      automountServiceAccountToken: false
      containers:
        - name: vllm
          image: vllm-with-weightwire # vLLM's image, after `pip install` of a clone of weightwire.
          command: [vllm, serve, HuggingFaceTB/SmolLM2-135M-Instruct, --load-format, weightwire]
          env:
            # Each rank takes a port. For two, write "weights:9000,weights:9001" and "9000-9001".
            - {name: WEIGHTWIRE_PEERS, value: "weights:9000"}
            - {name: WEIGHTWIRE_PORT, value: "9000"}
            - {name: WEIGHTWIRE_HOST, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            - {name: WEIGHTWIRE_TOKEN_FILE, value: /var/run/weightwire/token}
          ports:
            - {name: http, containerPort: 8000}
          readinessProbe:
            httpGet: {path: /health, port: http}
          resources:
            limits: {nvidia.com/gpu: 1}
          volumeMounts:
            - {name: weightwire, mountPath: /var/run/weightwire, readOnly: true}
      volumes:
        - {name: weightwire, secret: {secretName: weights}}
