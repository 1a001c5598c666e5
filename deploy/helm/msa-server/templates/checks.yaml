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
{{- $model := .Values.model }}
{{- /* The default revision is a commit of the default model, and of no other. */}}
{{- $anothers := and (hasPrefix "a10cc151" $model.revision) (not (hasSuffix "SmolLM2-360M-Instruct" $model.name)) }}
{{- if and (not (hasPrefix "/" $model.name)) (or (not $model.revision) $anothers) }}
{{- fail "set model.revision to a commit of model.name, so that every pod loads the same weights" }}
{{- end }}
{{- range $role := list "prefill" "decode" }}
{{- $own := get $.Values $role }}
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
{{- if ne (empty .Values.prefill.gpus) (empty .Values.decode.gpus) }}
{{- fail "give GPUs to both prefill and decode, or to neither: their KV blocks must be of one size" }}
{{- end }}
{{- if .Values.prefill.bothRoles }}
{{- fail "bothRoles is a value of decode" }}
{{- end }}
