{{- if not .Values.token.existingSecret }}
{{- $name := include "weightwire.name" . }}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace $name).data | default dict }}
{{- if not (and (get $kept "token") (get $kept "metrics-token")) }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels:
    {{- include "weightwire.labels" . | nindent 4 }}
  annotations:
    # A hook is no part of a release, so no rollback brings an old token back, and uninstalling
    # leaves it for the replicas that have it too.
    helm.sh/hook: pre-install,pre-upgrade
data:
  {{- range list "token" "metrics-token" }}
  {{ . }}: {{ get $kept . | default (randAlphaNum 48 | b64enc) | quote }}
  {{- end }}
{{- end }}
{{- end }}
