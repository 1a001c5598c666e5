{{/* The pod template of a gateway or a node. */}}
{{- define "msa.serverPod" -}}
{{- $own := merge (dict "values" (include "msa.values" . | fromYaml)) . }}
{{- $parts := dict
  "container" (include "msa.serverContainer" $own | fromYaml)
  "variables" (include "msa.serverVariables" $own | fromYaml)
  "volumes" (include "msa.serverVolumes" $own | fromYamlArray)
  "spec" (include "msa.serverSpec" $own | fromYaml) }}
{{- include "msa.pod" (merge $parts $own) }}
{{- end }}

{{- define "msa.serverSpec" -}}
{{- $values := .root.Values }}
# The grace period includes preStop.
terminationGracePeriodSeconds: {{ add (.values.preStopSeconds | default 0) $values.lifecycle.drainSeconds 10 }}
{{- if .values.requireSpread }}
affinity:
  podAntiAffinity:
    requiredDuringSchedulingIgnoredDuringExecution:
      - topologyKey: kubernetes.io/hostname
        labelSelector:
          matchLabels:
            {{- include "msa.selector" . | nindent 12 }}
{{- end }}
{{- end }}

{{- define "msa.serverContainer" -}}
{{- $values := .root.Values }}
{{- $own := .values }}
{{- $gateway := eq .role "gateway" }}
name: {{ .role }}
command:
  {{- if gt (int ($own.hosts | default 1)) 1 }}
  - torchrun
  - --nnodes={{ $own.hosts }}
  - --nproc-per-node={{ include "msa.podRanks" $own }}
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
  {{- if eq .role "memory" }}
  # In place of minReadySeconds, which a StatefulSet of parallel pods ignores before Kubernetes 1.34.
  successThreshold: {{ add1 (div (add1 $values.lifecycle.minReadySeconds) 2) }}
  {{- end }}
livenessProbe:
  httpGet: {path: /live, port: metrics}
  periodSeconds: 10
  timeoutSeconds: 10
  failureThreshold: 6
{{- end }}
{{- if $gateway }}
lifecycle:
  preStop: {sleep: {seconds: {{ $own.preStopSeconds }}}}
{{- end }}
{{- $devices := dict }}
{{- range $resource, $count := dict $values.gpuResource $own.gpus $values.rdmaResource $own.rdmaDevices }}
{{- if $count }}
{{- $devices = merge $devices (dict "limits" (dict $resource $count)) }}
{{- end }}
{{- end }}
resources: {{ mergeOverwrite (deepCopy ($own.resources | default dict)) $devices | toJson }}
{{- end }}

{{- define "msa.serverVolumes" -}}
{{- $values := .root.Values }}
- {name: node-tls, mountPath: /tls/node, readOnly: true, secret: {secretName: {{ include "msa.nodeSecret" .root | quote }}}}
{{- if or (gt (int (.values.hosts | default 1)) 1) (gt (include "msa.podRanks" .values | int) 1) }}
# NCCL needs more than a container's own 64 MB.
- {name: shared-memory, mountPath: /dev/shm, emptyDir: {medium: Memory, sizeLimit: 1Gi}}
{{- end }}
{{- if eq .role "memory" }}
- {name: data, mountPath: /data}
{{- else }}
- {{ include "msa.modelVolume" (include "msa.modelClaim" .root) }}
{{- end }}
{{- if eq .role "gateway" }}
{{- if eq $values.catalog.kind "sqlite" }}
- {name: data, mountPath: /data, persistentVolumeClaim: {claimName: {{ include "msa.name" .root }}-catalog}}
{{- end }}
{{- with $values.tls.gatewaySecret }}
- {name: gateway-tls, mountPath: /tls/gateway, readOnly: true, secret: {secretName: {{ . | quote }}}}
{{- end }}
{{- end }}
{{- end }}

{{/* Takes a claim's name, or nothing. */}}
{{- define "msa.modelVolume" -}}
{name: models, mountPath: /models, {{ with . }}persistentVolumeClaim: {claimName: {{ . | quote }}}{{ else }}emptyDir: {}{{ end }}}
{{- end }}
