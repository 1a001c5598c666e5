{{/* Each of these gives variables by name, as YAML. */}}
{{- define "msa.serverVariables" -}}
{{- $values := .root.Values }}
MSA_HOST: "::"
MSA_GRPC_PORT: "50051"
MSA_METRICS_PORT: "9090"
MSA_DRAIN_SECONDS: {{ $values.lifecycle.drainSeconds | quote }}
MSA_LOG_FORMAT: json
MSA_LOG_LEVEL: {{ $values.telemetry.logLevel }}
MSA_NODE_CERT: /tls/node/tls.crt
MSA_NODE_KEY: /tls/node/tls.key
MSA_NODE_CA: /tls/node/ca.crt
{{- with $values.telemetry.otlpEndpoint }}
MSA_OTLP_ENDPOINT: {{ . | quote }}
{{- end }}
{{- if eq .role "memory" }}
MSA_DATA: /data
MSA_SHARD: {{ .shard | quote }}
{{- else }}
{{ include "msa.modelVariables" . }}
{{- end }}
{{ include (ternary "msa.gatewayVariables" "msa.nodeVariables" (eq .role "gateway")) . }}
{{- end }}

{{- define "msa.modelVariables" -}}
{{- $values := .root.Values }}
{{- $model := ternary $values.model $values.nextModel (not .next) -}}
HF_HOME: /models/hub
HF_XET_CACHE: /tmp/xet
MSA_CACHE_DIR: /models/msa
MSA_MODEL: {{ $model.name | quote }}
{{- with $model.revision }}
MSA_REVISION: {{ . | quote }}
{{- end }}
{{- with $values.model.tokenSecret }}
HF_TOKEN: {valueFrom: {secretKeyRef: {name: {{ . | quote }}, key: token}}}
{{- end }}
{{- end }}

{{- define "msa.catalogVariables" -}}
MSA_SHARDS: {{ .Values.memory.shards | quote }}
{{- if eq .Values.catalog.kind "sqlite" }}
MSA_DATA: /data
{{- else }}
MSA_CATALOG: {valueFrom: {secretKeyRef: {name: {{ .Values.catalog.existingSecret | quote }}, key: url}}}
{{- end }}
{{- end }}

{{- define "msa.gatewayVariables" -}}
{{- $values := .root.Values }}
{{- $name := include "msa.name" .root -}}
{{ include "msa.catalogVariables" .root }}
MSA_HTTP_PORT: "8000"
{{- /* The next model's are always named, so that adding one restarts no gateway. */}}
MSA_NODES: {{ range $index, $role := list "memory" "prefill" "decode" "next-prefill" "next-decode" }}{{ if $index }},{{ end }}dns://{{ $name }}-{{ $role }}:50051{{ end }}
MSA_ADMIN_KEY: {valueFrom: {secretKeyRef: {name: {{ include "msa.keySecret" .root | quote }}, key: admin-key}}}
{{- with $values.model.servedNames }}
MSA_SERVED_MODEL_NAME: {{ join " " . | quote }}
{{- end }}
{{- if $values.tls.gatewaySecret }}
MSA_TLS_CERT: /tls/gateway/tls.crt
MSA_TLS_KEY: /tls/gateway/tls.key
{{- end }}
{{- $keys := list }}
{{- range $index, $key := $values.auth.keys }}
{{- $entry := dict "name" .name "secret_variable" (printf "KEY_SECRET_%d" $index) "grant" .grants }}
{{- range $value, $setting := dict "rate" "rate" "filter" "filter" "tokenQuota" "token_quota" "quotaPeriod" "quota_period" "storageQuota" "storage_quota" "expires" "expires" }}
{{- if hasKey $key $value }}
{{- $_ := set $entry $setting (get $key $value) }}
{{- end }}
{{- end }}
{{- $keys = append $keys $entry }}
KEY_SECRET_{{ $index }}: {valueFrom: {secretKeyRef: {{ toJson .secret }}}}
{{- end }}
MSA_KEYS: {{ toJson $keys | quote }}
{{- end }}

{{- define "msa.nodeVariables" -}}
{{- $values := .root.Values }}
{{- $own := .values }}
{{- $next := ternary dict $values.nextModel (not .next) }}
{{- $ranks := include "msa.podRanks" $own | int -}}
MSA_DEVICE: {{ if $own.gpus }}cuda{{ else }}cpu{{ end }}
MSA_DTYPE: {{ $next.dtype | default $values.model.dtype }}
MSA_WEIGHTS: {{ $next.weights | default $values.model.weights | default "full" }}
MSA_KV_TRANSPORT: {{ $values.transport.kv }}
{{- if ne .role "memory" }}
MSA_TP: {{ $own.tensorParallel | quote }}
MSA_PP: {{ $own.pipelineParallel | quote }}
MSA_CLEARTEXT_RANKS: {{ $values.transport.cleartextRanks | quote }}
{{- end }}
{{- $requests := dig "resources" "requests" dict $own }}
{{- if $requests.memory }}
MSA_MEMORY_BUDGET: {valueFrom: {resourceFieldRef: {resource: requests.memory, divisor: "1"}}}
{{- end }}
{{- /* torch would start a thread for each core of the host. */}}
{{- with $requests.cpu | default "" | toString }}
MSA_THREADS: {{ divf (ternary (divf (trimSuffix "m" .) 1000) (float64 .) (hasSuffix "m" .)) $ranks | ceil | max 1 | quote }}
{{- end }}
{{- end }}
