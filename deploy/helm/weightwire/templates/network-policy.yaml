{{- with .Values.networkPolicy }}
{{- if .enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "weightwire.name" $ }}
  labels:
    {{- include "weightwire.labels" $ | nindent 4 }}
spec:
  podSelector:
    matchLabels: &ours
      {{- include "weightwire.selector" $ | nindent 6 }}
  # Not egress: the API server, the store, origins and holders are at addresses that only you know.
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector: {matchLabels: *ours}
        {{- range .clients }}
        - {{ toJson . }}
        {{- end }}
      ports: [{port: 8001}, {port: 8080}, {port: 9000}]
    {{- with .monitors }}
    - from: {{ toJson . }}
      ports: [{port: 8080}]
    {{- end }}
{{- end }}
{{- end }}
