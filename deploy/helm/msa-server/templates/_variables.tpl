{{/* A role's plain variables, as YAML. Its own `env` wins. Takes what msa.pod takes. */}}
{{- define "msa.variables" -}}
{{- $own := get .root.Values .role }}
{{- $variables := include "msa.ourVariables" . | fromYaml }}
{{- range $variable, $value := $own.env }}
{{- /* Helm reads every number as a float, and would print a million as 1e+06. */}}
{{- $_ := set $variables $variable (ternary (toString (int64 $value)) (toString $value) (kindIs "float64" $value)) }}
{{- end }}
{{- toYaml $variables }}
{{- end }}

{{- define "msa.ourVariables" -}}
{{- $values := .root.Values }}
{{- $own := get $values .role }}
{{- $name := include "msa.name" .root }}
HOME: /tmp
MSA_HOST: 0.0.0.0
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
HF_HOME: /models/hub
MSA_CACHE_DIR: /models/msa
MSA_MODEL: {{ $values.model.name | quote }}
{{- with $values.model.revision }}
MSA_REVISION: {{ . | quote }}
{{- end }}
{{- end }}

{{- if eq .role "gateway" }}
MSA_HTTP_PORT: "8000"
MSA_SHARDS: {{ $values.memory.shards | quote }}
MSA_NODES: dns://{{ $name }}-memory:50051,dns://{{ $name }}-prefill:50051,dns://{{ $name }}-decode:50051
{{- if $values.tls.gatewaySecret }}
MSA_TLS_CERT: /tls/gateway/tls.crt
MSA_TLS_KEY: /tls/gateway/tls.key
{{- end }}
{{- else }}
MSA_DEVICE: {{ if $own.gpus }}cuda{{ else }}cpu{{ end }}
MSA_DTYPE: {{ $values.model.dtype }}
MSA_WEIGHTS: {{ $values.model.weights | default "full" }}
MSA_KV_TRANSPORT: {{ $values.transport.kv }}
{{- $ranks := include "msa.podRanks" $own | int }}
{{- if ne .role "memory" }}
MSA_TP: {{ $own.tensorParallel | quote }}
MSA_PP: {{ $own.pipelineParallel | quote }}
MSA_CLEARTEXT_RANKS: {{ $values.transport.cleartextRanks | quote }}
{{- end }}
{{- /* torch would start a thread for each core of the host. */}}
{{- with dig "requests" "cpu" "" $own.resources | toString }}
MSA_THREADS: {{ divf (ternary (divf (trimSuffix "m" .) 1000) (float64 .) (hasSuffix "m" .)) $ranks | ceil | max 1 | quote }}
{{- end }}
{{- end }}
{{- end }}
