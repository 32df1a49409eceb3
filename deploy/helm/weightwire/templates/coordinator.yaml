{{- $name := include "weightwire.name" . }}
{{- if and (eq .Values.store.type "memory") (gt (int .Values.replicas) 1) }}
{{- fail "Replicas cannot share a store in memory: set replicas=1, or another store.type" }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  labels:
    {{- include "weightwire.labels" . | nindent 4 }}
spec:
  replicas: {{ .Values.replicas }}
  {{- if eq .Values.store.type "memory" }}
  strategy: {type: Recreate} # Two at once would each know half of the fleet.
  {{- else }}
  strategy: {type: RollingUpdate, rollingUpdate: {maxUnavailable: 0, maxSurge: 1}}
  {{- end }}
  selector:
    matchLabels: &coordinators
      {{- include "weightwire.selector" . | nindent 6 }}
      app.kubernetes.io/component: coordinator
  template:
    metadata:
      labels:
        {{- include "weightwire.labels" . | nindent 8 }}
        app.kubernetes.io/component: coordinator
      annotations: {{ toJson .Values.podAnnotations }}
    spec:
      {{- include "weightwire.pod" . | nindent 6 }}
      serviceAccountName: {{ $name }}
      automountServiceAccountToken: {{ or (eq .Values.store.type "kubernetes") (not (empty (include "weightwire.reviewsTokens" .))) }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector: {matchLabels: *coordinators}
      containers:
        - name: coordinator
          {{- include "weightwire.container" . | nindent 10 }}
          args:
            - serve
            - {{ printf "--listen=%s:8001" .Values.listenHost | quote }}
            - {{ printf "--http=%s:8080" .Values.listenHost | quote }}
            {{- if eq .Values.store.type "kubernetes" }}
            - --store=kubernetes://{{ .Release.Namespace }}
            {{- end }}
            {{- if .Values.access.rules }}
            - --access=/etc/weightwire/access/rules.toml
            {{- end }}
            {{- range .Values.origins }}
            - {{ printf "--origin=%s" . | quote }}
            {{- end }}
          env:
            - {name: WEIGHTWIRE_CACHE_BYTES, value: {{ include "weightwire.cacheBytes" .Values.cacheSize }}}
            {{- if eq .Values.store.type "redis" }}
            - name: WEIGHTWIRE_STORE
              valueFrom:
                secretKeyRef:
                  name: {{ required "store.type=redis needs its URL: set store.existingSecret" .Values.store.existingSecret | quote }}
                  key: url
            {{- else if .Values.store.existingSecret }}
            {{- fail "store.existingSecret is for Redis: set store.type=redis" }}
            {{- end }}
            {{- include "weightwire.env" . | nindent 12 }}
          ports:
            - {name: grpc, containerPort: 8001}
            - {name: http, containerPort: 8080}
          startupProbe:
            httpGet: {path: /healthz, port: http, scheme: {{ include "weightwire.scheme" . }}}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: http, scheme: {{ include "weightwire.scheme" . }}}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: http, scheme: {{ include "weightwire.scheme" . }}}
            periodSeconds: 5
            timeoutSeconds: 5
          lifecycle:
            # Time for every node to stop sending it new connections.
            preStop: {exec: {command: [sleep, "5"]}}
          resources: {{ toJson .Values.resources }}
          volumeMounts:
            {{- include "weightwire.volumeMounts" . | nindent 12 }}
            {{- if .Values.access.rules }}
            - {name: access, mountPath: /etc/weightwire/access, readOnly: true}
            {{- end }}
      volumes:
        {{- include "weightwire.volumes" . | nindent 8 }}
        - {name: cache, emptyDir: {sizeLimit: {{ .Values.cacheSize }}}}
        {{- if .Values.access.rules }}
        - name: access
          projected:
            sources:
              - configMap: {name: {{ $name }}}
              {{- $secrets := list }}
              {{- range .Values.access.rules }}{{ $secrets = append $secrets .tokenSecret }}{{ end }}
              {{- range compact $secrets | uniq }}
              - secret:
                  name: {{ quote . }}
                  items: [{key: token, path: {{ printf "tokens/%s" . | quote }}}]
                  # Or once it is deleted a kubelet would keep its token, and the rules, as they were.
                  optional: true
              {{- end }}
        {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels:
    {{- include "weightwire.labels" . | nindent 4 }}
spec:
  selector:
    {{- include "weightwire.selector" . | nindent 4 }}
    app.kubernetes.io/component: coordinator
  ports:
    - {name: grpc, port: 8001, targetPort: grpc}
    - {name: http, port: 8080, targetPort: http}
{{- if and .Values.disruptionBudget.enabled (gt (int .Values.replicas) 1) }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name }}
  labels:
    {{- include "weightwire.labels" . | nindent 4 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      {{- include "weightwire.selector" . | nindent 6 }}
      app.kubernetes.io/component: coordinator
{{- end }}
