{{/* What the restricted Pod Security level asks of a pod, and then of a container. */}}
{{- define "msa.podBasics" -}}
automountServiceAccountToken: false
# Kubernetes would otherwise set MSA_* variables for any Service whose name begins with msa.
enableServiceLinks: false
{{- with .Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ . | quote }}
  {{- end }}
{{- end }}
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
{{- end }}

{{- define "msa.containerBasics" -}}
{{- $image := .root.Values.image -}}
image: "{{ $image.repository }}:{{ $image.tag | default .root.Chart.AppVersion }}-{{ if .gpus }}cuda{{ else }}cpu{{ end }}"
imagePullPolicy: {{ $image.pullPolicy }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{- define "msa.catalogEnv" -}}
{{- if eq .Values.catalog.kind "sqlite" -}}
- {name: MSA_DATA, value: /data}
{{- else -}}
- name: MSA_CATALOG
  valueFrom: {secretKeyRef: {name: {{ .Values.catalog.existingSecret | quote }}, key: url}}
{{- end }}
{{- end }}

{{/* A role's pod template. Takes what msa.selector takes. */}}
{{- define "msa.pod" -}}
{{- $values := .root.Values }}
{{- $own := get $values .role }}
{{- $name := include "msa.name" .root }}
{{- $gateway := eq .role "gateway" }}
{{- $memory := eq .role "memory" }}
{{- $sqlite := and $gateway (eq $values.catalog.kind "sqlite") }}
{{- $edgeTls := and $gateway $values.tls.gatewaySecret }}
{{- $ranks := include "msa.podRanks" $own | int }}
{{- $spread := gt (int ($own.hosts | default 1)) 1 }}
{{- $parallel := or $spread (gt $ranks 1) }}
{{- $preStop := ternary $values.gateway.preStopSeconds 0 $gateway -}}
metadata:
  labels:
    {{- include "msa.selector" . | nindent 4 }}
spec:
  {{- include "msa.podBasics" .root | nindent 2 }}
  # The grace period includes preStop.
  terminationGracePeriodSeconds: {{ add $preStop $values.lifecycle.drainSeconds 10 }}
  nodeSelector: {{ toJson $own.nodeSelector }}
  tolerations: {{ toJson $own.tolerations }}
  {{- if and $memory $own.requireSpread }}
  affinity:
    podAntiAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
        - topologyKey: kubernetes.io/hostname
          labelSelector:
            matchLabels:
              {{- include "msa.selector" . | nindent 14 }}
  {{- end }}
  topologySpreadConstraints:
    - maxSkew: 1
      topologyKey: kubernetes.io/hostname
      whenUnsatisfiable: ScheduleAnyway
      labelSelector:
        matchLabels:
          {{- include "msa.selector" . | nindent 10 }}
  containers:
    - name: {{ .role }}
      {{- include "msa.containerBasics" (dict "root" .root "gpus" $own.gpus) | nindent 6 }}
      command:
        {{- if $spread }}
        - torchrun
        - --nnodes={{ $own.hosts }}
        - --nproc-per-node={{ $ranks }}
        - --node-rank=$(LWS_WORKER_INDEX)
        - --master-addr=$(LWS_LEADER_ADDRESS)
        - --master-port=29500
        - --shutdown-timeout={{ add $values.lifecycle.drainSeconds 5 }}
        - --no-python
        {{- end }}
        - msa
        {{- if $gateway }}
        - gateway
        {{- else }}
        - node
        - {{ if $own.bothRoles }}mixed{{ else }}{{ .role }}{{ end }}
        {{- end }}
      env:
        {{- range $variable, $value := include "msa.variables" . | fromYaml }}
        - {name: {{ $variable }}, value: {{ $value | quote }}}
        {{- end }}
        {{- if $gateway }}
        {{- include "msa.catalogEnv" .root | nindent 8 }}
        - name: MSA_ADMIN_KEY
          valueFrom: {secretKeyRef: {name: {{ include "msa.keySecret" .root | quote }}, key: admin-key}}
        {{- end }}
        {{- if and $values.model.tokenSecret (not $memory) }}
        - name: HF_TOKEN
          valueFrom: {secretKeyRef: {name: {{ $values.model.tokenSecret | quote }}, key: token}}
        {{- end }}
      {{- if not .worker }}
      ports:
        - {name: grpc, containerPort: 50051}
        - {name: metrics, containerPort: 9090}
        {{- if $gateway }}
        - {name: http, containerPort: 8000}
        {{- end }}
      startupProbe:
        httpGet: {path: /live, port: metrics}
        periodSeconds: 2
        timeoutSeconds: 2
        failureThreshold: {{ div $values.lifecycle.startupSeconds 2 }}
      readinessProbe:
        httpGet: {path: /ready, port: metrics}
        periodSeconds: 2
        timeoutSeconds: 5
      livenessProbe:
        httpGet: {path: /live, port: metrics}
        periodSeconds: 10
        timeoutSeconds: 10
        failureThreshold: 6
      {{- end }}
      {{- if $gateway }}
      lifecycle:
        preStop: {sleep: {seconds: {{ $preStop }}}}
      {{- end }}
      {{- $devices := dict }}
      {{- range $resource, $count := dict $values.gpuResource $own.gpus $values.rdmaResource $own.rdmaDevices }}
      {{- if $count }}
      {{- $devices = merge $devices (dict "limits" (dict $resource $count)) }}
      {{- end }}
      {{- end }}
      resources: {{ mergeOverwrite (deepCopy $own.resources) $devices | toJson }}
      volumeMounts:
        - {name: scratch, mountPath: /tmp}
        {{- if $parallel }}
        - {name: shared-memory, mountPath: /dev/shm}
        {{- end }}
        - {name: node-tls, mountPath: /tls/node, readOnly: true}
        {{- if not $memory }}
        - {name: models, mountPath: /models}
        {{- end }}
        {{- if or $memory $sqlite }}
        - {name: data, mountPath: /data}
        {{- end }}
        {{- if $edgeTls }}
        - {name: gateway-tls, mountPath: /tls/gateway, readOnly: true}
        {{- end }}
  volumes:
    - {name: scratch, emptyDir: {}}
    {{- if $parallel }}
    # NCCL needs more than a container's own 64 MB.
    - {name: shared-memory, emptyDir: {medium: Memory, sizeLimit: 1Gi}}
    {{- end }}
    - {name: node-tls, secret: {secretName: {{ include "msa.nodeSecret" .root | quote }}}}
    {{- if not $memory }}
    - name: models
      {{- with or $values.model.cache.existingClaim (and $values.model.cache.size (printf "%s-models" $name)) }}
      persistentVolumeClaim: {claimName: {{ . | quote }}}
      {{- else }}
      emptyDir: {}
      {{- end }}
    {{- end }}
    {{- if $sqlite }}
    - {name: data, persistentVolumeClaim: {claimName: {{ $name }}-catalog}}
    {{- end }}
    {{- if $edgeTls }}
    - {name: gateway-tls, secret: {secretName: {{ $values.tls.gatewaySecret | quote }}}}
    {{- end }}
{{- end }}

{{/* At most one of a workload's pods is evicted at a time. None at all would block every drain of a host. */}}
{{- define "msa.budget" -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "msa.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "msa.selector" . | nindent 6 }}
{{- end }}
