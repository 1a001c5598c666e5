{{- $catalog := .Values.catalog }}
{{- if and (eq $catalog.kind "sqlite") (gt (int .Values.gateway.replicas) 1) }}
{{- fail "a SQLite catalog serves one gateway; for more, set catalog.kind to postgresql" }}
{{- end }}
{{- if ne (eq $catalog.kind "postgresql") (not (empty $catalog.existingSecret)) }}
{{- fail "catalog.kind postgresql needs catalog.existingSecret, and sqlite takes none" }}
{{- end }}
{{- if and .Values.model.cache.existingClaim .Values.model.cache.size }}
{{- fail "give model.cache.existingClaim or model.cache.size, not both" }}
{{- end }}
{{- range $value := list "model" "nextModel" }}
{{- $model := get $.Values $value }}
{{- /* The default revision is a commit of the default model, and of no other. */}}
{{- $anothers := and (hasPrefix "a10cc151" $model.revision) (not (hasSuffix "SmolLM2-360M-Instruct" $model.name)) }}
{{- if and $model.name (not (hasPrefix "/" $model.name)) (or (not $model.revision) $anothers) }}
{{- fail (printf "set %s.revision to a commit of %s.name, so that every pod loads the same weights" $value $value) }}
{{- end }}
{{- end }}
{{- $gpus := dict }}
{{- range include "msa.engines" . | fromJsonArray }}
{{- $role := ternary .role (printf "nextModel.%s" .role) (not .next) }}
{{- $own := include "msa.values" (set . "root" $) | fromYaml }}
{{- $_ := set $gpus $role (empty $own.gpus) }}
{{- if and $own.gpus $.Values.image.digest (not $.Values.image.cudaDigest) }}
{{- fail "image.digest pins the CPU image; roles with GPUs need image.cudaDigest too" }}
{{- end }}
{{- if mod (mul $own.tensorParallel $own.pipelineParallel) $own.hosts }}
{{- fail (printf "%s.hosts must divide tensorParallel times pipelineParallel" $role) }}
{{- end }}
{{- if and $own.gpus (lt (int $own.gpus) (include "msa.podRanks" $own | int)) }}
{{- fail (printf "a pod's ranks need as many of %s.gpus" $role) }}
{{- end }}
{{- if and (gt (int $own.hosts) 1) (not $.Values.transport.cleartextRanks) }}
{{- fail (printf "with several %s.hosts, tensors leave a host unencrypted; set transport.cleartextRanks to allow that" $role) }}
{{- end }}
{{- if and $own.rdmaDevices (eq (int $own.hosts) 1) (ne $.Values.transport.kv "nixl") }}
{{- fail (printf "%s.rdmaDevices would go unused; set transport.kv to nixl, which sends KV unencrypted" $role) }}
{{- end }}
{{- with $own.autoscaling }}
{{- if gt (int .minReplicas) (int .maxReplicas) }}
{{- fail (printf "%s.autoscaling.minReplicas is above its maxReplicas" $role) }}
{{- end }}
{{- end }}
{{- end }}
{{- if or (ne $gpus.prefill $gpus.decode) (ne (get $gpus "nextModel.prefill") (get $gpus "nextModel.decode")) }}
{{- fail "give GPUs to both prefill and decode, or to neither: their KV blocks must be of one size" }}
{{- end }}
{{- if .Values.prefill.bothRoles }}
{{- fail "bothRoles is a value of decode" }}
{{- end }}
{{- with .Values.backup }}
{{- if and .enabled (eq (empty .destination) (empty .existingClaim)) }}
{{- fail "a backup needs either backup.destination or backup.existingClaim" }}
{{- end }}
{{- end }}
{{- range $route := list "httpRoute" "grpcRoute" }}
{{- if and (get $.Values $route).enabled (not (get $.Values $route).parentRefs) }}
{{- fail (printf "%s needs parentRefs, which name its Gateway" $route) }}
{{- end }}
{{- end }}
