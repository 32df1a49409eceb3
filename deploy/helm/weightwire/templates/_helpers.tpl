{{/* Short enough that a seed's pods, and the labels made from their names, stay within 63. */}}
{{- define "weightwire.name" -}}
{{- $name := ternary .Release.Name (printf "%s-weightwire" .Release.Name) (contains "weightwire" .Release.Name) -}}
{{- if gt (len $name) 30 -}}
{{- $name = printf "%s-%s" (trunc 23 $name | trimSuffix "-") (sha256sum $name | trunc 6) -}}
{{- end -}}
{{- $name -}}
{{- end }}

{{- define "weightwire.selector" -}}
app.kubernetes.io/name: weightwire
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "weightwire.labels" -}}
{{ include "weightwire.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "weightwire.host" -}}
{{ include "weightwire.name" . }}.{{ .Release.Namespace }}.svc
{{- end }}

{{- define "weightwire.tlsName" -}}
{{ .Values.tls.name | default (include "weightwire.host" .) }}
{{- end }}

{{- define "weightwire.scheme" -}}
{{ ternary "HTTPS" "HTTP" (not (empty .Values.tls.existingSecret)) }}
{{- end }}

{{- define "weightwire.tokenSecret" -}}
{{ .Values.token.existingSecret | default (include "weightwire.name" .) }}
{{- end }}

{{/* Empty unless some rule names a service account. */}}
{{- define "weightwire.reviewsTokens" -}}
{{- range .Values.access.rules }}{{ if .serviceAccounts }}yes{{ end }}{{ end -}}
{{- end }}

{{/* The cache's own limit, a tenth below its volume's. Takes a size such as 20Gi. */}}
{{- define "weightwire.cacheBytes" -}}
{{ mulf (regexFind "^[0-9]+" .) 0.9 | printf "%.1f" }}{{ regexFind "[A-Za-z]+$" . }}B
{{- end }}

{{- define "weightwire.pod" -}}
# Or a Service of this name would define WEIGHTWIRE_PORT.
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
{{- with .Values.image.pullSecrets }}
imagePullSecrets: {{ toJson . }}
{{- end }}
{{- with .Values.priorityClassName }}
priorityClassName: {{ quote . }}
{{- end }}
{{- end }}

{{- define "weightwire.container" -}}
{{- if regexMatch ":[^/]*$" (trimSuffix "@sha256" .Values.image.repository) }}
{{- fail "image.repository has a tag: put that in image.tag" }}
{{- end -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{/* Secrets are files and not variables, because a kubelet keeps files up to date. */}}
{{- define "weightwire.env" -}}
- {name: WEIGHTWIRE_TOKEN_FILE, value: /etc/weightwire/token/token}
- {name: WEIGHTWIRE_METRICS_TOKEN_FILE, value: /etc/weightwire/token/metrics-token}
- {name: WEIGHTWIRE_LOG_FORMAT, value: {{ .Values.logFormat }}}
- {name: WEIGHTWIRE_CACHE_DIR, value: /cache/weightwire}
- {name: HOME, value: /tmp}
{{- if .Values.tls.existingSecret }}
- {name: WEIGHTWIRE_TLS_CA, value: /etc/weightwire/tls/ca.crt}
- {name: WEIGHTWIRE_TLS_CERT, value: /etc/weightwire/tls/tls.crt}
- {name: WEIGHTWIRE_TLS_KEY, value: /etc/weightwire/tls/tls.key}
- {name: WEIGHTWIRE_TLS_NAME, value: {{ include "weightwire.tlsName" . | quote }}}
{{- if .Values.tls.mutual }}
- {name: WEIGHTWIRE_TLS_CLIENT_CA, value: /etc/weightwire/tls/ca.crt}
{{- end }}
{{- else if or .Values.tls.mutual .Values.tls.name }}
{{- fail "tls.mutual and tls.name need certificates: set tls.existingSecret" }}
{{- end }}
{{- range .Values.env }}
- {{ toJson . }}
{{- end }}
{{- end }}

{{- define "weightwire.volumeMounts" -}}
- {name: token, mountPath: /etc/weightwire/token, readOnly: true}
- {name: cache, mountPath: /cache}
- {name: tmp, mountPath: /tmp}
{{- if .Values.tls.existingSecret }}
- {name: tls, mountPath: /etc/weightwire/tls, readOnly: true}
{{- end }}
{{- range .Values.volumeMounts }}
- {{ toJson . }}
{{- end }}
{{- end }}

{{- define "weightwire.volumes" -}}
- name: token
  secret:
    secretName: {{ include "weightwire.tokenSecret" . | quote }}
    # Named, so that a pod does not start with either of them missing.
    items: [{key: token, path: token}, {key: metrics-token, path: metrics-token}]
- {name: tmp, emptyDir: {}}
{{- with .Values.tls.existingSecret }}
- {name: tls, secret: {secretName: {{ quote . }}}}
{{- end }}
{{- range .Values.volumes }}
- {{ toJson . }}
{{- end }}
{{- end }}
