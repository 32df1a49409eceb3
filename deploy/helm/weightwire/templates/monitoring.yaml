{{- $name := include "weightwire.name" . }}
{{- $labels := merge (include "weightwire.labels" . | fromYaml) .Values.monitoring.labels }}
{{- if .Values.monitoring.serviceMonitor }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ $name }}
  labels: {{ toJson $labels }}
spec:
  selector:
    matchLabels:
      {{- include "weightwire.selector" . | nindent 6 }}
  endpoints:
    - port: http
      scheme: {{ include "weightwire.scheme" . | lower }}
      authorization:
        credentials: {name: {{ include "weightwire.tokenSecret" . | quote }}, key: metrics-token}
      {{- with .Values.tls.existingSecret }}
      tlsConfig:
        serverName: {{ include "weightwire.tlsName" $ | quote }}
        ca: {secret: {name: {{ quote . }}, key: ca.crt}}
      {{- end }}
{{- end }}
{{- if .Values.monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ $name }}
  labels: {{ toJson $labels }}
spec:
  {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-dashboard
  labels: {{ merge (dict "grafana_dashboard" "1") $labels | toJson }}
data:
  weightwire.json: {{ .Files.Get "files/dashboard.json" | toJson }}
{{- end }}
