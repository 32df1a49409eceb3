{{- $name := include "weightwire.name" . }}
{{- if .Values.seeds }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}-seeds # With no rights in Kubernetes.
  labels:
    {{- include "weightwire.labels" . | nindent 4 }}
  annotations: {{ toJson .Values.serviceAccountAnnotations }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-seeds
  labels:
    {{- include "weightwire.labels" . | nindent 4 }}
spec:
  clusterIP: None
  selector:
    {{- include "weightwire.selector" . | nindent 4 }}
    app.kubernetes.io/component: seed
  ports:
    - {name: weights, port: 9000}
    - {name: http, port: 8080}
{{- end }}
{{- $seen := dict }}
{{- range .Values.seeds }}
{{- if hasKey $seen .name }}{{ fail (printf "Two seeds are named %q: rename one" .name) }}{{ end }}
{{- $_ := set $seen .name true }}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}-seed-{{ .name }}
  labels:
    {{- include "weightwire.labels" $ | nindent 4 }}
spec:
  replicas: {{ ternary .replicas 1 (hasKey . "replicas") }}
  serviceName: {{ $name }}-seeds
  podManagementPolicy: Parallel # Those that start together share one read of the origin.
  selector:
    matchLabels:
      {{- include "weightwire.selector" $ | nindent 6 }}
      app.kubernetes.io/component: seed
      weightwire.dev/seed: {{ quote .name }}
  template:
    metadata:
      labels:
        {{- include "weightwire.labels" $ | nindent 8 }}
        app.kubernetes.io/component: seed
        weightwire.dev/seed: {{ quote .name }}
      annotations: {{ toJson $.Values.podAnnotations }}
    spec:
      {{- include "weightwire.pod" $ | nindent 6 }}
      serviceAccountName: {{ $name }}-seeds
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 330 # Longer than it waits for the readers that it has.
      nodeSelector: {{ .nodeSelector | default $.Values.nodeSelector | toJson }}
      tolerations: {{ .tolerations | default $.Values.tolerations | toJson }}
      containers:
        - name: seed
          {{- include "weightwire.container" $ | nindent 10 }}
          args: {{ concat (list "seed" "--drain-timeout=300" "--") .uris | toJson }}
          env:
            - {name: WEIGHTWIRE_SERVER, value: "{{ include "weightwire.host" $ }}:8001"}
            - {name: WEIGHTWIRE_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: WEIGHTWIRE_HOST, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            - {name: WEIGHTWIRE_PORT, value: "9000"}
            - {name: WEIGHTWIRE_METRICS_PORT, value: "8080"}
            - {name: WEIGHTWIRE_CACHE_BYTES, value: {{ include "weightwire.cacheBytes" .size }}}
            {{- include "weightwire.env" $ | nindent 12 }}
            {{- range .env }}
            - {{ toJson . }}
            {{- end }}
          ports:
            - {name: weights, containerPort: 9000}
            - {name: http, containerPort: 8080}
          livenessProbe:
            httpGet: {path: /healthz, port: http, scheme: {{ include "weightwire.scheme" $ }}}
            timeoutSeconds: 5
            failureThreshold: 12
          readinessProbe:
            httpGet: {path: /readyz, port: http, scheme: {{ include "weightwire.scheme" $ }}}
            timeoutSeconds: 5
          resources: {{ .resources | default (dict "requests" (dict "cpu" "1" "memory" "1Gi")) | toJson }}
          volumeMounts:
            {{- include "weightwire.volumeMounts" $ | nindent 12 }}
      volumes:
        {{- include "weightwire.volumes" $ | nindent 8 }}
  volumeClaimTemplates:
    - metadata: {name: cache}
      spec:
        accessModes: [ReadWriteOnce]
        resources: {requests: {storage: {{ .size }}}}
        {{- with .storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
{{- end }}
