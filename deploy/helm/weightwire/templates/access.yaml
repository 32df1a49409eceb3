{{- with .Values.access }}
{{- if .rules }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "weightwire.name" $ }}
  labels:
    {{- include "weightwire.labels" $ | nindent 4 }}
data:
  rules.toml: |
    {{- if include "weightwire.reviewsTokens" $ }}
    {{- if not .audiences }}{{ fail "Service accounts need an audience: set access.audiences" }}{{ end }}
    audiences = {{ toJson .audiences }}
    {{- end }}
    grant_seconds = {{ .grantSeconds }}
    review_seconds = {{ .reviewSeconds }}
    {{- range .rules }}
    {{- if not (and (or .serviceAccounts .tokenSecret) (or .read .publish)) }}
    {{- fail "Each of access.rules needs serviceAccounts or tokenSecret, and read or publish" }}
    {{- end }}

    [[rules]]
    {{- with .tokenSecret }}
    token_file = {{ printf "tokens/%s" . | toJson }}
    {{- end }}
    service_accounts = {{ .serviceAccounts | default list | toJson }}
    read = {{ .read | default list | toJson }}
    publish = {{ .publish | default list | toJson }}
    {{- end }}
{{- end }}
{{- end }}
