{{- if not .Values.token.existingSecret }}
{{- $name := include "weightwire.name" . }}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace $name).data | default dict }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels:
    {{- include "weightwire.labels" . | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep # Running replicas have it too.
data:
  {{- range list "token" "metrics-token" }}
  {{ . }}: {{ get $kept . | default (randAlphaNum 48 | b64enc) | quote }}
  {{- end }}
{{- end }}
