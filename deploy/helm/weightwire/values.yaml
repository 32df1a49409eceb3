image:
  # No image is published. Build the Dockerfile, and push it where your nodes can pull it.
  repository: weightwire
  tag: "" # The chart's appVersion.
  pullPolicy: IfNotPresent
  pullSecrets: [] # As [{name: NAME}].

replicas: 2
listenHost: 0.0.0.0 # "::" in a cluster that has IPv6.
logFormat: json

store:
  # kubernetes keeps records as custom resources in this namespace. memory allows one replica.
  type: kubernetes # Or redis, or memory.
  # For redis: a Secret whose key `url` is redis://:PASSWORD@HOST or rediss://...
  existingSecret: ""

token:
  # A Secret with the keys `token` and `metrics-token`. Without it both are generated once.
  # Name one if your tool runs `helm template`, which would generate new ones each time.
  existingSecret: ""

access:
  # With no rules, whoever has the token may do everything.
  rules: []
  # - serviceAccounts: ["training:trainer"]
  #   publish: ["policy*"]
  # - tokenSecret: analysts # A Secret with the key `token`.
  #   read: ["*"]
  audiences: [weightwire]
  grantSeconds: 300
  reviewSeconds: 60

# What coordinators may download for stock ModelExpress clients, as hf://ORG/* or s3://BUCKET/*.
origins: []

tls:
  # A Secret with tls.crt, tls.key and ca.crt, as cert-manager writes it. TLS is then required.
  existingSecret: ""
  mutual: false
  name: "" # What every certificate must name. By default the Service, as NAME.NAMESPACE.svc.

resources:
  requests: {cpu: 500m, memory: 512Mi}
  limits: {memory: 4Gi}
cacheSize: 20Gi # Of what a coordinator downloads for stock clients.
env: [] # For coordinators and seeds, such as HF_TOKEN.
volumes: []
volumeMounts: []
nodeSelector: {}
tolerations: []
priorityClassName: ""
podAnnotations: {}
serviceAccountAnnotations: {} # Such as a cloud's workload identity.

disruptionBudget:
  enabled: true

networkPolicy:
  enabled: true
  # Who may reach the coordinators and seeds. By default, the pods of this namespace.
  clients:
    - podSelector: {}
  # Who else may reach the page and the metrics.
  monitors:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}

seeds: []
# - name: smol
#   uris: [HuggingFaceTB/SmolLM2-135M-Instruct]
#   size: 100Gi
#   replicas: 1
#   storageClass: ""
#   env: []
#   resources: {}
#   nodeSelector: {}
#   tolerations: []

monitoring:
  serviceMonitor: false # This and the next need the Prometheus operator.
  alerts: false
  dashboard: false # A ConfigMap, labelled for Grafana's sidecar.
  labels: {} # Those by which your Prometheus selects them.
